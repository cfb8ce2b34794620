//! How the keys of a CSV file are written, and what follows for comparing them.

use arrow_schema::{DataType, TimeUnit};
use tutti_ccl::{Communicator, Op};

use crate::Result;
use crate::text_keys::Number;

/// Each field is the most that any value has. Those that are `least` are kept negated.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Spelling {
    has_spaces: i32,
    has_words: i32,
    has_trailing_zeros: i32,
    len: i32,
    decimals: i32,
    least_decimals: i32,
    /// The digits before the point, in a number with leading zeros.
    padded_digits: i32,
    least_digits: i32,
    /// Of the seconds, if it is a time.
    time_decimals: i32,
}

impl Spelling {
    /// That of no values.
    pub fn none() -> Self {
        bytemuck::cast([i32::MIN; 9])
    }

    pub fn of(value: &str) -> Self {
        let trimmed = value.trim();
        let text = Self {
            has_spaces: (trimmed.len() < value.len()).into(),
            len: trimmed.len() as i32,
            ..Self::none()
        };
        let Some(Number { whole, fraction, .. }) = Number::parse(trimmed) else {
            let time_decimals = trimmed
                .rsplit_once('.')
                .map_or(0, |(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count() as i32);
            return Self { time_decimals, has_words: (!trimmed.is_empty()).into(), ..text };
        };
        Self {
            has_trailing_zeros: fraction.ends_with('0').into(),
            decimals: fraction.len() as i32,
            least_decimals: -(fraction.len() as i32),
            padded_digits: if whole.len() > 1 && whole.starts_with('0') { whole.len() as i32 } else { 0 },
            least_digits: -(whole.len() as i32),
            ..text
        }
    }

    pub fn merge(&mut self, other: Self) {
        let own: &mut [i32; 9] = bytemuck::cast_mut(self);
        own.iter_mut()
            .zip(bytemuck::cast::<_, [i32; 9]>(other))
            .for_each(|(own, other)| *own = other.max(*own));
    }

    /// A collective call.
    pub fn agree(comm: &Communicator, own: &mut [Self]) -> Result<()> {
        Ok(comm.allreduce::<i32>(bytemuck::cast_slice_mut(own), Op::Max)?)
    }

    pub fn has_spaces(self) -> bool {
        self.has_spaces == 1
    }

    /// If two columns of numbers may write the same one differently, an example.
    pub fn clash(self, other: Self) -> Option<&'static str> {
        let pads = |a: Self, b: Self| b.padded_digits == 0 && a.padded_digits > -b.least_digits;
        let decimals = |one: Self| (one.decimals, one.least_decimals);
        match () {
            _ if [self, other].iter().any(|one| one.has_words == 1 || one.decimals < 0) => None,
            _ if self.has_trailing_zeros.max(other.has_trailing_zeros) == 1
                && decimals(self) != decimals(other) =>
            {
                Some("1.0 is not 1")
            }
            _ => (pads(self, other) || pads(other, self)).then_some("007 is not 7"),
        }
    }

    /// A type like the partner's, in which these values are not rounded.
    pub fn type_beside(self, partner: &DataType) -> Option<DataType> {
        let units = [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond];
        let exact_digits = if *partner == DataType::Float64 { 15 } else { 7 };
        Some(match partner {
            _ if partner.is_floating() => {
                Some(partner.clone()).filter(|_| self.decimals > 0 || self.len <= exact_digits)?
            }
            DataType::UInt64 if self.decimals <= 0 => DataType::UInt64,
            _ if partner.is_integer() && self.decimals <= 0 => DataType::Int64,
            _ if partner.is_numeric() && self.decimals <= 38 => {
                DataType::Decimal128(38, self.decimals.max(0) as i8)
            }
            DataType::Date32 | DataType::Date64 if self.len <= "2020-01-01".len() as i32 => DataType::Date32,
            DataType::Time32(_) | DataType::Time64(_) => DataType::Time64(TimeUnit::Nanosecond),
            DataType::Timestamp(unit, zone) => DataType::Timestamp(
                *unit.max(units.get((self.time_decimals.max(0) as usize).div_ceil(3))?),
                zone.clone(),
            ),
            DataType::Boolean => DataType::Boolean,
            _ => return None,
        })
    }
}

//! Two tables that follow from their row numbers, so that any rank can check any row of their join.

use std::sync::Arc;

use tutti_ccl::Communicator;
use tutti_join::arrow_array::{ArrayRef, Int32Array, Int64Array, RecordBatch, StringArray};
use tutti_join::{Batches, share};

use crate::data::scramble;
use crate::team::together;
use crate::{Error, Result};

const BATCH_ROWS: usize = 1 << 16;
/// With duplicates, a build row draws its key from those of so many.
const URN: u64 = 16;

/// The type of a column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum ColumnType {
    /// 32 bits.
    #[strum(to_string = "int32_t")]
    Int32,
    /// 64 bits.
    #[strum(to_string = "int64_t")]
    Int64,
    /// The 64 bits in decimal.
    #[strum(to_string = "string")]
    Text,
}

impl ColumnType {
    fn column(self, values: impl Iterator<Item = u64>) -> ArrayRef {
        match self {
            Self::Int32 => Arc::new(Int32Array::from_iter_values(values.map(|value| value as i32))),
            Self::Int64 => Arc::new(Int64Array::from_iter_values(values.map(|value| value as i64))),
            Self::Text => Arc::new(StringArray::from_iter_values(values.map(|value| value.to_string()))),
        }
    }

    fn value(self, column: &ArrayRef, row: usize) -> Option<u64> {
        let column = column.as_any();
        match self {
            Self::Int32 => Some((column.downcast_ref::<Int32Array>()?.value(row) as u32).into()),
            Self::Int64 => Some(column.downcast_ref::<Int64Array>()?.value(row) as u64),
            Self::Text => column.downcast_ref::<StringArray>()?.value(row).parse().ok(),
        }
    }
}

/// Each table has a `key`, and its row's number as `build` or `probe`.
#[derive(Debug, Clone)]
pub struct Workload {
    /// Of the key.
    pub key_type: ColumnType,
    /// Of the other column.
    pub payload_type: ColumnType,
    /// Over all ranks.
    pub build_rows: u64,
    /// Likewise.
    pub probe_rows: u64,
    /// The chance that a probe row has the key of a build row.
    pub selectivity: f64,
    /// Whether build keys are drawn with replacement.
    pub has_duplicates: bool,
    /// Whether keys are the numbers up to twice the build rows, rather than spread over their type.
    pub is_dense: bool,
    /// The share of the probe rows that have one key.
    pub skew: f64,
    /// How many build rows have one key, which no probe row has.
    pub equal_build_keys: u64,
}

fn chance(seed: u64) -> f64 {
    (scramble(seed) >> 11) as f64 / (1u64 << 53) as f64
}

impl Workload {
    /// A collective call, which refuses tables that cannot be, or that a host has no room for.
    pub fn check(&self, comm: &Communicator) -> Result<()> {
        let is_narrow = [self.key_type, self.payload_type].contains(&ColumnType::Int32);
        let rows_here = (self.build_rows + self.probe_rows) / comm.size() as u64 * comm.local_size() as u64;
        let width = |column| {
            if column == ColumnType::Text {
                24
            } else if column == ColumnType::Int32 {
                4
            } else {
                8
            }
        };
        // The join may take half of the memory.
        let needed = 2 * rows_here as usize * (width(self.key_type) + width(self.payload_type));
        let problem = match tutti_join::installed_memory() {
            _ if ![self.selectivity, self.skew].iter().all(|share| (0.0..=1.0).contains(share)) => {
                "the selectivity and the skew are from 0 to 1".into()
            }
            _ if self.equal_build_keys >= self.build_rows => {
                "the build table needs more rows than its equal keys".into()
            }
            _ if is_narrow && self.build_rows.max(self.probe_rows) >= 1 << 31 => {
                "int32_t is too short for so many rows".into()
            }
            installed if needed > installed => format!(
                "the tables and their join need {} MiB, and this machine has {}",
                needed >> 20,
                installed >> 20
            ),
            _ => return together(comm, Ok(())),
        };
        together(comm, Err(Error::Usage(problem)))
    }

    /// Keys are numbered, and those from the number of build rows on are in no build row.
    fn build_key(&self, row: u64) -> u64 {
        match () {
            _ if row < self.equal_build_keys => 2 * self.build_rows,
            _ if self.has_duplicates => (row / URN * URN + scramble(row) % URN).min(self.build_rows - 1),
            _ => row,
        }
    }

    fn probe_key(&self, row: u64) -> u64 {
        match scramble(3 * row + 1) {
            _ if self.skew > 0.0 && chance(3 * row + 2) < self.skew => self.build_key(self.build_rows - 1),
            any if chance(3 * row + 3) < self.selectivity => {
                self.build_key(self.equal_build_keys + any % (self.build_rows - self.equal_build_keys))
            }
            any => self.build_rows + any % self.build_rows,
        }
    }

    fn spelled(&self, key: u64) -> u64 {
        match self.key_type {
            _ if self.is_dense => key,
            ColumnType::Int32 => (key as u32).wrapping_mul(0x9e37_79b1).into(),
            _ => scramble(key),
        }
    }

    /// A rank's share of the probe table, and of the build table.
    pub fn tables(&self, comm: &Communicator) -> [Batches; 2] {
        let table = |name: &str, rows: u64, row_at: &dyn Fn(u64) -> u64, key: &dyn Fn(u64) -> u64| {
            let share = share(comm, rows);
            let batch = |places: std::ops::Range<u64>| {
                let rows: Vec<_> = places.map(row_at).collect();
                let keys = self.key_type.column(rows.iter().map(|&row| self.spelled(key(row))));
                RecordBatch::try_from_iter_with_nullable([
                    ("key", keys, true),
                    (name, self.payload_type.column(rows.into_iter()), true),
                ])
                .expect("the columns are alike")
            };
            let batches = share
                .clone()
                .step_by(BATCH_ROWS)
                .map(|first| batch(first..share.end.min(first + BATCH_ROWS as u64)))
                .collect();
            Batches { schema: batch(0..0).schema(), batches }
        };
        // A step near the golden section of the rows leaves no order for a cache to use.
        let step = (1..)
            .map(|more| (self.build_rows as f64 * 0.618) as u64 + more)
            .find(|&step| gcd(step, self.build_rows) == 1)
            .unwrap_or(1);
        let shuffled =
            |place: u64| (u128::from(place) * u128::from(step) % u128::from(self.build_rows)) as u64;
        [
            table("probe", self.probe_rows, &|row| row, &|row| self.probe_key(row)),
            table("build", self.build_rows, &shuffled, &|row| self.build_key(row)),
        ]
    }

    /// The count and the sum of the digests of the result's rows for one rank's probe rows.
    pub fn expected(&self, comm: &Communicator) -> [u64; 2] {
        let partners = |probe: u64| {
            let key = self.probe_key(probe);
            let near =
                if self.has_duplicates { key / URN * URN..(key / URN + 1) * URN } else { key..key + 1 };
            near.filter(move |&build| build < self.build_rows && self.build_key(build) == key)
                .map(move |build| [self.spelled(key), probe, build])
        };
        digest(share(comm, self.probe_rows).flat_map(partners))
    }

    /// The same for some rows of a result.
    pub fn found(&self, result: &[RecordBatch]) -> [u64; 2] {
        let types = [self.key_type, self.payload_type, self.payload_type];
        let values = |batch: &RecordBatch, row| {
            [0, 1, 2].map(|column| types[column].value(batch.column(column), row).unwrap_or(u64::MAX))
        };
        digest(result.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| values(batch, row))))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn digest(rows: impl Iterator<Item = [u64; 3]>) -> [u64; 2] {
    rows.fold([0; 2], |[count, sum], row| {
        [count + 1, sum.wrapping_add(row.into_iter().fold(1, |digest, value| scramble(digest ^ value)))]
    })
}

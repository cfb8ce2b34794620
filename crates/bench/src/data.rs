//! Test data, and the results that they must give. The reference uses plain scalar arithmetic and
//! none of Tutti's kernels.

use tutti_ccl::{DType, Element, F8E4M3, F8E5M2, Kind, Op, bf16, f16};

use crate::config::Case;

/// Blocks repeat after this many elements, which keeps the reference cheap. It is a prime, so that
/// no chunk or segment is a multiple of it.
const PERIOD: usize = 16381;

/// An element type whose test values are small whole numbers, or any bits for an integer.
pub(crate) trait Number: Element + PartialEq + std::fmt::Display {
    /// Wraps for an integer.
    fn from_whole(value: i128) -> Self;
    fn to_whole(self) -> i128;
    fn average(sum: i128, ranks: usize) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn from_whole(value: i128) -> Self {
                value as Self
            }

            fn to_whole(self) -> i128 {
                self.into()
            }

            fn average(sum: i128, ranks: usize) -> Self {
                (sum / ranks as i128) as Self
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $accumulator:ty, $narrow:expr);*) => {$(
        impl Number for $type {
            fn from_whole(value: i128) -> Self {
                $narrow(value as i64 as $accumulator)
            }

            fn to_whole(self) -> i128 {
                (f64::from(self) as i64).into()
            }

            fn average(sum: i128, ranks: usize) -> Self {
                $narrow(sum as i64 as $accumulator / ranks as $accumulator)
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);
floats!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, f32::from; f64: f64, f64::from;
    F8E4M3: f32, F8E4M3::from_f32; F8E5M2: f32, F8E5M2::from_f32);

/// One period of each block of a rank's input and expected output.
pub(crate) struct Data<T> {
    count: usize,
    input: Vec<Vec<T>>,
    expected: Vec<Vec<T>>,
    /// A broadcast's root sends what is in its output.
    sends_output: bool,
}

/// The elements of an output that are wrong.
#[derive(Default)]
pub(crate) struct Verdict {
    pub wrong: u64,
    pub first: Option<String>,
}

/// SplitMix64's finalizer.
fn scramble(seed: u64) -> u64 {
    let mixed = (seed ^ seed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Floats stay so small that every partial result is exact in any order, and from 16 bits on at any precision.
fn value<T: Number>(case: &Case, salt: u64, rank: usize, block_id: usize, index: usize) -> T {
    let ranks = case.collective.ranks();
    let bits = scramble(scramble(salt << 56 ^ (block_id as u64) << 24 ^ index as u64) + rank as u64);
    let exact_up_to = match T::DTYPE {
        DType::F8e5m2 => 1 << 3,
        DType::F8e4m3 => 1 << 4,
        DType::Bf16 => 1 << 8,
        DType::F16 => 1 << 11,
        DType::F32 | DType::F64 => 1 << 24,
        // Odd factors, because a product of many even ones is 0.
        _ => return T::from_whole((bits | u64::from(case.op == Op::Prod)).into()),
    };
    let magnitude = match case.op {
        _ if !case.kind().combines() => 1 + (bits >> 1) % exact_up_to,
        Op::Prod if (rank + index) % ranks < 4 => 1 + (bits >> 1) % 4,
        Op::Prod => 1,
        _ => 1 + (bits >> 1) % (exact_up_to / ranks as u64).max(1),
    };
    T::from_whole(i128::from(magnitude) * if bits & 1 == 0 { 1 } else { -1 })
}

fn reduce<T: Number>(op: Op, values: impl ExactSizeIterator<Item = T>) -> T {
    let ranks = values.len();
    let combine = |a: i128, b: i128| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
    };
    let result = values.map(T::to_whole).reduce(combine).unwrap_or_default();
    if op == Op::Avg { T::average(result, ranks) } else { T::from_whole(result) }
}

impl<T: Number> Data<T> {
    /// Another `salt` gives other data.
    pub fn new(case: &Case, rank: usize, salt: u64) -> Self {
        let collective = case.collective;
        let period = || 0..case.count.min(PERIOD);
        let input = |block| {
            period()
                .map(|at| {
                    value(
                        case,
                        salt,
                        collective.origin(rank, block),
                        collective.input_block_id(rank, block),
                        at,
                    )
                })
                .collect()
        };
        let expected = |block| {
            let (id, contributors) =
                (collective.output_block_id(rank, block), collective.contributors(rank, block));
            period()
                .map(|at| reduce(case.op, contributors.clone().map(|from| value(case, salt, from, id, at))))
                .collect()
        };
        Self {
            count: case.count,
            input: (0..collective.input_blocks(rank)).map(input).collect(),
            expected: (0..collective.output_blocks(rank)).map(expected).collect(),
            sends_output: case.kind() == Kind::Broadcast && rank == collective.root(),
        }
    }

    /// Each period of a buffer, with the pattern that belongs there.
    fn periods<'a>(
        &self,
        buffer: &'a mut [T],
        patterns: &'a [Vec<T>],
    ) -> impl Iterator<Item = (&'a mut [T], &'a [T])> {
        let blocks = buffer.chunks_mut(self.count.max(1)).zip(patterns);
        blocks.flat_map(|(block, pattern)| {
            block.chunks_mut(PERIOD).map(|period| {
                let len = period.len();
                (period, &pattern[..len])
            })
        })
    }

    /// Writes what this rank sends.
    pub fn write(&self, input: &mut [T], output: &mut [T]) {
        for (period, pattern) in self.periods(if self.sends_output { output } else { input }, &self.input) {
            period.copy_from_slice(pattern);
        }
    }

    /// Writes what this rank sends, and makes every element that it receives wrong.
    pub fn reset(&self, input: &mut [T], output: &mut [T]) {
        for (period, pattern) in self.periods(output, &self.expected) {
            let right = bytemuck::cast_slice::<T, u8>(pattern);
            bytemuck::cast_slice_mut::<T, u8>(period)
                .iter_mut()
                .zip(right)
                .for_each(|(byte, right)| *byte = !right);
        }
        self.write(input, output);
    }

    pub fn check(&self, output: &mut [T]) -> Verdict {
        let (mut verdict, mut start) = (Verdict::default(), 0);
        for (period, pattern) in self.periods(output, &self.expected) {
            if bytemuck::cast_slice::<T, u8>(period) != bytemuck::cast_slice::<T, u8>(pattern) {
                for (at, (found, right)) in
                    period.iter().zip(pattern).enumerate().filter(|(_, (found, right))| found != right)
                {
                    verdict.wrong += 1;
                    verdict
                        .first
                        .get_or_insert_with(|| format!("element {} is {found}, not {right}", start + at));
                }
            }
            start += period.len();
        }
        verdict
    }
}

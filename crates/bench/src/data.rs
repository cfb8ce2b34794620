//! Test data, and the results that they must give. The reference uses plain scalar arithmetic and
//! none of Tutti's kernels.

use tutti_ccl::{DType, Element, F8E4M3, F8E5M2, Op, bf16, f16, with_element};

use crate::backend::Contender;
use crate::{Case, Result};

/// Blocks repeat after this many elements, which keeps the reference cheap. It is a prime, so that
/// no chunk or segment is a multiple of it.
const PERIOD: usize = 16381;

/// An element type whose test values are small whole numbers, or any bits for an integer.
trait Number: Element + PartialEq + std::fmt::Display {
    /// Wraps for an integer.
    fn from_whole(value: i128) -> Self;
    fn to_whole(self) -> i128;
    fn average(sum: i128, ranks: usize) -> Self;
    fn to_real(self) -> f64;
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

            fn to_real(self) -> f64 {
                self as f64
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

            fn to_real(self) -> f64 {
                self.into()
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);
floats!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, f32::from; f64: f64, f64::from;
    F8E4M3: f32, F8E4M3::from_f32; F8E5M2: f32, F8E5M2::from_f32);

/// Compares two runs of elements that begin at an index, and allows floats to be so far apart.
type Compare = fn(&[u8], &[u8], usize, f64, &mut Verdict);

/// The first *tile* of each block of a rank's input and expected output. A tile is whole periods.
pub(crate) struct Data<'a> {
    pub case: &'a Case,
    input: Vec<Vec<u8>>,
    expected: Vec<Vec<u8>>,
    /// What differs from `expected` in every bit.
    spoiled: Vec<Vec<u8>>,
    compare: Compare,
    slack: f64,
}

/// The elements of outputs that were wrong.
#[derive(Default)]
pub(crate) struct Verdict {
    pub wrong: u64,
    pub first: Option<String>,
}

/// SplitMix64's finalizer.
pub(crate) fn scramble(seed: u64) -> u64 {
    let mixed = (seed ^ seed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Up to where a float holds every whole number.
fn exact_up_to(dtype: DType) -> Option<u64> {
    Some(match dtype {
        DType::F8e5m2 => 1 << 3,
        DType::F8e4m3 => 1 << 4,
        DType::Bf16 => 1 << 8,
        DType::F16 => 1 << 11,
        DType::F32 | DType::F64 => 1 << 24,
        _ => return None,
    })
}

/// Floats stay so small that every partial result is exact, in any order and at the type's own precision.
fn value<T: Number>(
    case: &Case,
    ranks: usize,
    salt: u64,
    (rank, block_id): (usize, usize),
    index: usize,
) -> T {
    let bits = scramble(scramble(salt << 56 ^ (block_id as u64) << 24 ^ index as u64) + rank as u64);
    let Some(exact_up_to) = exact_up_to(T::DTYPE) else {
        // A product of many even factors is 0, and other libraries let the sum of an average overflow.
        let any = T::from_whole((bits | u64::from(case.op == Op::Prod)).into());
        return if case.op == Op::Avg { T::average(any.to_whole(), ranks) } else { any };
    };
    let magnitude = match case.op {
        _ if !case.reduces() => 1 + (bits >> 1) % exact_up_to,
        Op::Prod if (rank + index) % ranks < 4 => 1 + (bits >> 1) % if size_of::<T>() == 1 { 2 } else { 4 },
        Op::Prod => 1,
        _ => 1 + (bits >> 1) % (exact_up_to / ranks as u64).max(1),
    };
    T::from_whole(i128::from(magnitude) * if bits & 1 == 0 { 1 } else { -1 })
}

/// What a library may be off by if it rounds at every hop, and divides before it adds.
fn slack(case: &Case, ranks: usize) -> f64 {
    let Some(exact_up_to) = exact_up_to(case.dtype).filter(|_| case.reduces()) else { return 0.0 };
    let (ranks, exact_up_to) = (ranks as f64, exact_up_to as f64);
    match case.op {
        Op::Avg => (ranks + 1.0) * (1.0 / ranks).max(1.0 / exact_up_to),
        Op::Sum if ranks > exact_up_to => ranks * ranks / exact_up_to / 4.0,
        _ => 0.0,
    }
}

fn compare<T: Number>(found: &[u8], right: &[u8], start: usize, slack: f64, verdict: &mut Verdict) {
    let [found, right] =
        [found, right].map(|bytes| bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>));
    for (at, (found, right)) in (start..).zip(found.zip(right)) {
        let is_near = slack > 0.0 && (found.to_real() - right.to_real()).abs() <= slack;
        if found != right && !is_near {
            verdict.wrong += 1;
            verdict.first.get_or_insert_with(|| format!("element {at} is {found}, not {right}"));
        }
    }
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

/// A block's id, and the ranks whose data are in it.
type Block = (usize, Vec<usize>);

/// Those of a rank's input, and of its output.
fn blocks(case: &Case, rank: usize) -> [Vec<Block>; 2] {
    let Some(collective) = case.collective() else {
        let rounds = case.rounds(rank).unwrap_or_default();
        let peers = |side: usize| rounds.iter().flat_map(move |round| round[side].iter().copied());
        return [
            peers(0).map(|to| (to, vec![rank])).collect(),
            peers(1).map(|from| (rank, vec![from])).collect(),
        ];
    };
    let input = |block| (collective.input_block_id(rank, block), vec![collective.origin(rank, block)]);
    let output =
        |block| (collective.output_block_id(rank, block), collective.contributors(rank, block).collect());
    [
        (0..collective.input_blocks(rank)).map(input).collect(),
        (0..collective.output_blocks(rank)).map(output).collect(),
    ]
}

impl<'a> Data<'a> {
    /// Another `salt` gives other data.
    pub fn new(case: &'a Case, rank: usize, ranks: usize, salt: u64) -> Self {
        with_element!(case.dtype, T => Self::of::<T>(case, rank, ranks, salt))
    }

    fn of<T: Number>(case: &'a Case, rank: usize, ranks: usize, salt: u64) -> Self {
        // A device takes few large copies, and on the host a small tile leaves the caches alone.
        let periods =
            if case.contestants.iter().all(|contestant| contestant.memory.is_on_host()) { 1 } else { 64 };
        let tile = |(id, from): Block, op: Op| {
            let element = |at| reduce(op, from.iter().map(|&from| value(case, ranks, salt, (from, id), at)));
            let period: Vec<T> = (0..case.count.min(PERIOD)).map(element).collect();
            let mut tile = bytemuck::cast_slice(&period).repeat(periods.min(case.count.div_ceil(PERIOD)));
            tile.truncate(case.block_bytes());
            tile
        };
        let [input, output] = blocks(case, rank);
        let expected: Vec<Vec<u8>> = output.into_iter().map(|block| tile(block, case.op)).collect();
        Self {
            case,
            input: input.into_iter().map(|block| tile(block, Op::Sum)).collect(),
            spoiled: expected.iter().map(|tile| tile.iter().map(|byte| !byte).collect()).collect(),
            expected,
            compare: compare::<T>,
            slack: slack(case, ranks),
        }
    }

    /// Each tile of an input or output, after its offset.
    fn tiles<'b>(&self, firsts: &'b [Vec<u8>]) -> impl Iterator<Item = (usize, &'b [u8])> + use<'b> {
        let len = self.case.block_bytes();
        firsts.iter().enumerate().flat_map(move |(block, tile)| {
            (0..len)
                .step_by(tile.len().max(1))
                .map(move |at| (block * len + at, &tile[..tile.len().min(len - at)]))
        })
    }

    fn write_input(&self, contender: &mut dyn Contender) -> Result<()> {
        let layout = contender.layout();
        self.tiles(&self.input)
            .try_for_each(|(at, tile)| contender.write(layout.input_in, layout.starts[0] + at, tile))
    }

    /// Makes every element that this rank receives wrong, and writes what it sends.
    pub fn reset(&self, contender: &mut dyn Contender) -> Result<()> {
        let start = contender.layout().starts[1];
        self.tiles(&self.spoiled).try_for_each(|(at, tile)| contender.write(1, start + at, tile))?;
        self.write_input(contender)
    }

    /// Reads the output and writes the input, as a program does between calls.
    pub fn refresh(&self, contender: &mut dyn Contender) -> Result<()> {
        let start = contender.layout().starts[1];
        for (at, tile) in self.tiles(&self.expected) {
            let lines = contender.read(start + at, tile.len())?.iter().step_by(64);
            std::hint::black_box(lines.fold(0, |seen, byte| seen | byte));
        }
        self.write_input(contender)
    }

    pub fn check(&self, contender: &mut dyn Contender, verdict: &mut Verdict) -> Result<()> {
        let (start, slack) = (
            contender.layout().starts[1],
            if contender.engine().rounds_at_every_hop() { self.slack } else { 0.0 },
        );
        for (at, right) in self.tiles(&self.expected) {
            let found = contender.read(start + at, right.len())?;
            if found != right {
                (self.compare)(found, right, at / self.case.dtype.size(), slack, verdict);
            }
        }
        Ok(())
    }
}

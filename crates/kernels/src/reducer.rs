//! Folds of any shape, put together from the kernels.

use std::mem::MaybeUninit;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::arithmetic::{And, Avg, Max, Min, Or, Prod, Sum, Xor};
use crate::copy::{Stores, copy_unfenced, prefetch_for_later};
use crate::tree::{FAN_IN, Kernel, kernel};
use crate::{DType, Isa, Op};

/// A source or target of a fold.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// Its first element. It needs no alignment.
    pub start: *mut u8,
    /// Whether it holds a partial sum: in the accumulator's type, and not yet averaged.
    pub partial: bool,
    /// How to write it, if it is a target.
    pub stores: Stores,
}

impl Span {
    /// A span of plain elements that is written through the cache.
    pub fn new(start: *mut u8) -> Self {
        Self { start, partial: false, stores: Stores::Cached }
    }
}

/// Intermediate results go through tiles that stay in the first-level cache.
const TILE: usize = 4096;

#[repr(align(64))]
struct Tile(MaybeUninit<[u8; TILE]>);

impl Tile {
    const EMPTY: Self = Self(MaybeUninit::uninit());

    fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// The kernels for one type and operator.
#[derive(Debug, Clone, Copy)]
pub struct Reducer {
    /// Indexed by whether the sources, and then the targets, are partial sums.
    kernels: [[Kernel; 2]; 2],
    element: usize,
    accumulator: usize,
    averages: bool,
}

impl Reducer {
    /// `None` if the operator is not defined for the type.
    pub fn new(dtype: DType, op: Op, isa: Isa) -> Option<Self> {
        macro_rules! kernels {
            ($type:ty, $operator:ty) => {
                kernels!($type => $type, $operator)
            };
            ($type:ty => $sum:ty, $operator:ty) => {{
                const WIDE: usize = 128 / size_of::<$sum>();
                const NARROW: usize = 32 / size_of::<$sum>();
                let kernels = [
                    [
                        kernel::<$type, $sum, $type, $operator, WIDE, NARROW>(isa),
                        kernel::<$type, $sum, $sum, $operator, WIDE, NARROW>(isa),
                    ],
                    [
                        kernel::<$sum, $sum, $type, $operator, WIDE, NARROW>(isa),
                        kernel::<$sum, $sum, $sum, $operator, WIDE, NARROW>(isa),
                    ],
                ];
                (kernels, size_of::<$sum>())
            }};
        }
        // Where the sign makes no difference, signed types share the kernels of unsigned ones.
        macro_rules! integer {
            ($type:ty, $bits:ty, $exact:ty) => {
                match op {
                    Op::Sum => kernels!($bits, Sum),
                    Op::Prod => kernels!($bits, Prod),
                    Op::Min => kernels!($type, Min),
                    Op::Max => kernels!($type, Max),
                    Op::Avg => kernels!($type => $exact, Avg),
                    Op::And => kernels!($bits, And),
                    Op::Or => kernels!($bits, Or),
                    Op::Xor => kernels!($bits, Xor),
                }
            };
        }
        macro_rules! float {
            ($type:ty, $sum:ty) => {
                match op {
                    Op::Sum | Op::Avg => kernels!($type => $sum, Sum),
                    Op::Prod => kernels!($type => $sum, Prod),
                    Op::Min => kernels!($type => $sum, Min),
                    Op::Max => kernels!($type => $sum, Max),
                    Op::And | Op::Or | Op::Xor => return None,
                }
            };
        }
        let (kernels, accumulator) = match dtype {
            DType::I8 => integer!(i8, u8, f64),
            DType::U8 => integer!(u8, u8, f64),
            DType::I16 => integer!(i16, u16, f64),
            DType::U16 => integer!(u16, u16, f64),
            DType::I32 => integer!(i32, u32, f64),
            DType::U32 => integer!(u32, u32, f64),
            DType::I64 => integer!(i64, u64, i128),
            DType::U64 => integer!(u64, u64, i128),
            DType::F16 => float!(f16, f32),
            DType::Bf16 => float!(bf16, f32),
            DType::F32 => float!(f32, f32),
            DType::F64 => float!(f64, f64),
            DType::F8e4m3 => float!(F8E4M3, f32),
            DType::F8e5m2 => float!(F8E5M2, f32),
        };
        Some(Self { kernels, element: dtype.size(), accumulator, averages: op == Op::Avg })
    }

    /// The bytes in an element, or in an element of a partial sum.
    #[inline]
    pub fn width(&self, partial: bool) -> usize {
        if partial { self.accumulator } else { self.element }
    }

    /// Whether a partial sum differs from a result, in its type or in not being averaged.
    #[inline]
    pub fn has_own_partials(&self) -> bool {
        self.accumulator != self.element || self.averages
    }

    /// The span that begins `elements` later.
    #[inline]
    pub fn advance(&self, span: Span, elements: usize) -> Span {
        Span { start: span.start.wrapping_add(elements * self.width(span.partial)), ..span }
    }

    /// Combines the sources along a binary tree, `((a + b) + (c + d)) + e`, and writes the result
    /// to every target. A single source that is no partial sum is copied as it is. `ranks` is the
    /// number of contributions in the result, by which an average divides.
    ///
    /// # Safety
    /// There must be a source. Every span must be valid for `count` elements of its kind. A target
    /// may be the same memory as a source of its kind, but not overlap one otherwise.
    #[inline]
    pub unsafe fn fold(&self, sources: &[Span], targets: &[Span], count: usize, ranks: u32) {
        let divisor = if self.averages { ranks } else { 1 };
        let plain = |spans: &[Span]| spans.iter().all(|span| !span.partial && span.stores == Stores::Cached);
        // SAFETY: the caller's promise.
        unsafe {
            match sources {
                [source] if targets.iter().all(|target| target.partial == source.partial) => {
                    self.fan_out(*source, targets, count);
                }
                _ if sources.len() <= FAN_IN && plain(sources) && plain(targets) => {
                    return self.kernels[0][0](sources, targets, count, divisor);
                }
                _ => self.fold_by_tiles::<false>(sources, targets, count, divisor),
            }
        }
        finish(targets);
    }

    /// As [`fold`](Self::fold), but along a chain, `((a + b) + c) + d`, and for sources that are not in the cache.
    ///
    /// # Safety
    /// As for `fold`, with at least two sources.
    pub unsafe fn fold_chain(&self, sources: &[Span], targets: &[Span], count: usize, ranks: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.fold_by_tiles::<true>(sources, targets, count, if self.averages { ranks } else { 1 }) };
        finish(targets);
    }

    unsafe fn fan_out(&self, source: Span, targets: &[Span], count: usize) {
        let bytes = count * self.width(source.partial);
        let stride = if targets.len() == 1 { usize::MAX } else { 4 * TILE };
        for at in (0..bytes).step_by(stride) {
            for target in targets {
                // SAFETY: the range lies within what the caller of `fold` vouches for.
                unsafe {
                    copy_unfenced(
                        source.start.add(at),
                        target.start.add(at),
                        stride.min(bytes - at),
                        target.stores,
                    )
                };
            }
        }
    }

    unsafe fn fold_by_tiles<const CHAIN: bool>(
        &self,
        sources: &[Span],
        targets: &[Span],
        count: usize,
        divisor: u32,
    ) {
        let mut tile = Tile::EMPTY;
        let result = Span { partial: targets.iter().any(|target| target.partial), ..Span::new(tile.start()) };
        let simple =
            sources.len() <= FAN_IN && !result.partial && sources.iter().all(|source| !source.partial);
        // Tiles end on a target's cache lines, because a line that is streamed in two parts is slow.
        let streamed = targets.iter().find(|target| target.stores == Stores::Streaming);
        let misalignment = streamed.map_or(0, |target| target.start.addr() % 64 / self.width(target.partial));
        let tile_len = TILE / self.accumulator;
        let mut moved = [result; FAN_IN];
        let mut at = 0;
        while at < count {
            let len = (if at == 0 { tile_len - misalignment } else { tile_len }).min(count - at);
            // SAFETY: the tile holds `len` accumulators, and `at + len` is within every span.
            unsafe {
                if CHAIN {
                    self.chain_tile(sources, at, len, result, divisor);
                } else if simple {
                    moved
                        .iter_mut()
                        .zip(sources)
                        .for_each(|(moved, &source)| *moved = self.advance(source, at));
                    self.kernels[0][0](&moved[..sources.len()], &[result], len, divisor);
                } else {
                    self.fold_tile(sources, at, len, result, divisor);
                }
                for target in targets.iter().map(|&target| self.advance(target, at)) {
                    if target.partial == result.partial {
                        copy_unfenced(
                            result.start,
                            target.start,
                            len * self.width(result.partial),
                            target.stores,
                        );
                    } else {
                        self.kernels[1][0](&[result], &[target], len, divisor);
                    }
                }
            }
            at += len;
        }
    }

    /// Reads a little of each source in turn, and asks for its next page, so that their cache misses overlap.
    unsafe fn chain_tile(&self, sources: &[Span], at: usize, len: usize, result: Span, divisor: u32) {
        const PIECE: usize = 512;
        let mut tile = Tile::EMPTY;
        let subtotal = Span { partial: true, ..Span::new(tile.start()) };
        for done in (0..len).step_by(PIECE / self.accumulator) {
            let len = (PIECE / self.accumulator).min(len - done);
            let mut sum = self.advance(sources[0], at + done);
            let look_ahead = |span: Span| {
                (0..len * self.width(span.partial))
                    .step_by(64)
                    .for_each(|line| prefetch_for_later(span.start.wrapping_add(TILE + line)))
            };
            look_ahead(sum);
            for (index, &source) in sources.iter().enumerate().skip(1) {
                let source = self.advance(source, at + done);
                let target = if index + 1 == sources.len() { self.advance(result, done) } else { subtotal };
                look_ahead(source);
                // SAFETY: both tiles hold `len` accumulators, and the sources `len` elements from here.
                unsafe { self.fold_tile(&[sum, source], 0, len, target, divisor) };
                sum = target;
            }
        }
    }

    /// Folds elements `at..at + len` of the sources into the start of `result`. Subtrees of a power
    /// of eight sources are made first, which keeps the order of one binary tree.
    unsafe fn fold_tile(&self, sources: &[Span], at: usize, len: usize, result: Span, divisor: u32) {
        let subtree = FAN_IN.pow((sources.len() - 1).max(1).ilog(FAN_IN));
        let partial = subtree > 1 || sources.iter().any(|source| source.partial);
        let mut tiles = [const { Tile::EMPTY }; FAN_IN];
        let mut starts = [result; FAN_IN];
        for ((group, tile), start) in sources.chunks(subtree).zip(&mut tiles).zip(&mut starts) {
            *start = match *group {
                [only] if self.width(only.partial) == self.width(partial) => self.advance(only, at),
                _ => {
                    let subtotal = Span { partial: true, ..Span::new(tile.start()) };
                    // SAFETY: the tile holds `len` accumulators.
                    unsafe { self.fold_tile(group, at, len, subtotal, 1) };
                    subtotal
                }
            };
        }
        let kernel = self.kernels[usize::from(partial)][usize::from(result.partial)];
        let divisor = if result.partial { 1 } else { divisor };
        // SAFETY: each start is a source or a tile with `len` elements of the kind that the kernel reads.
        unsafe { kernel(&starts[..sources.len().div_ceil(subtree)], &[result], len, divisor) };
    }
}

#[inline]
fn finish(targets: &[Span]) {
    if targets.iter().any(|target| target.stores == Stores::Streaming) {
        Stores::Streaming.finish();
    }
}

//! The inner loop: up to eight sources are summed in registers and stored to every target.

use crate::Span;
use crate::arithmetic::{Operator, Stored, map};
use crate::isa::{Isa, Level};

/// The most sources of one kernel call.
pub(crate) const FAN_IN: usize = 8;

/// `targets[..][i] = tree(sources[..][i]) / divisor` for `i` below `count`.
///
/// The pointers need no alignment. Each must be valid for `count` elements, and a target may equal
/// a source but not overlap it otherwise.
pub(crate) type Kernel = unsafe fn(sources: &[Span], targets: &[Span], count: usize, divisor: u32);

/// The kernel that reads `S`, computes in `A` and writes `T`, in strides of `WIDE` elements, then
/// of `NARROW`, then of one.
pub(crate) fn kernel<S, A, T, O, const WIDE: usize, const NARROW: usize>(isa: Isa) -> Kernel
where
    S: Stored<A>,
    A: bytemuck::Pod,
    T: Stored<A>,
    O: Operator<A>,
{
    macro_rules! compile {
        ($(#[$features:meta])? F16C = $f16c:literal) => {{
            $(#[$features])?
            unsafe fn run<S: Stored<A>, A: bytemuck::Pod, T: Stored<A>, O: Operator<A>, const WIDE: usize, const NARROW: usize>(
                sources: &[Span], targets: &[Span],
                count: usize,
                divisor: u32,
            ) {
                // SAFETY: the caller keeps the contract of `Kernel`.
                unsafe {
                    let wide = strides::<S, A, T, O, WIDE, $f16c>;
                    let done = match (sources, targets) {
                        // Two ranks are common, and few enough for all addresses to stay in registers.
                        (&[a, b], &[to]) if size_of::<S>() == size_of::<T>() => wide(&[a, b], &[to], 0, count, divisor),
                        (&[a, b], &[to, too]) if size_of::<S>() == size_of::<T>() => wide(&[a, b], &[to, too], 0, count, divisor),
                        _ => wide(sources, targets, 0, count, divisor),
                    };
                    let done = strides::<S, A, T, O, NARROW, $f16c>(sources, targets, done, count, divisor);
                    strides::<S, A, T, O, 1, $f16c>(sources, targets, done, count, divisor);
                }
            }
            run::<S, A, T, O, WIDE, NARROW>
        }};
    }
    match isa.0 {
        Level::Baseline => compile!(F16C = false),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => compile!(
            #[target_feature(enable = "avx2,f16c")]
            F16C = true
        ),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => compile!(
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
            F16C = true
        ),
    }
}

/// Does as many whole strides of `N` elements as fit from `at`, and returns where they end.
#[inline(always)]
unsafe fn strides<
    S: Stored<A>,
    A: bytemuck::Pod,
    T: Stored<A>,
    O: Operator<A>,
    const N: usize,
    const F16C: bool,
>(
    sources: &[Span],
    targets: &[Span],
    mut at: usize,
    count: usize,
    divisor: u32,
) -> usize {
    // Macros, because closures would not inherit the caller's vector instructions.
    macro_rules! tree {
        ($first:expr) => {
            // SAFETY: the stride lies within the `count` elements for which every source is valid.
            S::widen::<N, F16C>(unsafe { sources[$first].start.cast::<S>().add(at).cast::<[S; N]>().read_unaligned() })
        };
        ($first:expr, $half:literal $(, $smaller:literal)*) => {{
            let mut sum = tree!($first $(, $smaller)*);
            if $first + $half < sources.len() {
                let other = tree!($first + $half $(, $smaller)*);
                for lane in 0..N {
                    sum[lane] = O::apply(sum[lane], other[lane]);
                }
            }
            sum
        }};
    }
    while at + N <= count {
        let mut sum = tree!(0, 4, 2, 1);
        if divisor != 1 {
            sum = map(sum, |lane| O::divide(lane, divisor));
        }
        let result = T::narrow::<N, F16C>(sum);
        for target in targets {
            // SAFETY: the stride lies within the `count` elements for which every target is valid.
            unsafe { target.start.cast::<T>().add(at).cast::<[T; N]>().write_unaligned(result) };
            // A stride is vectors already. Left to itself, LLVM also vectorizes these loops, with gathers
            // that are ten times as slow.
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
        }
        at += N;
    }
    at
}

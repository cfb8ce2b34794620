//! Operators and conversions on arrays of fixed length, written without branches so that the
//! compiler turns them into vector instructions.

use float8::{F8E4M3, F8E5M2};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::fp8::{E4M3, E5M2};

#[inline(always)]
pub(crate) fn map<A: Copy, B: bytemuck::Pod, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::zeroed(); N];
    for lane in 0..N {
        to[lane] = f(from[lane]);
    }
    to
}

/// An operator on accumulators of type `A`.
pub(crate) trait Operator<A> {
    fn apply(a: A, b: A) -> A;

    /// Turns a sum into an average.
    #[inline(always)]
    fn divide(sum: A, _ranks: u32) -> A {
        sum
    }
}

pub(crate) struct Sum;
pub(crate) struct Prod;
pub(crate) struct Min;
pub(crate) struct Max;
/// The integer average. Floats use [`Sum`], which also divides.
pub(crate) struct Avg;
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

macro_rules! operator {
    ($operator:ident for $($type:ty),*: |$a:ident, $b:ident| $apply:expr) => {$(
        impl Operator<$type> for $operator {
            #[inline(always)]
            fn apply($a: $type, $b: $type) -> $type {
                $apply
            }
        }
    )*};
}

macro_rules! dividing_sum {
    ($operator:ident for $($type:ty),*) => {$(
        impl Operator<$type> for $operator {
            #[inline(always)]
            fn apply(a: $type, b: $type) -> $type {
                a + b
            }

            #[inline(always)]
            fn divide(sum: $type, ranks: u32) -> $type {
                sum / ranks as $type
            }
        }
    )*};
}

dividing_sum!(Sum for f32, f64);
// An f64 holds any sum of 32-bit integers exactly, and unlike integers it has a vector division.
dividing_sum!(Avg for f64, i128);
operator!(Sum for u8, u16, u32, u64: |a, b| a.wrapping_add(b));
operator!(Prod for u8, u16, u32, u64: |a, b| a.wrapping_mul(b));
operator!(Prod for f32, f64: |a, b| a * b);
operator!(Min for i8, u8, i16, u16, i32, u32, i64, u64: |a, b| a.min(b));
operator!(Max for i8, u8, i16, u16, i32, u32, i64, u64: |a, b| a.max(b));
operator!(And for u8, u16, u32, u64: |a, b| a & b);
operator!(Or for u8, u16, u32, u64: |a, b| a | b);
operator!(Xor for u8, u16, u32, u64: |a, b| a ^ b);
// The two selections differ only for a NaN or for zeros of both signs. Joining their bits then
// gives a NaN, or -0.
operator!(Min for f32, f64: |a, b| {
    let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
    bytemuck::cast(one.to_bits() | other.to_bits())
});
operator!(Max for f32, f64: |a, b| -Min::apply(-a, -b));

/// A type in memory whose arithmetic is done in `A`. `F16C` says that those instructions may be used.
pub(crate) trait Stored<A>: bytemuck::Pod {
    fn widen<const N: usize, const F16C: bool>(values: [Self; N]) -> [A; N];
    fn narrow<const N: usize, const F16C: bool>(values: [A; N]) -> [Self; N];
}

macro_rules! stored {
    ($($type:ty),* => $accumulator:ty: $widen:expr, $narrow:expr) => {$(
        impl Stored<$accumulator> for $type {
            #[inline(always)]
            fn widen<const N: usize, const F16C: bool>(values: [Self; N]) -> [$accumulator; N] {
                map(values, $widen)
            }

            #[inline(always)]
            fn narrow<const N: usize, const F16C: bool>(values: [$accumulator; N]) -> [Self; N] {
                map(values, $narrow)
            }
        }
    )*};
}

impl<T: bytemuck::Pod> Stored<T> for T {
    #[inline(always)]
    fn widen<const N: usize, const F16C: bool>(values: [T; N]) -> [T; N] {
        values
    }

    #[inline(always)]
    fn narrow<const N: usize, const F16C: bool>(values: [T; N]) -> [T; N] {
        values
    }
}

stored!(i8, u8, i16, u16, i32, u32 => f64: f64::from, |average| average as Self);
stored!(i64, u64 => i128: i128::from, |average| average as Self);
stored!(F8E4M3 => f32: |value| E4M3.widen(value.to_bits()), |value| Self::from_bits(E4M3.narrow(value)));
stored!(F8E5M2 => f32: |value| E5M2.widen(value.to_bits()), |value| Self::from_bits(E5M2.narrow(value)));
stored!(bf16 => f32: |value| f32::from_bits(u32::from(value.to_bits()) << 16), |value| {
    let bits = value.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
});

// The library's conversions check the processor on every call, which costs more than they do.
impl Stored<f32> for f16 {
    #[inline(always)]
    fn widen<const N: usize, const F16C: bool>(values: [f16; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            for (to, from) in wide.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0) {
                // SAFETY: `F16C` is set only in kernels that are compiled for, and run on, such processors.
                *to = bytemuck::cast(unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*from)) });
            }
            return wide;
        }
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize, const F16C: bool>(values: [f32; N]) -> [f16; N] {
        let mut narrow = [f16::ZERO; N];
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph};
            for (to, from) in narrow.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0) {
                // SAFETY: `F16C` is set only in kernels that are compiled for, and run on, such processors.
                *to = bytemuck::cast(unsafe { _mm256_cvtps_ph::<NEAREST>(bytemuck::cast(*from)) });
            }
            return narrow;
        }
        narrow.convert_from_f32_slice(&values);
        narrow
    }
}

//! C's values as Rust's. Whatever C can pass is checked.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use tutti_ccl::{DType, Op};
use tutti_dynamic::{Error, Result};

/// The type of the elements. Those that NCCL has keep its numbers.
#[derive(Clone, Copy, strum::VariantArray)]
#[repr(C)]
pub enum tuttiDataType_t {
    tuttiInt8 = 0,
    tuttiUint8 = 1,
    tuttiInt32 = 2,
    tuttiUint32 = 3,
    tuttiInt64 = 4,
    tuttiUint64 = 5,
    tuttiFloat16 = 6,
    tuttiFloat32 = 7,
    tuttiFloat64 = 8,
    tuttiBfloat16 = 9,
    tuttiFloat8e4m3 = 10,
    tuttiFloat8e5m2 = 11,
    tuttiInt16 = 12,
    tuttiUint16 = 13,
}

/// How a reduction combines elements. The last three are bitwise, for integers.
#[derive(Clone, Copy, strum::VariantArray)]
#[repr(C)]
pub enum tuttiRedOp_t {
    tuttiSum = 0,
    tuttiProd = 1,
    tuttiMax = 2,
    tuttiMin = 3,
    tuttiAvg = 4,
    tuttiAnd = 5,
    tuttiOr = 6,
    tuttiXor = 7,
}

/// A cudaStream_t for buffers on a GPU, or TUTTI_HOST for buffers in the host's memory.
pub type tuttiStream_t = *mut c_void;

/// The value of `TUTTI_HOST`.
pub(crate) const HOST: usize = usize::MAX;

/// The variants must be numbered from 0.
///
/// # Safety
/// `value` must be an initialized int.
#[inline]
pub(crate) unsafe fn variant<T: strum::VariantArray + Copy>(what: &str, value: MaybeUninit<T>) -> Result<T> {
    const { assert!(size_of::<T>() == size_of::<c_int>()) };
    // SAFETY: the caller's promise.
    let number = unsafe { value.as_ptr().cast::<c_int>().read() };
    T::VARIANTS.get(number as usize).copied().ok_or_else(|| Error::invalid(format!("{number} is not {what}")))
}

/// # Safety
/// As for [`variant`].
#[inline]
pub(crate) unsafe fn dtype(value: MaybeUninit<tuttiDataType_t>) -> Result<DType> {
    use DType::*;
    const ALL: [DType; 14] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8e4m3, F8e5m2, I16, U16];
    // SAFETY: the caller's promise.
    Ok(ALL[unsafe { variant("a tuttiDataType_t", value) }? as usize])
}

/// # Safety
/// As for [`variant`].
#[inline]
pub(crate) unsafe fn operator(value: MaybeUninit<tuttiRedOp_t>) -> Result<Op> {
    use Op::*;
    // SAFETY: the caller's promise.
    Ok([Sum, Prod, Max, Min, Avg, And, Or, Xor][unsafe { variant("a tuttiRedOp_t", value) }? as usize])
}

#[inline]
pub(crate) fn index(what: &str, value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| Error::invalid(format!("{what} must not be negative, but is {value}")))
}

/// Where a result goes.
///
/// # Safety
/// The pointer must be null or valid for writing.
pub(crate) unsafe fn place<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }
        .ok_or_else(|| Error::invalid(format!("{name} is NULL")))
}

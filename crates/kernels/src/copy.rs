//! Copies, and hints to the cache.

#[cfg(target_arch = "x86_64")]
use crate::isa::is_amd;

/// How results are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache.
    Cached,
    /// Past the cache, which saves reading each line before it is overwritten. It pays when the
    /// data would not stay in the cache anyway.
    Streaming,
}

impl Stores {
    /// Orders the streaming stores so far before later stores, as ordinary ones are.
    #[inline]
    pub(crate) fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 processor has the instruction.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// Copies `bytes` from `from` to `to`, unless they are the same.
///
/// # Safety
/// Both must be valid for `bytes`, and either equal or apart.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
    // SAFETY: the caller's promise.
    unsafe { copy_unfenced(from, to, bytes, stores) };
    stores.finish();
}

/// As [`copy`], but the caller must call [`Stores::finish`] before the target is used.
#[inline]
pub(crate) unsafe fn copy_unfenced(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
    if from == to {
        return;
    }
    // The C library's large copies use `rep movsb`. Intel's is the fastest copy there is, but AMD's
    // is several times slower than a loop unless both sides are aligned alike.
    #[cfg(target_arch = "x86_64")]
    if bytes >= 256
        && (stores == Stores::Streaming || bytes >= 1024 && is_amd())
        && std::arch::is_x86_feature_detected!("avx2")
    {
        // SAFETY: the processor has AVX2, and the rest is the caller's promise.
        return unsafe { copy_lines(from, to, bytes, stores) };
    }
    let _ = stores;
    // SAFETY: they are not equal, so the caller promises that they are apart.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_lines(from: *const u8, to: *mut u8, bytes: usize, stores: Stores) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256};

    let head = to.align_offset(64);
    let tail = head + (bytes - head) / 64 * 64;
    macro_rules! lines {
        ($store:ident) => {
            for line in 0..(bytes - head) / 64 {
                let at = head + 64 * line;
                let (low, high) =
                    (_mm256_loadu_si256(from.add(at).cast()), _mm256_loadu_si256(from.add(at + 32).cast()));
                $store(to.add(at).cast(), low);
                $store(to.add(at + 32).cast(), high);
                // Keeps the compiler from turning the loop back into a call of the C library.
                std::arch::asm!("", options(nomem, nostack, preserves_flags));
            }
        };
    }
    // SAFETY: `bytes` is more than a line, so all three parts lie within it; the middle is aligned.
    unsafe {
        std::ptr::copy_nonoverlapping(from, to, head);
        match stores {
            Stores::Cached => lines!(_mm256_store_si256),
            Stores::Streaming => lines!(_mm256_stream_si256),
        }
        std::ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
    }
}

macro_rules! hint {
    ($address:expr, $x86:literal, $arm:literal) => {
        // SAFETY: a prefetch changes no memory and never faults, whatever the address.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86, in(reg) $address.addr(), options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($arm, in(reg) $address.addr(), options(nostack, preserves_flags, readonly));
        }
    };
}

/// Starts fetching the cache line at `address`.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    hint!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// The same, but only as far as the second-level cache.
#[inline(always)]
pub(crate) fn prefetch_for_later(address: *const u8) {
    hint!(address, "prefetcht1 [{}]", "prfm pldl2keep, [{}]");
}

/// Starts taking the cache line at `address` away from other cores, so that a store finds it ready.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    hint!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

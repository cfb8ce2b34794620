//! Errors as codes and messages. No panic gets past here.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tutti_ccl::Error as Ranks;
use tutti_dynamic::{Error, Result};

use crate::comm::tuttiComm_t;
use crate::types::variant;

/// What a function returns. After an error, tuttiGetLastError has the cause.
#[derive(Clone, Copy, strum::VariantArray)]
#[repr(C)]
pub enum tuttiResult_t {
    tuttiSuccess = 0,
    /// There is no GPU, or CUDA, NVRTC or NCCL has failed.
    tuttiUnhandledCudaError = 1,
    /// The system has refused something, or the job could not start.
    tuttiSystemError = 2,
    /// A bug in Tutti.
    tuttiInternalError = 3,
    tuttiInvalidArgument = 4,
    /// The ranks' calls do not go together, or the caller is a forked child.
    tuttiInvalidUsage = 5,
    /// A rank has died, left or aborted.
    tuttiRemoteError = 6,
    /// No function returns this. It keeps NCCL's numbers.
    tuttiInProgress = 7,
    /// A wait took longer than TUTTI_TIMEOUT.
    tuttiTimeout = 8,
}

use tuttiResult_t::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[cold]
pub(crate) fn remember(code: tuttiResult_t, message: &str) -> tuttiResult_t {
    crate::group::note(code, message);
    // A destructor of the caller's may run after this thread's own.
    _ = LAST_ERROR
        .try_with(|last| last.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    code
}

#[cold]
pub(crate) fn report(error: Error) -> tuttiResult_t {
    let code = match &error {
        Error::Ranks(Ranks::Invalid(_)) => tuttiInvalidArgument,
        Error::Ranks(Ranks::Mismatch { .. } | Ranks::Forked) => tuttiInvalidUsage,
        Error::Ranks(Ranks::Timeout { .. }) => tuttiTimeout,
        Error::Ranks(Ranks::Start(_) | Ranks::System { .. }) => tuttiSystemError,
        Error::Ranks(_) => tuttiRemoteError,
        _ => tuttiUnhandledCudaError,
    };
    remember(code, &error.to_string())
}

/// Runs the body of a function. `after_panic` tells whoever would wait for it.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>, after_panic: impl FnOnce()) -> tuttiResult_t {
    catch_unwind(AssertUnwindSafe(|| body().map_or_else(report, |()| tuttiSuccess))).unwrap_or_else(|panic| {
        after_panic();
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        remember(tuttiInternalError, &format!("Tutti has a bug: {}", text.unwrap_or("it panicked")))
    })
}

/// A few words for a result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiGetErrorString(result: MaybeUninit<tuttiResult_t>) -> *const c_char {
    // SAFETY: C has passed an int.
    let text = match unsafe { variant("", result) } {
        Ok(tuttiSuccess) => c"no error",
        Ok(tuttiUnhandledCudaError) => c"CUDA error",
        Ok(tuttiSystemError) => c"system error",
        Ok(tuttiInternalError) => c"internal error",
        Ok(tuttiInvalidArgument) => c"invalid argument",
        Ok(tuttiInvalidUsage) => c"invalid usage",
        Ok(tuttiRemoteError) => c"a rank has failed",
        Ok(tuttiInProgress) => c"in progress",
        Ok(tuttiTimeout) => c"timeout",
        Err(_) => c"unknown result",
    };
    text.as_ptr()
}

/// The cause of this thread's last error, until its next one. As in NCCL, comm is unused and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tuttiGetLastError(comm: tuttiComm_t) -> *const c_char {
    _ = comm;
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, as major * 10000 + minor * 100 + patch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiGetVersion(version: *mut c_int) -> tuttiResult_t {
    let parts =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    let number = parts.iter().fold(0, |number, part| 100 * number + part.parse().unwrap_or(0));
    // SAFETY: the pointer is null or valid.
    guard(
        || unsafe { crate::types::place("version", version) }.map(|version| _ = version.write(number)),
        || (),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        let mut told = false;
        assert!(matches!(guard(|| panic!("at {}", 7), || told = true), tuttiInternalError) && told);
        assert_eq!(LAST_ERROR.take().to_str(), Ok("Tutti has a bug: at 7"));
    }
}

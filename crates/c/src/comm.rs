//! Making, asking and ending communicators, and their shared memory.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, PoisonError};

use tutti_ccl::{AbortHandle, Communicator, JobId, Settings};
use tutti_dynamic::{Endpoint, Error, Result, SharedMemory};

use crate::group;
use crate::result::{guard, report, tuttiResult_t};
use crate::types::{index, place};

/// One rank's handle on a group of ranks.
pub struct tuttiComm {
    pub(crate) endpoint: Endpoint,
    /// All that another thread may touch.
    abort: AbortHandle,
}

pub type tuttiComm_t = *mut tuttiComm;

pub const TUTTI_UNIQUE_ID_BYTES: usize = 128;

/// For tuttiCommSplit: the rank joins no group.
pub const TUTTI_SPLIT_NOCOLOR: c_int = -1;

/// A job's address and secret.
#[repr(C)]
pub struct tuttiUniqueId {
    internal: [c_char; TUTTI_UNIQUE_ID_BYTES],
}

static ALLOCATIONS: Mutex<BTreeMap<u64, SharedMemory>> = Mutex::new(BTreeMap::new());

pub(crate) fn wrap(comm: Communicator) -> tuttiComm_t {
    Box::into_raw(Box::new(tuttiComm { abort: comm.abort_handle(), endpoint: Endpoint::new(comm) }))
}

/// Runs the body of a function that takes a communicator.
///
/// # Safety
/// `comm` must be null or alive.
#[inline(always)]
pub(crate) unsafe fn with(comm: tuttiComm_t, body: impl FnOnce(&tuttiComm) -> Result<()>) -> tuttiResult_t {
    // SAFETY: the caller's promise.
    match unsafe { comm.as_ref() } {
        Some(comm) => guard(|| body(comm), || comm.abort.abort("Tutti has a bug")),
        None => report(Error::invalid("comm is NULL".into())),
    }
}

/// Joins the job that `tutti run`, mpirun, srun or torchrun started. Without a launcher, it has one rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommInitWorld(comm: *mut tuttiComm_t) -> tuttiResult_t {
    // SAFETY: the pointer is null or valid.
    let body =
        || unsafe { place("comm", comm) }.and_then(|comm| Ok(_ = comm.write(wrap(Communicator::world()?))));
    guard(body, || ())
}

/// Makes the id for tuttiCommInitRank. Call it on the host of rank 0, and pass the id to all ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiGetUniqueId(uniqueId: *mut tuttiUniqueId) -> tuttiResult_t {
    let make = || Ok::<_, Error>(tuttiUniqueId { internal: bytemuck::cast(JobId::new()?) });
    // SAFETY: the pointer is null or valid.
    guard(
        || unsafe { place("uniqueId", uniqueId) }.and_then(|id| make().map(|made| _ = id.write(made))),
        || (),
    )
}

/// Joins the job with this id, and returns when all of its ranks have. In a group, comm is set by tuttiGroupEnd.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommInitRank(
    comm: *mut tuttiComm_t,
    nranks: c_int,
    commId: tuttiUniqueId,
    rank: c_int,
) -> tuttiResult_t {
    let body = || {
        let (id, rank, size) =
            (bytemuck::cast(commId.internal), index("rank", rank)?, index("nranks", nranks)?);
        // SAFETY: the pointer is null, or valid until the group ends.
        group::join(unsafe { place("comm", comm) }?, move || {
            Communicator::join_by_id(&id, rank, size, &Settings::from_env()?)
        })
    };
    guard(body, || ())
}

/// Makes nranks communicators in this process, for as many threads or for calls in a group. Each uses the GPU
/// of its first buffer, so devlist is unused and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommInitAll(
    comms: *mut tuttiComm_t,
    nranks: c_int,
    devlist: *const c_int,
) -> tuttiResult_t {
    _ = devlist;
    // SAFETY: the pointer is null, or has room for so many.
    let body = || unsafe {
        place("comms", comms)?;
        let all = Communicator::threads(index("nranks", nranks)?, &Settings::from_env()?)?;
        all.into_iter().enumerate().for_each(|(rank, comm)| comms.add(rank).write(wrap(comm)));
        Ok(())
    };
    guard(body, || ())
}

/// Divides the ranks into groups by color, ordered by key and then by rank. With TUTTI_SPLIT_NOCOLOR, newcomm
/// becomes NULL. It always blocks, also in a group. config must be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommSplit(
    comm: tuttiComm_t,
    color: c_int,
    key: c_int,
    newcomm: *mut tuttiComm_t,
    config: *const c_void,
) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        with(comm, |tuttiComm { endpoint, .. }| {
            let arguments = || match config.is_null() {
                true => Ok((
                    place("newcomm", newcomm)?,
                    (color != TUTTI_SPLIT_NOCOLOR).then(|| index("color", color)).transpose()?,
                )),
                false => Err(Error::invalid("config must be NULL".into())),
            };
            let (newcomm, color) = arguments().map_err(|error| endpoint.fail(error))?;
            let part =
                endpoint.comm().split(color.unwrap_or(usize::MAX), key.abs_diff(c_int::MIN) as usize)?;
            newcomm.write(color.map_or(std::ptr::null_mut(), |_| wrap(part)));
            Ok(())
        })
    }
}

/// Frees a communicator, and waits for no peer. Work in a GPU's stream goes on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommDestroy(comm: tuttiComm_t) -> tuttiResult_t {
    let body = || {
        // SAFETY: it comes from `wrap`, and the caller gives it up.
        drop((!comm.is_null()).then(|| unsafe { Box::from_raw(comm) }));
        Ok(())
    };
    guard(body, || ())
}

/// Fails a communicator on all ranks, which ends their waits. Any thread may call this while another is in a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommRevoke(comm: tuttiComm_t) -> tuttiResult_t {
    // SAFETY: it is null or alive, and only the handle is used, which threads may share.
    unsafe {
        with(comm, |comm| {
            comm.abort.abort("the program has revoked its communicator");
            Ok(())
        })
    }
}

/// tuttiCommRevoke, then tuttiCommDestroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommAbort(comm: tuttiComm_t) -> tuttiResult_t {
    // SAFETY: the caller's promises are those of both.
    unsafe {
        tuttiCommRevoke(comm);
        tuttiCommDestroy(comm)
    }
}

/// Sets asyncError to the communicator's error, if any rank has failed. A call that fails on the GPU lets its stream
/// go on, so its output counts only if this finds no error after the stream has passed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommGetAsyncError(
    comm: tuttiComm_t,
    asyncError: *mut tuttiResult_t,
) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        ask(comm, "asyncError", asyncError, |endpoint| {
            endpoint.check().map_or_else(report, |()| tuttiResult_t::tuttiSuccess)
        })
    }
}

/// # Safety
/// The pointers must be null or valid.
unsafe fn ask<T>(
    comm: tuttiComm_t,
    name: &str,
    answer: *mut T,
    question: impl FnOnce(&Endpoint) -> T,
) -> tuttiResult_t {
    // SAFETY: the caller's promise.
    unsafe { with(comm, |comm| place(name, answer).map(|answer| _ = answer.write(question(&comm.endpoint)))) }
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommCount(comm: tuttiComm_t, count: *mut c_int) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe { ask(comm, "count", count, |endpoint| endpoint.comm().size() as c_int) }
}

/// This rank's number, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommUserRank(comm: tuttiComm_t, rank: *mut c_int) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe { ask(comm, "rank", rank, |endpoint| endpoint.comm().rank() as c_int) }
}

/// This rank's number among those of its host, by which to choose a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiCommLocalRank(comm: tuttiComm_t, rank: *mut c_int) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe { ask(comm, "rank", rank, |endpoint| endpoint.comm().local_rank() as c_int) }
}

/// Allocates zeroed memory that peers use without a copy: on the host if device is negative, and otherwise on that
/// GPU, where all ranks must call this together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tuttiMemAlloc(
    comm: tuttiComm_t,
    ptr: *mut *mut c_void,
    size: usize,
    device: c_int,
) -> tuttiResult_t {
    // SAFETY: the pointers are null or valid.
    unsafe {
        with(comm, |tuttiComm { endpoint, .. }| {
            let ptr = place("ptr", ptr).map_err(|error| endpoint.fail(error))?;
            let memory = endpoint.alloc(size, device.try_into().ok())?;
            ptr.write(std::ptr::with_exposed_provenance_mut(memory.address() as usize));
            ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner).insert(memory.address(), memory);
            Ok(())
        })
    }
}

/// Frees memory from tuttiMemAlloc, before or after its communicator. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn tuttiMemFree(ptr: *mut c_void) -> tuttiResult_t {
    let body = || {
        let memory = ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner).remove(&(ptr.addr() as u64));
        (memory.is_some() || ptr.is_null())
            .then_some(())
            .ok_or_else(|| Error::invalid(format!("{ptr:p} is not from tuttiMemAlloc")))
    };
    guard(body, || ())
}

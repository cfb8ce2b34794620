//! Groups of calls, which all start before any is waited for.

use std::cell::{Cell, RefCell};
use std::mem::{ManuallyDrop, MaybeUninit};

use tutti_ccl::Communicator;
use tutti_dynamic::{Endpoint, Error, Pending, Result};

use crate::comm::{tuttiComm_t, wrap};
use crate::result::{guard, remember, tuttiResult_t};

type Wait = Box<dyn FnOnce() -> Result<()>>;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The waits for this thread's calls. They have no destructor, so that the caller's own can still use groups.
    static WAITS: RefCell<ManuallyDrop<Vec<Wait>>> = RefCell::default();
    /// The first call of the group that has been refused.
    static REFUSED: Cell<ManuallyDrop<Option<(tuttiResult_t, String)>>> = Cell::default();
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Keeps an error for the end of the group, if there is one.
pub(crate) fn note(code: tuttiResult_t, message: &str) {
    if is_open() {
        let earlier = ManuallyDrop::into_inner(REFUSED.take());
        REFUSED.set(ManuallyDrop::new(earlier.or_else(|| Some((code, message.into())))));
    }
}

/// Fails a communicator over a wrong argument. A group's earlier calls may be waiting for its later ones, so it does not wait for those.
pub(crate) fn refuse(endpoint: &Endpoint, error: Error) -> Error {
    if is_open() { endpoint.fail_now(error) } else { endpoint.fail(error) }
}

/// # Safety
/// The call's stream must last until the group ends.
pub(crate) unsafe fn add(mut pending: Pending) {
    // SAFETY: the caller's promise.
    WAITS.with_borrow_mut(|waits| waits.push(Box::new(move || unsafe { pending.wait(None) }.map(drop))));
}

/// Makes a communicator: at once or, in a group, beside the others.
pub(crate) fn join(
    comm: &'static mut MaybeUninit<tuttiComm_t>,
    join: impl FnOnce() -> tutti_ccl::Result<Communicator> + Send + 'static,
) -> Result<()> {
    comm.write(std::ptr::null_mut());
    let mut deliver = move |joined: tutti_ccl::Result<_>| Ok(_ = comm.write(wrap(joined?)));
    if !is_open() {
        return deliver(join());
    }
    let joining = std::thread::spawn(join);
    let wait = move || deliver(joining.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
    WAITS.with_borrow_mut(|waits| waits.push(Box::new(wait)));
    Ok(())
}

/// Until tuttiGroupEnd, this thread's calls only start. So it can receive before it sends, or act for several ranks.
/// Groups may nest.
#[unsafe(no_mangle)]
pub extern "C" fn tuttiGroupStart() -> tuttiResult_t {
    DEPTH.set(DEPTH.get() + 1);
    tuttiResult_t::tuttiSuccess
}

/// Ends a group. The outermost waits for all of its calls, and returns the first error.
#[unsafe(no_mangle)]
pub extern "C" fn tuttiGroupEnd() -> tuttiResult_t {
    let body = || {
        DEPTH.set(
            DEPTH.get().checked_sub(1).ok_or_else(|| Error::invalid("no group has been started".into()))?,
        );
        let waits = if is_open() { Vec::new() } else { ManuallyDrop::into_inner(WAITS.take()) };
        waits.into_iter().map(|wait| wait()).collect::<Vec<_>>().into_iter().collect()
    };
    let code = guard(body, || ());
    let refused = if is_open() { None } else { ManuallyDrop::into_inner(REFUSED.take()) };
    refused.map_or(code, |(code, message)| remember(code, &message))
}

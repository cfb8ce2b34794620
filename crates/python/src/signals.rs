//! Runs Python's signal handlers while the main thread waits without the GIL.

use std::cell::Cell;

use pyo3::prelude::*;

use crate::errors::Raise;

thread_local! {
    /// What a handler has raised during this thread's wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether a handler has raised an exception, as that of Ctrl-C does.
pub fn is_interrupted() -> bool {
    // Only the main thread runs handlers, and others must not ask for the GIL while the interpreter ends.
    if rustix::thread::gettid() != rustix::process::getpid() {
        return false;
    }
    let outer = IN_HANDLER.replace(true);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    IN_HANDLER.set(outer);
    raised.map(keep_for_the_wait).is_some()
}

/// Makes this the exception of the wait that the thread is in.
pub fn keep_for_the_wait(raised: PyErr) {
    RAISED.set(Some(raised));
}

/// Whether the caller is a handler, within a wait of this same thread.
pub fn is_in_handler() -> bool {
    IN_HANDLER.get()
}

/// Runs `work` without the GIL. A handler's exception takes the place of the outcome.
#[inline]
pub fn waiting<T: Send, E: Raise>(py: Python, work: impl FnOnce() -> Result<T, E> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    RAISED.take().map_or_else(|| outcome.map_err(Raise::raise), Err)
}

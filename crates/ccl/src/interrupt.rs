//! Lets the program end a long wait, as an interpreter must when it gets a signal.

use std::sync::OnceLock;

use crate::{Error, Result};

static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every thread that sleeps in a wait call `is_interrupted`, about every 50 ms. If that returns true, the
/// call fails with [`Error::Interrupted`], and its communicator with it. Only the first function that a process sets counts.
pub fn set_interrupt_check(is_interrupted: fn() -> bool) {
    _ = IS_INTERRUPTED.set(is_interrupted);
}

/// The caller must hold no lock, because the program's function may block.
pub(crate) fn check() -> Result<()> {
    if IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        return Err(Error::Interrupted);
    }
    Ok(())
}

//! The primitives under [`protocol`](crate::protocol). The model checker puts its own in their place.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps while `word` is `expected`, for at most `limit`. It may return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    // Every outcome means the same to the caller: look again.
    _ = futex::wait(word, futex::Flags::empty(), expected, limit.try_into().ok().as_ref());
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// No user code runs under Tutti's locks, so a poisoned one guards nothing half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a thread that has been told to end and has no work. Until it does, it keeps the rank in its job,
/// and a process that exits meanwhile would seem to have died.
pub(crate) fn see_out(thread: Option<std::thread::JoinHandle<()>>) {
    _ = thread
        .filter(|thread| thread.thread().id() != std::thread::current().id())
        .map(|thread| thread.join());
}

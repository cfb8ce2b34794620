//! Sleeping until another rank has done something, at almost no cost while nobody sleeps.

use std::time::Duration;

use crate::sync::{AtomicU32, Ordering, fence, futex_wait, futex_wake};

const SOMEONE_SLEEPS: u32 = 1;

/// The lowest bit says that someone sleeps; the others count the rings.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Sleeps for at most `limit`, unless `ready` holds. Whoever makes it hold must then ring.
    pub fn sleep(&self, limit: Duration, ready: impl FnOnce() -> bool) {
        let announced = self.0.fetch_or(SOMEONE_SLEEPS, Ordering::Relaxed) | SOMEONE_SLEEPS;
        fence(Ordering::SeqCst);
        if !ready() {
            futex_wait(&self.0, announced, limit);
        }
    }

    /// Wakes everyone who has not seen this thread's earlier stores.
    #[inline]
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        self.ring_hastily();
    }

    /// Skips the fence, and so can miss a sleeper who has only just lain down. [`Self::ring`] must follow.
    #[inline]
    pub fn ring_hastily(&self) {
        let state = self.0.load(Ordering::Relaxed);
        // The increment clears the sleeper's bit and carries into the count.
        if state & SOMEONE_SLEEPS != 0
            && self
                .0
                .compare_exchange(state, state.wrapping_add(1), Ordering::Release, Ordering::Relaxed)
                .is_ok()
        {
            futex_wake(&self.0);
        }
    }
}

//! How a group fails without anyone using a buffer that its owner has taken back.

use crate::sync::{AtomicU64, Ordering, fence};

/// The earliest frame in which a rank has failed, inverted so that zero means none. Earlier frames
/// can still finish: the failed rank has done its part in them.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Alarm(AtomicU64);

/// Says that a rank may be reading or writing the buffers that its peers have lent.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Visit(AtomicU64);

impl Alarm {
    /// After this, a visit that is not [under way](Visit::is_under_way) will not be admitted.
    pub fn raise(&self, frame: u64) {
        self.0.fetch_max(!frame, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    /// Whether a rank has failed in this frame or before.
    #[inline]
    pub fn covers(&self, frame: u64) -> bool {
        self.0.load(Ordering::Acquire) >= (!frame).max(1)
    }

    /// Whether lent buffers are still lent. A visitor asks after it begins, to learn whether it may
    /// go on, and before it ends, to learn whether what it has read can be trusted.
    #[inline]
    pub fn admits(&self, frame: u64) -> bool {
        fence(Ordering::SeqCst);
        !self.covers(frame)
    }
}

impl Visit {
    #[inline]
    pub fn begin(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    #[inline]
    pub fn end(&self) {
        self.0.store(0, Ordering::Release);
    }

    pub fn is_under_way(&self) -> bool {
        self.0.load(Ordering::Acquire) != 0
    }
}

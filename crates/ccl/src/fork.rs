//! Tells a forked child from its parent without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made. A child inherits the memory but not the rank, so it
/// must neither use nor release what is shared with peers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Birthplace(u32);

impl Birthplace {
    pub fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_here(self) -> bool {
        FORKS.load(Ordering::Relaxed) == self.0
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(Error::Forked) }
    }
}

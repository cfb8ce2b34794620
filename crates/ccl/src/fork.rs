//! Tells a forked child from its parent without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

static NOT_INHERITED: [AtomicI32; 1024] = [const { AtomicI32::new(0) }; 1024];

/// While this lives, a forked child closes its copy of a socket, so that the socket ends with the
/// parent. It must be dropped before the socket is.
pub(crate) struct NotInherited(Option<&'static AtomicI32>);

impl NotInherited {
    pub fn new(socket: &impl std::os::fd::AsRawFd) -> Self {
        Self(NOT_INHERITED.iter().find(|slot| {
            slot.compare_exchange(0, socket.as_raw_fd(), Ordering::Relaxed, Ordering::Relaxed).is_ok()
        }))
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        self.0.inspect(|slot| slot.store(0, Ordering::Relaxed));
    }
}

/// The process in which something was made. A child inherits the memory but not the rank, so it
/// must neither use nor release what is shared with peers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Birthplace(u32);

impl Birthplace {
    pub fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            for fd in NOT_INHERITED.iter().map(|slot| slot.swap(0, Ordering::Relaxed)).filter(|&fd| fd != 0) {
                // SAFETY: its owner is a task of a thread that the child does not have.
                unsafe { libc::close(fd) };
            }
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches atomics and closes descriptors, which is allowed in a forked child.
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

//! Reaching a buffer that a peer has lent for the length of a call.

use rustc_hash::FxHashMap;

use super::memory::{Extent, JobMemory, Mapping};
use crate::{Error, Result};

/// Where a lent buffer is.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Loan {
    /// In its owner's address space.
    pub address: usize,
    /// In the job's file, or 0 for ordinary memory.
    pub position: u64,
    /// The shared buffer that it is a part of.
    pub extent: Extent,
}

/// Peers' shared buffers, mapped when first met. A mapping of a freed buffer holds no memory.
#[derive(Default)]
pub(crate) struct PeerMappings(FxHashMap<u64, Mapping>);

impl PeerMappings {
    /// Keeps the number of mappings far below the kernel's limit. It invalidates all addresses.
    pub fn trim(&mut self) {
        if self.0.len() > 4096 {
            self.0.clear();
        }
    }

    /// This process's address of a loan of shared memory, or null for a loan of nothing.
    #[inline]
    pub fn address(&mut self, memory: &JobMemory, loan: &Loan) -> Result<*mut u8> {
        if loan.position == 0 {
            return Ok(std::ptr::null_mut());
        }
        let start = match self.0.get(&loan.extent.offset) {
            Some(mapping) => mapping.start(),
            None => self.0.entry(loan.extent.offset).or_insert(memory.map(loan.extent)?).start(),
        };
        Ok(start.wrapping_add((loan.position - loan.extent.offset) as usize))
    }
}

/// Copies straight from another process's memory.
///
/// # Safety
/// `to` must be valid for writing `bytes`.
pub(crate) unsafe fn read_process_memory(pid: i32, from: usize, to: *mut u8, bytes: usize) -> Result<()> {
    let mut done = 0;
    // One call moves at most 2 GiB.
    while done < bytes {
        let local = libc::iovec { iov_base: to.wrapping_add(done).cast(), iov_len: bytes - done };
        let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(from + done), ..local };
        // SAFETY: the kernel writes only within `local`, which is part of what the caller vouches for.
        match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
            copied @ 1.. => done += copied as usize,
            _ => {
                let action = "read a peer's buffer in place (TUTTI_SINGLE_COPY=off avoids that)";
                return Err(Error::system(action)(std::io::Error::last_os_error()));
            }
        }
    }
    Ok(())
}

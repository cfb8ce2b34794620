//! Memory for rows, in huge pages where the system has them. Faulting small ones in would take longer than the join.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use rustix::mm::madvise;

use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct Buffer {
    memory: MmapMut,
    len: usize,
}

/// Faults in the whole pages of a range at once, which is several times as fast as touching each.
pub(crate) fn populate(start: *mut u8, len: usize) {
    let skipped = start.align_offset(rustix::param::page_size());
    if let Some(len @ 32768..) = len.checked_sub(skipped) {
        // SAFETY: this advice changes no byte.
        _ = unsafe {
            madvise(start.wrapping_add(skipped).cast(), len, rustix::mm::Advice::LinuxPopulateWrite)
        };
    }
}

impl Buffer {
    /// Zeroed.
    pub fn new(len: usize) -> Result<Self> {
        // Pages that are never touched cost nothing, and the room lets the next wave be a little larger.
        let room =
            if len < HUGE_PAGE { len + len / 8 + 1 } else { (len + len / 8).next_multiple_of(HUGE_PAGE) };
        let memory = MmapMut::map_anon(room)
            .map_err(|cause| Error::System { action: format!("get {len} bytes of memory"), cause })?;
        _ = memory.advise(Advice::HugePage);
        Ok(Self { memory, len })
    }

    /// One that holds anything, made from `old` if that is large enough.
    pub fn reuse(old: Option<Self>, len: usize) -> Result<Self> {
        old.filter(|old| old.memory.len() >= len)
            .map_or_else(|| Self::new(len), |old| Ok(Self { len, ..old }))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

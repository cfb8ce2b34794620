//! Buffers that peers can read and write without a copy.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use rustix::mm::{MapFlags, MremapFlags, ProtFlags};
use tutti_kernels::Element;

use super::memory::{Extent, JobMemory, Mapping};
use crate::fork::Birthplace;
use crate::sync::lock;
use crate::{Error, Result};

/// A slice in memory that all ranks of the job can address, from
/// [`Communicator::alloc`](crate::Communicator::alloc).
///
/// It dereferences to `[T]`, and any part of it can be passed wherever a slice can. When all ranks
/// of a call pass such buffers, they read and write each other's directly. A forked child shares
/// the contents with its parent.
pub struct SharedBuffer<T> {
    heap: Arc<Heap>,
    mapping: Mapping,
    len: usize,
    birthplace: Birthplace,
    elements: PhantomData<T>,
}

/// The shared buffers of one rank.
pub(crate) struct Heap {
    pub memory: Arc<JobMemory>,
    by_address: Mutex<BTreeMap<usize, Extent>>,
}

impl Heap {
    pub fn new(memory: Arc<JobMemory>) -> Arc<Self> {
        Arc::new(Self { memory, by_address: Mutex::default() })
    }

    /// For each address that lies in a shared buffer, that buffer and the address's place in the job's file.
    pub fn locate<const N: usize>(&self, addresses: [*mut u8; N]) -> [Option<(Extent, u64)>; N] {
        let buffers = lock(&self.by_address);
        addresses.map(|address| {
            let (start, &extent) = buffers.range(..=address.addr()).next_back()?;
            let into = address.addr() - start;
            (into < extent.len).then_some((extent, extent.offset + into as u64))
        })
    }

    /// Makes the pages under a range private to this process, with their contents, so that a frozen
    /// peer that wakes up cannot write to them. The buffer counts as ordinary memory from then on.
    pub fn withdraw(&self, address: *mut u8, bytes: usize) {
        let mut buffers = lock(&self.by_address);
        let Some((&start, extent)) = buffers.range(..=address.addr()).next_back() else { return };
        if bytes == 0 || address.addr() - start >= extent.len {
            return;
        }
        buffers.remove(&start);
        let page = rustix::param::page_size();
        let first = address.wrapping_sub(address.addr() % page);
        let len = (address.addr() + bytes).next_multiple_of(page) - first.addr();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the pages lie in a live buffer, and are replaced in one step by a copy of themselves.
        _ = unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE).and_then(
                |copy| {
                    std::ptr::copy_nonoverlapping(first, copy.cast(), len);
                    rustix::mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, first.cast())
                },
            )
        };
    }
}

impl<T: Element> SharedBuffer<T> {
    pub(crate) fn zeroed(heap: &Arc<Heap>, len: usize) -> Result<Self> {
        // Shared pages are not refused but paid for by the out-of-memory killer.
        let system = rustix::system::sysinfo();
        let installed = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= installed).ok_or_else(|| {
            Error::Invalid(format!(
                "{len} x {} is more than this machine's {installed} bytes of memory",
                T::DTYPE
            ))
        })?;
        let mapping = heap.memory.map(heap.memory.reserve(bytes)?)?;
        let buffer =
            Self { heap: heap.clone(), mapping, len, birthplace: Birthplace::here(), elements: PhantomData };
        heap.memory.commit(buffer.mapping.extent)?;
        buffer.mapping.use_huge_pages();
        buffer.mapping.populate();
        lock(&heap.by_address).insert(buffer.mapping.start().addr(), buffer.mapping.extent);
        Ok(buffer)
    }
}

impl<T> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        if self.birthplace.is_here() {
            lock(&self.heap.by_address).remove(&self.mapping.start().addr());
            self.heap.memory.release(self.mapping.extent);
        }
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and holds `len` elements, for which any bits are valid.
        // Peers write to it only during a call that borrows it mutably.
        unsafe { std::slice::from_raw_parts(self.mapping.start().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and peers read it only during a call that borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start().cast(), self.len) }
    }
}

impl<T: Element> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element + std::fmt::Debug> std::fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.deref().fmt(f)
    }
}

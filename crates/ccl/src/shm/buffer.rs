//! Buffers that peers can read and write without a copy.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use rustix::mm::{MapFlags, MremapFlags, ProtFlags};
use tutti_kernels::Element;

use super::Loan;
use super::memory::{Extent, JobMemory, Mapping};
use crate::fork::Birthplace;
use crate::sync::lock;
use crate::{Error, Result};

/// A slice in memory that all ranks of the job can address, from
/// [`Communicator::alloc`](crate::Communicator::alloc).
///
/// It dereferences to `[T]`, and any part of it can be passed wherever a slice can. When all ranks
/// of a call pass such buffers, they read each other's directly. They also write
/// them directly, unless an output shares a page with the rest of its buffer. A forked child shares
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
    by_address: Mutex<BTreeMap<usize, Entry>>,
}

#[derive(Clone, Copy)]
struct Entry {
    extent: Extent,
    bytes: usize,
    /// Whether some of its pages are no longer shared, so that it counts as ordinary memory.
    withdrawn: bool,
}

/// The buffer that an address lies in, and how far in.
fn find(buffers: &mut BTreeMap<usize, Entry>, address: *mut u8) -> Option<(&mut Entry, usize)> {
    let (start, entry) = buffers.range_mut(..=address.addr()).next_back()?;
    (address.addr() - start < entry.extent.len).then_some((entry, address.addr() - start))
}

fn loan(buffers: &mut BTreeMap<usize, Entry>, address: *mut u8) -> Loan {
    let shared = find(buffers, address).filter(|(entry, _)| !entry.withdrawn);
    let (extent, position) =
        shared.map(|(entry, into)| (entry.extent, entry.extent.offset + into as u64)).unwrap_or_default();
    Loan { address: address.expose_provenance(), position, extent }
}

impl Heap {
    pub fn new(memory: Arc<JobMemory>) -> Arc<Self> {
        Arc::new(Self { memory, by_address: Mutex::default() })
    }

    /// Describes a buffer for a peer that will read it in place.
    pub fn loan(&self, address: *mut u8) -> Loan {
        loan(&mut lock(&self.by_address), address)
    }

    /// Describes an input and an output, and says whether the output has its pages to itself.
    pub fn lend(&self, input: *mut u8, output: *mut u8, output_bytes: usize) -> ([Loan; 2], bool) {
        let (buffers, within_page) = (&mut lock(&self.by_address), rustix::param::page_size() - 1);
        let own_pages = |(entry, into): (&mut Entry, usize)| {
            into & within_page == 0 && (output_bytes & within_page == 0 || into + output_bytes == entry.bytes)
        };
        (
            [loan(buffers, input), loan(buffers, output)],
            output_bytes == 0 || find(buffers, output).is_some_and(own_pages),
        )
    }

    /// Makes the pages of an output private to this process, with their contents, so that a frozen
    /// peer that wakes up cannot write to them. Returns false if that could not be done.
    pub fn withdraw(&self, start: *mut u8, bytes: usize) -> bool {
        let buffers = &mut lock(&self.by_address);
        let Some((entry, _)) = find(buffers, start).filter(|_| bytes > 0) else { return true };
        entry.withdrawn = true;
        let (len, access) =
            (bytes.next_multiple_of(rustix::param::page_size()), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the pages belong to this output alone, and are replaced in one step by a copy of themselves.
        unsafe {
            let Ok(copy) = rustix::mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)
            else {
                return false;
            };
            std::ptr::copy_nonoverlapping(start, copy.cast(), len);
            let moved = rustix::mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, start.cast());
            moved.inspect_err(|_| _ = rustix::mm::munmap(copy, len)).is_ok()
        }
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
        lock(&heap.by_address).insert(
            buffer.mapping.start().addr(),
            Entry { extent: buffer.mapping.extent, bytes, withdrawn: false },
        );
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

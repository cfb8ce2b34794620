//! What differs between the host's memory and a GPU's.

use std::mem::MaybeUninit;

use tutti_ccl::{Communicator, RawBuffers, RawCall, SharedBuffer, TransportKind};
use tutti_cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, sys};
use tutti_cuda::{GpuBuffer, GpuCommunicator};

use crate::Result;
use crate::gpu::Visiting;

/// Runs calls and copies on one kind of memory, in order.
pub(crate) trait Executor {
    type Scratch;

    const IS_HOST: bool;

    /// How much of a call to pack at a time. It is the same on all ranks.
    fn slice_bytes(&self) -> usize;

    /// Memory that lasts for all that is asked of the executor before it is dropped, and its address.
    fn scratch(&mut self, bytes: usize) -> Result<(Self::Scratch, u64)>;

    /// # Safety
    /// The two ranges must be apart, and valid until the copy is made.
    unsafe fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()>;

    /// # Safety
    /// The buffers must be valid until the call is over.
    unsafe fn run(&mut self, call: RawCall, buffers: RawBuffers) -> Result<()>;
}

pub(crate) fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

impl Executor for &Communicator {
    type Scratch = Box<[MaybeUninit<u64>]>;

    const IS_HOST: bool = true;

    /// Links fall idle between slices, which costs more than missing the cache.
    fn slice_bytes(&self) -> usize {
        if self.transport().0 == TransportKind::Shm { 512 << 10 } else { 16 << 20 }
    }

    fn scratch(&mut self, bytes: usize) -> Result<(Self::Scratch, u64)> {
        let mut words = Box::new_uninit_slice(bytes.div_ceil(size_of::<u64>()));
        let address = words.as_mut_ptr().expose_provenance() as u64;
        Ok((words, address))
    }

    unsafe fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(pointer(from), pointer(to), bytes) };
        Ok(())
    }

    #[inline]
    unsafe fn run(&mut self, call: RawCall, buffers: RawBuffers) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.run_raw(call, buffers) }?)
    }
}

/// # Safety
/// Both ranges, on the host or on the GPU, must be valid until the stream has passed the copy.
pub(crate) unsafe fn enqueue_copy(stream: &CudaStream, from: u64, to: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { sys::cuMemcpyAsync(to, from, bytes, stream.cu_stream()) }.result()?)
}

impl Executor for GpuCommunicator<'_> {
    type Scratch = CudaSlice<u8>;

    const IS_HOST: bool = false;

    fn slice_bytes(&self) -> usize {
        64 << 20
    }

    fn scratch(&mut self, bytes: usize) -> Result<(Self::Scratch, u64)> {
        // SAFETY: it is written before it is read.
        let memory = unsafe { self.stream().alloc(bytes.max(1)) }?;
        let address = memory.device_ptr(self.stream()).0;
        Ok((memory, address))
    }

    unsafe fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { enqueue_copy(self.stream(), from, to, bytes) }
    }

    unsafe fn run(&mut self, call: RawCall, buffers: RawBuffers) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(call, buffers) }
    }
}

/// Zeroed bytes that peers use without a copy, from [`Endpoint::alloc`](crate::Endpoint::alloc).
pub struct SharedMemory {
    address: u64,
    _owner: Box<dyn Send + Sync>,
}

impl SharedMemory {
    /// That of the first byte, on the host or on the GPU.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn on_host(mut buffer: SharedBuffer<u8>) -> Self {
        Self { address: buffer.as_mut_ptr().expose_provenance() as u64, _owner: Box::new(buffer) }
    }

    pub(crate) fn on_gpu(buffer: GpuBuffer<u8>, stream: &CudaStream) -> Self {
        let address = buffer.device_ptr(stream).0;
        Self { address, _owner: Box::new(Visiting::new(buffer)) }
    }
}

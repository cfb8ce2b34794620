//! For crates with kernels of their own, such as the join: memory from a pool, and launches, in one stream's order.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD};
use cudarc::driver::{CudaStream, result};

pub use crate::kernel::{Function, Module};
use crate::{Error, Result};

/// Kernels may read so far past the end of any [`Memory`].
const PADDING: usize = 16;

/// A stream with a pool that keeps what is freed, as mapping gigabytes takes longer than filling them.
pub struct Workshop {
    stream: Arc<CudaStream>,
    pool: sys::CUmemoryPool,
}

// SAFETY: any thread may use a pool.
unsafe impl Send for Workshop {}
// SAFETY: as for `Send`.
unsafe impl Sync for Workshop {}

struct Allocation {
    address: u64,
    workshop: Arc<Workshop>,
}

/// Bytes on the GPU, which its clones and slices share. The last of them frees it in the stream's order.
#[derive(Clone)]
pub struct Memory {
    /// Of the first byte.
    address: u64,
    len: usize,
    allocation: Arc<Allocation>,
}

impl Workshop {
    /// The pool gives its memory back when this and all that it has made are gone.
    pub fn new(stream: Arc<CudaStream>) -> Result<Arc<Self>> {
        stream.context().bind_to_thread()?;
        // SAFETY: zeros are valid for all fields, and the pointers are to locals.
        unsafe {
            let (mut pool, mut properties): (_, sys::CUmemPoolProps) = (null_mut(), std::mem::zeroed());
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: stream.context().ordinal() as i32,
            };
            sys::cuMemPoolCreate(&mut pool, &properties).result()?;
            let (workshop, mut kept) = (Self { stream, pool }, u64::MAX);
            sys::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut kept).cast())
                .result()?;
            Ok(Arc::new(workshop))
        }
    }

    /// The stream that orders all its work.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The bytes of the GPU that nobody has taken.
    pub fn free_bytes(&self) -> Result<usize> {
        self.stream.context().bind_to_thread()?;
        Ok(result::mem_get_info()?.0)
    }

    /// Memory that holds anything.
    pub fn alloc(self: &Arc<Self>, len: usize) -> Result<Memory> {
        self.stream.context().bind_to_thread()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        match unsafe {
            sys::cuMemAllocFromPoolAsync(&mut address, len + PADDING, self.pool, self.stream.cu_stream())
        } {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory(len)),
            outcome => outcome.result()?,
        }
        Ok(Memory { address, len, allocation: Arc::new(Allocation { address, workshop: self.clone() }) })
    }

    /// Memory in which each byte is this one.
    pub fn filled(self: &Arc<Self>, len: usize, byte: u8) -> Result<Memory> {
        let memory = self.alloc(len)?;
        // SAFETY: the memory is new, and that long.
        unsafe { result::memset_d8_async(memory.address, byte, len, self.stream.cu_stream()) }?;
        Ok(memory)
    }

    /// A copy of the pieces, one after the other.
    pub fn upload<T: Pod>(self: &Arc<Self>, pieces: &[&[T]]) -> Result<Memory> {
        let memory = self.alloc(pieces.iter().map(|piece| size_of_val(*piece)).sum())?;
        let mut address = memory.address;
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            // SAFETY: the memory is new and has room. The driver is done with pageable memory when it returns.
            unsafe { result::memcpy_htod_async(address, piece, self.stream.cu_stream()) }?;
            address += size_of_val(*piece) as u64;
        }
        Ok(memory)
    }

    /// Enqueues a kernel whose one parameter is a structure of words. With no blocks, it does nothing.
    ///
    /// # Safety
    /// The words must be those that the kernel expects, and it must keep within memory of this workshop.
    pub unsafe fn launch(
        &self,
        kernel: Function,
        blocks: usize,
        threads: usize,
        words: &[u64],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        self.stream.context().bind_to_thread()?;
        let (grid, block) = ((blocks.try_into().unwrap_or(u32::MAX), 1, 1), (threads as u32, 1, 1));
        let parameters = &mut [words.as_ptr().cast_mut().cast()];
        // SAFETY: the caller's promise.
        Ok(unsafe { result::launch_kernel(kernel.0, grid, block, 0, self.stream.cu_stream(), parameters) }?)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        // SAFETY: the driver keeps the pool until the stream has passed its frees.
        _ = self.stream.context().bind_to_thread().map(|()| unsafe { sys::cuMemPoolDestroy(self.pool) });
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let stream = &self.workshop.stream;
        // SAFETY: nothing is enqueued on the memory after this.
        _ = stream
            .context()
            .bind_to_thread()
            .map(|()| unsafe { result::free_async(self.address, stream.cu_stream()) });
    }
}

impl Memory {
    /// Of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many it has.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Some of its elements, which have `width` bytes each. Panics if the range is out of bounds.
    pub fn slice(&self, Range { start, end }: Range<usize>, width: usize) -> Self {
        assert!(start <= end && end * width <= self.len);
        Self { address: self.address + (start * width) as u64, len: (end - start) * width, ..self.clone() }
    }

    /// Waits for the stream, and fills a slice that is just as long.
    pub fn download_into<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        assert_eq!(size_of_val(values), self.len);
        let stream = &self.allocation.workshop.stream;
        stream.context().bind_to_thread()?;
        if self.len > 0 {
            // SAFETY: both are that long, and the stream has passed the copy before the borrow ends.
            unsafe { result::memcpy_dtoh_async(values, self.address, stream.cu_stream()) }?;
        }
        Ok(stream.synchronize()?)
    }

    /// Waits for the stream, and returns a copy.
    pub fn download<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len / size_of::<T>());
        self.download_into(&mut values).map(|()| values)
    }
}

//! The parts of the driver that cudarc does not wrap.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstreamBatchMemOpParams, CUstreamBatchMemOpType, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

use crate::Result;

/// The id of the capture that a stream is in, or 0.
pub(crate) fn capture_of(stream: sys::CUstream) -> Result<u64> {
    let (mut status, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the stream is that of a rank in a call, and the pointers are null or to locals.
    unsafe {
        sys::cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, null_mut(), null_mut(), null_mut())
    }
    .result()?;
    Ok(if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE { 0 } else { id + 1 })
}

/// Whether a stream that is not being captured has nothing left to do.
pub(crate) fn is_idle(stream: &CudaStream) -> bool {
    // SAFETY: the stream is valid.
    beside_captures(
        || unsafe { sys::cuStreamQuery(stream.cu_stream()) } != sys::CUresult::CUDA_ERROR_NOT_READY,
    )
}

/// Runs work that allocates or waits, and that is no part of any graph being captured.
pub(crate) fn beside_captures<R>(work: impl FnOnce() -> R) -> R {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a local.
    let mut exchange = || _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange();
    let outcome = work();
    exchange();
    outcome
}

/// # Safety
/// Both ranges must be device or pinned memory, valid until the stream has passed the copy.
pub(crate) unsafe fn copy(stream: &CudaStream, from: u64, to: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { sys::cuMemcpyAsync(to, from, bytes, stream.cu_stream()) }.result()?)
}

/// What a stream does to a word of memory by itself, with no kernel.
#[derive(Clone, Copy)]
pub(crate) enum WordOp {
    /// Writes the low half.
    Write(u64, u32),
    /// Waits until the whole word is at least so much.
    Await(u64, u32),
}

/// # Safety
/// The words must stay mapped until the stream has passed them.
pub(crate) unsafe fn enqueue_word_ops(
    stream: sys::CUstream,
    ops: impl IntoIterator<Item = WordOp>,
) -> Result<()> {
    let encode = |op| {
        let mut raw = CUstreamBatchMemOpParams { pad: [0; 6] };
        match op {
            WordOp::Write(address, value) => {
                raw.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
                raw.writeValue.address = address;
                raw.writeValue.__bindgen_anon_1.value = value;
            }
            // With no flags, the comparison is "at least".
            WordOp::Await(address, value) => {
                raw.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
                raw.waitValue.address = address;
                raw.waitValue.__bindgen_anon_1.value64 = value.into();
            }
        }
        raw
    };
    let mut ops: Vec<_> = ops.into_iter().map(encode).collect();
    // SAFETY: the caller's promise, and the driver copies the list.
    Ok(unsafe { sys::cuStreamBatchMemOp_v2(stream, ops.len() as u32, ops.as_mut_ptr(), 0) }.result()?)
}

/// Device memory that is used on one stream, and freed in its order.
pub(crate) struct Scratch {
    pub address: u64,
    memory: CudaSlice<u8>,
}

impl Scratch {
    pub fn new(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // SAFETY: it is written before it is read.
        Ok(Self::of(beside_captures(|| unsafe { stream.alloc(bytes.max(1)) })?))
    }

    pub fn of(memory: CudaSlice<u8>) -> Self {
        let address = memory.device_ptr(memory.stream()).0;
        Self { address, memory }
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }
}

/// Zeroed device memory that other GPUs and processes can map, which memory from a pool is not.
pub(crate) struct Allocation {
    pub address: u64,
    context: Arc<CudaContext>,
}

impl Allocation {
    pub fn new(stream: &CudaStream, bytes: usize) -> Result<Self> {
        // Smaller ones share their pages with others, which a peer would then map too.
        const PAGE: usize = 2 << 20;
        let (context, bytes) = (stream.context().clone(), bytes.max(1).div_ceil(PAGE).saturating_mul(PAGE));
        context.bind_to_thread()?;
        // SAFETY: the memory is zeroed before anything reads it.
        unsafe {
            let allocation = Self { address: result::malloc_sync(bytes)?, context };
            result::memset_d8_async(allocation.address, 0, bytes, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(allocation)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's, and the driver waits for the GPU's work before it frees it.
        _ = self
            .context
            .bind_to_thread()
            .and_then(|()| beside_captures(|| unsafe { result::free_sync(self.address) }));
    }
}

/// Host memory that the GPU can address, for as long as this lives.
pub(crate) struct Pinned {
    pub address: u64,
    start: usize,
    context: Arc<CudaContext>,
}

impl Pinned {
    /// # Safety
    /// The memory must outlive the value.
    pub unsafe fn new<T>(context: &Arc<CudaContext>, memory: &[T]) -> Result<Self> {
        let (start, flags) = (memory.as_ptr().cast_mut().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the caller's promise, and the other pointer is to a local.
        unsafe {
            sys::cuMemHostRegister_v2(start, size_of_val(memory), flags).result()?;
            let mut pinned = Self { address: 0, start: start.expose_provenance(), context: context.clone() };
            sys::cuMemHostGetDevicePointer_v2(&mut pinned.address, start, 0).result()?;
            Ok(pinned)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.context.bind_to_thread();
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: the memory was registered in `new`.
        beside_captures(|| _ = unsafe { sys::cuMemHostUnregister(start) });
    }
}

/// Whether work before an event is still to be done.
pub(crate) fn is_pending(event: &cudarc::driver::CudaEvent) -> bool {
    // SAFETY: the event is valid.
    unsafe { sys::cuEventQuery(event.cu_event()) == sys::CUresult::CUDA_ERROR_NOT_READY }
}

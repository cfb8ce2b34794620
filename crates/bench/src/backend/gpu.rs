//! A rank's GPU: its memory, its stream, and graphs of any library's calls.

use std::sync::Arc;
use std::time::Instant;

use tutti_ccl::{Communicator, Route};
use tutti_cuda::cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use tutti_cuda::cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError, result};

use super::device::{Allocation, Device, OnDevice};
use super::{Contender, Engine};
use crate::case::Layout;
use crate::team::together;
use crate::{Backend, Config, Error, Memory, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Gpu(error.into())
    }
}

pub(crate) struct Gpu<'a> {
    pub(super) stream: Arc<CudaStream>,
    harness: &'a Communicator,
    captures: bool,
    /// Whether the stream is rank 0's, so that one graph can hold the calls of all ranks.
    is_common: bool,
}

fn open_device(comm: &Communicator, config: &Config) -> Result<Arc<CudaContext>> {
    let context = match config.first_gpu {
        Some(first) => {
            tutti_cuda::open_device(first.saturating_add(if comm.is_one_process() { comm.rank() } else { 0 }))
        }
        None => tutti_cuda::open_device_for(comm),
    }?;
    let needed =
        config.cases.iter().map(|case| case.bytes_needed(Memory::is_on_gpu) >> 20).max().unwrap_or(0);
    match context.total_mem()? >> 20 {
        installed if needed > installed => {
            Err(Error::Usage(format!("a rank's buffers need {needed} MiB, and its GPU has {installed}")))
        }
        _ => Ok(context),
    }
}

impl<'a> Gpu<'a> {
    /// A collective call.
    pub fn open(harness: &'a Communicator, config: &Config) -> Result<Self> {
        let context = together(harness, open_device(harness, config))?;
        // SAFETY: every buffer is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let mut stream = context.new_stream()?;
        let mut handles = vec![
            [context.cu_ctx().addr() as u64, stream.cu_stream().expose_provenance() as u64];
            harness.size()
        ];
        harness.allgather(handles.as_flattened_mut())?;
        let is_one_context =
            harness.is_one_process() && handles.iter().all(|other| other[0] == handles[0][0]);
        let is_common = config.graph && is_one_context && !config.uses(Backend::Nccl);
        if is_common {
            // SAFETY: it is a stream of this context that is never destroyed.
            let first = unsafe {
                context.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(handles[0][1] as usize))
            };
            std::mem::forget(std::mem::replace(&mut stream, first));
        }
        Ok(Self { stream, harness, captures: config.graph, is_common })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub fn driver_version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&mut code) }.result()?;
        Ok(format!("{}.{}", code / 1000, code % 1000 / 10))
    }

    /// The bytes that a large device-to-device copy reads plus writes in a second, in GB.
    pub fn copy_rate(&self) -> Result<f64> {
        const COPIES: usize = 10;
        let (stream, bytes) = (&self.stream, (self.context().total_mem()? / 64).min(1 << 30));
        let (from, mut to) = (stream.alloc_zeros::<u8>(bytes)?, stream.alloc_zeros::<u8>(bytes)?);
        stream.memcpy_dtod(&from, &mut to)?;
        stream.synchronize()?;
        let began = Instant::now();
        (0..COPIES).try_for_each(|_| stream.memcpy_dtod(&from, &mut to))?;
        stream.synchronize()?;
        Ok((2 * COPIES * bytes) as f64 / began.elapsed().as_secs_f64() / 1e9)
    }

    pub(super) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is valid.
        match unsafe { sys::cuStreamQuery(self.stream.cu_stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }

    pub(super) fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        self.context().bind_to_thread()?;
        // SAFETY: it is filled before it is read.
        match unsafe { result::malloc_sync(bytes.max(1)) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::Usage(format!("the GPU has no room for {bytes} more bytes")))
            }
            address => Ok(Box::new(Ordinary(address?))),
        }
    }

    /// `engine` is given the addresses of the two buffers.
    pub(super) fn contender<'b, E: Engine + 'b>(
        &'b self,
        layout: Layout,
        alloc: impl FnMut(usize) -> Result<Box<dyn Allocation + 'b>>,
        engine: impl FnOnce([u64; 2]) -> Result<E>,
    ) -> Result<Box<dyn Contender + 'b>> {
        OnDevice::boxed(self, layout, alloc, |buffers| {
            let calls = engine(buffers)?;
            Ok(if self.captures {
                Box::new(InGraph { graph: None, captured: 0, gpu: self, calls })
            } else {
                Box::new(calls)
            })
        })
    }

    /// Does something to the stream once, whether or not the ranks share it.
    fn once<R: Default>(
        &self,
        work: impl FnOnce(&Arc<CudaStream>) -> std::result::Result<R, DriverError>,
    ) -> Result<R> {
        if !self.is_common {
            return Ok(work(&self.stream)?);
        }
        self.harness.barrier()?;
        let outcome = if self.harness.rank() == 0 { work(&self.stream)? } else { R::default() };
        Ok(self.harness.barrier().map(|()| outcome)?)
    }
}

impl Device for Gpu<'_> {
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the stream is waited for below.
        unsafe { result::memcpy_htod_async(address, bytes, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }
}

/// From `cuMemAlloc`.
struct Ordinary(u64);

impl Allocation for Ordinary {
    fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for Ordinary {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's, and the driver waits for the GPU's work before it frees it.
        _ = unsafe { result::free_sync(self.0) };
    }
}

/// Replays another engine's calls.
struct InGraph<'a, E> {
    /// `None` if rank 0 has it.
    graph: Option<CudaGraph>,
    captured: usize,
    gpu: &'a Gpu<'a>,
    calls: E,
}

impl<E: Engine> Engine for InGraph<'_, E> {
    fn prepare(&mut self, calls: usize) -> Result<()> {
        if self.captured == 0 {
            // A library connects and allocates in its first call, which a capture would forbid.
            self.calls.run(1)?;
        }
        if std::mem::replace(&mut self.captured, calls) != calls {
            self.gpu.once(|stream| {
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            })?;
            self.calls.start(calls)?;
            self.graph = self.gpu.once(|stream| {
                stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
            })?;
            self.graph
                .iter()
                .try_for_each(|graph| graph.upload().and_then(|()| self.gpu.stream.synchronize()))?;
        }
        Ok(())
    }

    fn start(&mut self, calls: usize) -> Result<()> {
        self.prepare(calls)?;
        self.gpu.once(|_| self.graph.iter().try_for_each(CudaGraph::launch))
    }

    fn wait(&self) -> Result<()> {
        self.calls.wait()
    }

    fn route(&self) -> Option<Route> {
        self.calls.route()
    }

    fn rounds_at_every_hop(&self) -> bool {
        self.calls.rounds_at_every_hop()
    }
}

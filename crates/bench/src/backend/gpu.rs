//! Tutti and CUDA-aware MPI on device memory.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{Communicator, Kind};
use tutti_cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use tutti_cuda::cudarc::driver::{CudaGraph, CudaStream, DevicePtr, DriverError, result};
use tutti_cuda::{GpuBuffer, GpuCommunicator, RawBuffers, RawCall};
use tutti_vendor::mpi::{Mpi, Prepared};

use super::Contender;
use crate::config::{Case, Config, Memory};
use crate::data::Number;
use crate::{Error, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Gpu(error.into())
    }
}

/// This rank's GPU.
pub(crate) struct Gpu {
    stream: Arc<CudaStream>,
    /// Whether the stream is rank 0's, so that one graph can hold the calls of all ranks.
    is_common: bool,
}

impl Gpu {
    pub fn open(comm: &Communicator, config: &Config) -> Result<Self> {
        let context = tutti_cuda::open_device_for(comm)?;
        // SAFETY: every buffer is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let own = context.new_stream()?;
        let mut handles =
            vec![[context.cu_ctx().addr() as u64, own.cu_stream().expose_provenance() as u64]; comm.size()];
        comm.allgather(handles.as_flattened_mut())?;
        if !config.graph || !comm.is_one_process() || handles.iter().any(|other| other[0] != handles[0][0]) {
            return Ok(Self { stream: own, is_common: false });
        }
        std::mem::forget(own);
        // SAFETY: it is a stream of this context that is never destroyed.
        let stream = unsafe {
            context.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(handles[0][1] as usize))
        };
        Ok(Self { stream, is_common: true })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.stream.context().name()?)
    }

    /// The bytes that a large device-to-device copy reads plus writes in a second, in GB.
    pub fn copy_rate(&self) -> Result<f64> {
        const COPIES: usize = 10;
        let (stream, bytes) = (&self.stream, (self.stream.context().total_mem()? / 64).min(1 << 30));
        let (from, mut to) = (stream.alloc_zeros::<u8>(bytes)?, stream.alloc_zeros::<u8>(bytes)?);
        stream.memcpy_dtod(&from, &mut to)?;
        stream.synchronize()?;
        let began = Instant::now();
        (0..COPIES).try_for_each(|_| stream.memcpy_dtod(&from, &mut to))?;
        stream.synchronize()?;
        Ok((2 * COPIES * bytes) as f64 / began.elapsed().as_secs_f64() / 1e9)
    }

    pub fn join<'a>(&self, comm: &'a Communicator) -> Result<Member<'a>> {
        Ok(Member { comm, collectives: RefCell::new(GpuCommunicator::new(comm, self.stream.clone())?) })
    }

    pub fn tutti<'a, T: Number>(
        &'a self,
        member: &'a Member,
        case: Case,
        config: &Config,
    ) -> Result<Box<dyn Contender<T> + 'a>> {
        let alloc = |len| match config.memory {
            Memory::CudaShared => {
                Ok(Mirrored::registered(member.collectives.borrow_mut().alloc(len)?, &self.stream, len))
            }
            _ => Mirrored::ordinary(&self.stream, len),
        };
        let (input, output) = case.lengths(member.comm.rank());
        let buffers = [alloc(input)?, alloc(output)?];
        Ok(Box::new(OnGpu {
            stream: &self.stream,
            engine: ByTutti { gpu: self, member, case, graph: config.graph.then_some((0, None)) },
            buffers,
        }))
    }

    pub fn mpi<'a, T: Number>(&'a self, mpi: &'a Mpi, case: Case) -> Result<Box<dyn Contender<T> + 'a>> {
        mpi.require_cuda()?;
        let (engine, (input, output)) = (
            mpi.prepare::<T>(case.kind(), case.count, case.op, case.collective.root())?,
            case.lengths(mpi.rank()),
        );
        let buffers = [Mirrored::ordinary(&self.stream, input)?, Mirrored::ordinary(&self.stream, output)?];
        Ok(Box::new(OnGpu { stream: &self.stream, engine, buffers }))
    }
}

/// A communicator with its handle on the GPU.
pub(crate) struct Member<'a> {
    comm: &'a Communicator,
    collectives: RefCell<GpuCommunicator<'a>>,
}

/// Device memory, with a copy on the host for writing and checking it.
struct Mirrored<T> {
    address: u64,
    host: Vec<T>,
    /// Otherwise it comes from `cuMemAlloc`.
    registered: Option<GpuBuffer<T>>,
}

impl<T: Number> Mirrored<T> {
    fn ordinary(stream: &CudaStream, len: usize) -> Result<Self> {
        stream.context().bind_to_thread()?;
        // SAFETY: it is filled before it is read.
        let address = unsafe { result::malloc_sync((len * size_of::<T>()).max(1)) }?;
        Ok(Self { address, host: vec![T::zeroed(); len], registered: None })
    }

    fn registered(buffer: GpuBuffer<T>, stream: &CudaStream, len: usize) -> Self {
        let address = buffer.device_ptr(stream).0;
        Self { address, host: vec![T::zeroed(); len], registered: Some(buffer) }
    }
}

impl<T> Drop for Mirrored<T> {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's, and the driver waits for the GPU's work before it frees it.
        _ = self.registered.is_none().then(|| unsafe { result::free_sync(self.address) });
    }
}

/// A library that is given the address and the length of an input and an output.
trait Engine {
    fn prepare(
        &mut self,
        _calls: usize,
        _buffers: [(u64, usize); 2],
        _dtype: tutti_ccl::DType,
    ) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, calls: usize, buffers: [(u64, usize); 2], dtype: tutti_ccl::DType) -> Result<()>;

    fn route(&self) -> (String, &'static str) {
        ("default".into(), "")
    }
}

impl<T: Number> Engine for Prepared<'_, T> {
    fn run(&mut self, calls: usize, buffers: [(u64, usize); 2], _: tutti_ccl::DType) -> Result<()> {
        let [input, output] =
            buffers.map(|(address, _)| std::ptr::with_exposed_provenance_mut(address as usize));
        // SAFETY: the buffers have the case's lengths, the library has said that it takes device memory, and the GPU is idle.
        Ok((0..calls).try_for_each(|_| unsafe { self.call_raw(input, output) })?)
    }
}

struct ByTutti<'a, 'b> {
    gpu: &'a Gpu,
    member: &'a Member<'b>,
    case: Case,
    /// With `--graph`, the number of calls that were last captured, and their graph unless rank 0 has it.
    graph: Option<(usize, Option<CudaGraph>)>,
}

impl ByTutti<'_, '_> {
    fn enqueue(
        &self,
        calls: usize,
        buffers @ [_, (output, len)]: [(u64, usize); 2],
        dtype: tutti_ccl::DType,
    ) -> Result<()> {
        let Case { collective, op, count } = self.case;
        let call = RawCall {
            kind: collective.kind(),
            dtype,
            op,
            root: collective.root(),
            counts: Counts::Even(count),
        };
        let buffers = if call.kind == Kind::Broadcast {
            RawBuffers::InPlace(output, len)
        } else {
            RawBuffers::Apart(buffers)
        };
        let mut collectives = self.member.collectives.borrow_mut();
        // SAFETY: the buffers are freed only when the GPU has finished with them.
        Ok((0..calls).try_for_each(|_| unsafe { collectives.enqueue(call, buffers) })?)
    }

    /// Does something to the stream once, whether or not the ranks share it.
    fn once<R: Default>(
        &self,
        work: impl FnOnce(&Arc<CudaStream>) -> std::result::Result<R, DriverError>,
    ) -> Result<R> {
        let (Gpu { stream, is_common }, comm) = (self.gpu, self.member.comm);
        if !is_common {
            return Ok(work(stream)?);
        }
        comm.barrier()?;
        let outcome = if comm.rank() == 0 { work(stream)? } else { R::default() };
        Ok(comm.barrier().map(|()| outcome)?)
    }
}

impl Engine for ByTutti<'_, '_> {
    fn prepare(&mut self, calls: usize, buffers: [(u64, usize); 2], dtype: tutti_ccl::DType) -> Result<()> {
        if self.graph.as_ref().is_some_and(|(captured, _)| *captured != calls) {
            self.once(|stream| {
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            })?;
            self.enqueue(calls, buffers, dtype)?;
            let graph = self.once(|stream| {
                stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
            })?;
            graph.iter().try_for_each(|graph| graph.upload().and_then(|()| self.gpu.stream.synchronize()))?;
            self.graph = Some((calls, graph));
        }
        Ok(())
    }

    fn run(&mut self, calls: usize, buffers: [(u64, usize); 2], dtype: tutti_ccl::DType) -> Result<()> {
        self.prepare(calls, buffers, dtype)?;
        match &self.graph {
            Some((_, graph)) => self.once(|_| graph.iter().try_for_each(CudaGraph::launch))?,
            None => self.enqueue(calls, buffers, dtype)?,
        }
        Ok(self.member.collectives.borrow().synchronize()?)
    }

    fn route(&self) -> (String, &'static str) {
        self.member
            .collectives
            .borrow()
            .last_route()
            .map(|route| (route.algorithm, route.transfer))
            .unwrap_or_default()
    }
}

struct OnGpu<'a, T, E> {
    stream: &'a CudaStream,
    engine: E,
    buffers: [Mirrored<T>; 2],
}

impl<T, E> OnGpu<'_, T, E> {
    fn extents(&self) -> [(u64, usize); 2] {
        self.buffers.each_ref().map(|buffer| (buffer.address, buffer.host.len()))
    }
}

impl<T: Number, E: Engine> Contender<T> for OnGpu<'_, T, E> {
    fn fill(&mut self, write: &mut dyn FnMut(&mut [T], &mut [T])) -> Result<()> {
        let [input, output] = &mut self.buffers;
        write(&mut input.host, &mut output.host);
        for buffer in &self.buffers {
            // SAFETY: both sides have that length, and the stream is waited for below.
            unsafe { result::memcpy_htod_async(buffer.address, &buffer.host, self.stream.cu_stream()) }?;
        }
        Ok(self.stream.synchronize()?)
    }

    fn output(&mut self) -> Result<&mut [T]> {
        let [_, output] = &mut self.buffers;
        // SAFETY: as in `fill`.
        unsafe { result::memcpy_dtoh_async(&mut output.host, output.address, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize().map(|()| &mut output.host[..])?)
    }

    fn prepare(&mut self, calls: usize) -> Result<()> {
        self.engine.prepare(calls, self.extents(), T::DTYPE)
    }

    fn run(&mut self, calls: usize) -> Result<()> {
        self.engine.run(calls, self.extents(), T::DTYPE)
    }

    fn route(&self) -> (String, &'static str) {
        self.engine.route()
    }
}

//! Tutti on device memory.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use tutti_ccl::{Communicator, DType, Kind};
use tutti_cuda::GpuCommunicator;
use tutti_cuda::cudarc::driver::{CudaSlice, CudaStream, DriverError};

use super::Contender;
use crate::config::Case;
use crate::data::Number;
use crate::{Error, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Gpu(error.into())
    }
}

pub(crate) struct Gpu<'a> {
    comm: &'a Communicator,
    stream: Arc<CudaStream>,
    collectives: RefCell<GpuCommunicator<'a>>,
}

struct OnGpu<'a, 'b> {
    gpu: &'b Gpu<'a>,
    input: CudaSlice<f32>,
    output: CudaSlice<f32>,
    algorithm: String,
}

impl<'a> Gpu<'a> {
    pub fn open(comm: &'a Communicator) -> Result<Self> {
        let stream = tutti_cuda::open_device(0)?.new_stream()?;
        Ok(Self { comm, collectives: RefCell::new(GpuCommunicator::new(comm, stream.clone())?), stream })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.stream.context().name()?)
    }

    /// The bytes that a large device-to-device copy reads plus writes in a second, in GB.
    pub fn copy_rate(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        const COPIES: usize = 10;
        let stream = &self.stream;
        let (from, mut to) = (stream.alloc_zeros::<u8>(BYTES)?, stream.alloc_zeros::<u8>(BYTES)?);
        stream.memcpy_dtod(&from, &mut to)?;
        stream.synchronize()?;
        let began = Instant::now();
        (0..COPIES).try_for_each(|_| stream.memcpy_dtod(&from, &mut to))?;
        stream.synchronize()?;
        Ok((2 * COPIES * BYTES) as f64 / began.elapsed().as_secs_f64() / 1e9)
    }

    pub fn contender<T: Number>(&self, case: Case) -> Result<Box<dyn Contender<T> + '_>> {
        let algorithm = self.comm.schedule_for(Kind::Allreduce, 0, DType::F32, case.count)?.name.clone();
        let (input, output) = (self.stream.alloc_zeros(case.count)?, self.stream.alloc_zeros(case.count)?);
        Ok(Box::new(OnGpu { gpu: self, input, output, algorithm }))
    }
}

impl<T: Number> Contender<T> for OnGpu<'_, '_> {
    fn access(&mut self, work: &mut dyn FnMut(&mut [T], &mut [T])) -> Result<()> {
        let stream = &self.gpu.stream;
        let (mut input, mut output) = (stream.clone_dtoh(&self.input)?, stream.clone_dtoh(&self.output)?);
        stream.synchronize()?;
        work(bytemuck::cast_slice_mut(&mut input), bytemuck::cast_slice_mut(&mut output));
        stream.memcpy_htod(&input, &mut self.input)?;
        stream.memcpy_htod(&output, &mut self.output)?;
        Ok(stream.synchronize()?)
    }

    fn run(&mut self, calls: usize) -> Result<()> {
        let mut collectives = self.gpu.collectives.borrow_mut();
        (0..calls).try_for_each(|_| collectives.allreduce_into(&self.input, &mut self.output))?;
        Ok(collectives.synchronize()?)
    }

    fn route(&self) -> (String, &'static str) {
        (self.algorithm.clone(), "zero-copy")
    }
}

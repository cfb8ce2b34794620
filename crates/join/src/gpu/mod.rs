//! Joins on GPUs. [`Device::Cuda`](crate::Device::Cuda) takes tables on the host through them, and [`Gpu::join`] joins tables that are there already.

mod engine;
mod exchange;
mod frame;
mod kernels;
mod keyed;
mod matcher;
mod partition;
mod shuffle;
mod streams;
mod table;
mod transfer;

use std::sync::Arc;

use tutti_ccl::{Communicator, Op};
use tutti_cuda::GpuCommunicator;
use tutti_cuda::cudarc::driver::CudaStream;

use crate::team::{or_abort, together};
use crate::terms::LEAST_MEMORY;
use crate::{Error, Options, Result};
use exchange::Links;
pub use kernels::module;
use kernels::{Card, MOST_FANOUT};
pub use table::GpuTable;

/// Rows take at least 8 bytes, so that their number stays within 32 bits.
const MOST_BYTES: usize = 8 << 30;

/// A rank's GPU, with its links to those of the others. It keeps the memory that its joins have used until it is dropped.
pub struct Gpu<'a> {
    card: Card,
    links: Links<'a>,
    /// This rank's share of what was free at the start.
    memory: usize,
}

/// The bytes that a rank's rows may take on the GPU. They are there in up to six forms at once.
#[derive(Clone, Copy)]
struct Rooms {
    build: usize,
    /// For probe rows, and likewise for the output and for hot keys.
    batch: usize,
}

impl Rooms {
    /// A collective call, which also refuses what a GPU does not do.
    fn agree(gpu: &Gpu, options: &Options) -> Result<Self> {
        let asked = [("a Bloom filter", options.tuning.filter), ("compression", options.tuning.compress)];
        if let Some((name, _)) = asked.into_iter().find(|(_, wish)| *wish == Some(true)) {
            return Err(Error::Invalid(format!("{name} is not supported on the GPU")));
        }
        let mut memory =
            [gpu.memory.min(options.memory_limit.unwrap_or(usize::MAX)).max(LEAST_MEMORY) as u64];
        gpu.links.comm.allreduce(&mut memory, Op::Min)?;
        let [build, batch] = [10, 16].map(|shares| (memory[0] as usize / shares).min(MOST_BYTES));
        Ok(Self { build, batch })
    }
}

impl<'a> Gpu<'a> {
    /// A collective call. The ranks of a host take its visible GPUs in turn.
    pub fn open(comm: &'a Communicator) -> Result<Self> {
        let stream = tutti_cuda::open_device_for(comm).and_then(|context| Ok(context.new_stream()?));
        Self::new(comm, together(comm, stream.map_err(Error::from))?)
    }

    /// A collective call. All work but the exchange is done on the stream.
    pub fn new(comm: &'a Communicator, stream: Arc<CudaStream>) -> Result<Self> {
        if comm.size() > MOST_FANOUT {
            return Err(Error::Invalid(format!("more than {MOST_FANOUT} ranks are not supported on GPUs")));
        }
        let card = together(comm, Card::new(stream.clone()))?;
        let start = || -> tutti_cuda::Result<_> {
            let gpus = GpuCommunicator::new(comm, stream.context().new_stream()?)?;
            let memory = card.free_bytes()? / gpus.sharers();
            Ok((Links { comm, gpus }, memory))
        };
        let (links, memory) = or_abort(comm, start().map_err(Error::from))?;
        Ok(Self { card, links, memory })
    }
}

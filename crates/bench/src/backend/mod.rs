//! The libraries under test, each behind the same few operations.

mod gpu;
mod host;

use tutti_ccl::{Communicator, LateRanks};
use tutti_vendor::mpi::Mpi;

use crate::Result;
use crate::config::{Algo, Backend, Case, Config, Memory};
use crate::data::Number;
use gpu::Gpu;

/// One library, ready to run one case on its own buffers.
pub(crate) trait Contender<T> {
    /// Lets `work` read and write the input and the output.
    fn access(&mut self, work: &mut dyn FnMut(&mut [T], &mut [T])) -> Result<()>;
    /// Makes the call so many times, back to back, and returns when they have all ended.
    fn run(&mut self, calls: usize) -> Result<()>;
    /// The algorithm and the kind of transfer of the last call, where the library tells.
    fn route(&self) -> (String, &'static str);
}

/// The libraries of a run.
pub(crate) struct Libraries<'a> {
    pub comm: &'a Communicator,
    ordinary: Option<Communicator>,
    pub mpi: Option<&'static Mpi>,
    pub gpu: Option<Gpu<'a>>,
}

impl<'a> Libraries<'a> {
    pub fn open(comm: &'a Communicator, config: &Config) -> Result<Self> {
        let mpi = config.open_mpi()?;
        let gpu = (config.memory == Memory::Cuda).then(|| Gpu::open(comm)).transpose()?;
        let ordinary =
            config.backends.contains(&Backend::Ordinary).then(|| comm.split(0, comm.rank())).transpose()?;
        ordinary.iter().try_for_each(|ordinary| ordinary.expect_late(LateRanks::Ignore))?;
        // An algorithm that is made for late ranks is told them, as its authors do.
        let known: Option<Vec<_>> = config.late.iter().map(|late| late.rank).collect();
        if let (Some(Algo::BuiltIn(_)), Some(known @ [_, ..])) = (&config.algo, known.as_deref()) {
            comm.expect_late(LateRanks::Known(known.into()))?;
        }
        Ok(Self { comm, ordinary, mpi, gpu })
    }

    pub fn contender<T: Number>(
        &self,
        backend: Backend,
        case: Case,
        config: &Config,
    ) -> Result<Box<dyn Contender<T> + '_>> {
        let (comm, shared) = (self.comm, config.memory == Memory::Shared);
        if let (Backend::Mpi, Some(mpi)) = (backend, &self.mpi) {
            return host::mpi(mpi, case, shared);
        }
        if let (Backend::Ordinary, Some(ordinary)) = (backend, &self.ordinary) {
            return host::tutti(ordinary, case, shared, false);
        }
        match &config.algo {
            Some(Algo::BuiltIn(algorithm)) => comm.use_algorithm(case.kind(), *algorithm)?,
            Some(Algo::Schedule(schedule)) => comm.use_schedule(schedule.clone())?,
            None => {}
        }
        match &self.gpu {
            Some(gpu) => gpu.contender(case),
            None => host::tutti(comm, case, shared, config.algo.is_some()),
        }
    }
}

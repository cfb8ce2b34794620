//! The libraries under test, each behind the same few operations.

mod gpu;
mod host;

use tutti_ccl::{Communicator, LateRanks};
use tutti_vendor::mpi::Mpi;

use crate::Result;
use crate::config::{Algo, Backend, Case, Config, Memory};
use crate::data::Number;
use gpu::{Gpu, Member};

/// One library, ready to run one case on its own buffers.
pub(crate) trait Contender<T> {
    /// Lets `write` change the input and the output.
    fn fill(&mut self, write: &mut dyn FnMut(&mut [T], &mut [T])) -> Result<()>;
    fn output(&mut self) -> Result<&mut [T]>;
    /// Does what is needed to `run` so many calls, and is not to be timed.
    fn prepare(&mut self, _calls: usize) -> Result<()> {
        Ok(())
    }
    /// Makes the call so many times, back to back, and returns when they have all ended.
    fn run(&mut self, calls: usize) -> Result<()>;
    /// The algorithm and the kind of transfer of the last call, where the library tells.
    fn route(&self) -> (String, &'static str);
}

/// The libraries of a run.
pub(crate) struct Libraries<'a> {
    pub comm: &'a Communicator,
    /// The same ranks, with no regard for late ones.
    ordinary: Option<&'a Communicator>,
    pub mpi: Option<&'static Mpi>,
    pub gpu: Option<Gpu>,
    /// For the two communicators, where their back end runs on the GPU.
    members: [Option<Member<'a>>; 2],
}

impl<'a> Libraries<'a> {
    pub fn open(comm: &'a Communicator, ordinary: Option<&'a Communicator>, config: &Config) -> Result<Self> {
        let mpi = config.open_mpi()?;
        ordinary.iter().try_for_each(|ordinary| ordinary.expect_late(LateRanks::Ignore))?;
        // An algorithm that is made for late ranks is told them, as its authors do.
        let known: Option<Vec<_>> = config.late.iter().map(|late| late.rank).collect();
        if let (Some(Algo::BuiltIn(_)), Some(known @ [_, ..])) = (&config.algo, known.as_deref()) {
            comm.expect_late(LateRanks::Known(known.into()))?;
        }
        let gpu = config.memory.is_on_gpu().then(|| Gpu::open(comm, config)).transpose()?;
        let join = |comm: Option<_>| gpu.as_ref().zip(comm).map(|(gpu, comm)| gpu.join(comm)).transpose();
        let members = [join(config.backends.contains(&Backend::Tutti).then_some(comm))?, join(ordinary)?];
        Ok(Self { comm, ordinary, mpi, gpu, members })
    }

    pub fn contender<T: Number>(
        &self,
        backend: Backend,
        case: Case,
        config: &Config,
    ) -> Result<Box<dyn Contender<T> + '_>> {
        let shared = config.memory == Memory::Shared;
        if let (Backend::Mpi, Some(mpi)) = (backend, self.mpi) {
            return self.gpu.as_ref().map_or_else(|| host::mpi(mpi, case, shared), |gpu| gpu.mpi(mpi, case));
        }
        let (comm, member, algo) = match (backend, self.ordinary) {
            (Backend::Ordinary, Some(ordinary)) => (ordinary, &self.members[1], None),
            _ => (self.comm, &self.members[0], config.algo.as_ref()),
        };
        match algo {
            Some(Algo::BuiltIn(algorithm)) => comm.use_algorithm(case.kind(), *algorithm)?,
            Some(Algo::Schedule(schedule)) => comm.use_schedule(schedule.clone())?,
            None => {}
        }
        match self.gpu.as_ref().zip(member.as_ref()) {
            Some((gpu, member)) => gpu.tutti(member, case, config),
            None => host::tutti(comm, case, shared, algo.is_some()),
        }
    }
}

//! The libraries under test, each behind the same few operations.

mod device;
mod gpu;
mod host;
mod mpi;
mod tutti_gpu;
mod xccl;

use tutti_ccl::{Communicator, LateRanks};
use tutti_vendor::mpi::Mpi;

use crate::case::Layout;
use crate::team::together;
use crate::{Algo, Backend, Case, Config, Contestant, Memory, Result};
use gpu::Gpu;
use tutti_gpu::Member;
use xccl::{OnGaudi, OnNccl};

/// One library, ready to run one case on its own buffers.
pub(crate) trait Contender {
    fn layout(&self) -> Layout;
    /// Changes one of the two buffers.
    fn write(&mut self, buffer: usize, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Reads the buffer that has the output.
    fn read(&mut self, offset: usize, len: usize) -> Result<&[u8]>;
    fn engine(&mut self) -> &mut dyn Engine;
}

/// The calls of a library, on buffers that it has been given.
pub(crate) trait Engine {
    /// Does what is needed to `start` so many calls, and is not to be timed.
    fn prepare(&mut self, _calls: usize) -> Result<()> {
        Ok(())
    }

    /// Makes the call so many times, back to back.
    fn start(&mut self, calls: usize) -> Result<()>;

    /// Returns when the calls have ended on the device too.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Both.
    fn run(&mut self, calls: usize) -> Result<()> {
        self.start(calls)?;
        self.wait()
    }

    /// The mean seconds of so many more calls by the device's own clock, if it is asked for them.
    fn time_on_device(&mut self, _calls: usize) -> Result<Option<f64>> {
        Ok(None)
    }

    /// The algorithm and the kind of transfer of the last call, where the library tells.
    fn route(&self) -> Option<tutti_ccl::Route> {
        None
    }

    /// Whether sums are made at the elements' own precision.
    fn rounds_at_every_hop(&self) -> bool {
        false
    }
}

/// The libraries of a run.
pub(crate) struct Libraries<'a> {
    pub comm: &'a Communicator,
    /// The same ranks, with no regard for late ones.
    ordinary: Option<&'a Communicator>,
    /// For the two communicators, where their back end runs on the GPU.
    members: [Option<Member<'a>>; 2],
    pub mpi: Option<&'static Mpi>,
    pub nccl: Option<OnNccl<'a>>,
    pub hccl: Option<OnGaudi<'a>>,
    pub gpu: Option<Gpu<'a>>,
}

impl<'a> Libraries<'a> {
    /// A collective call. All ranks get the same error if one lacks something.
    pub fn open(
        harness: &'a Communicator,
        comm: &'a Communicator,
        ordinary: Option<&'a Communicator>,
        config: &Config,
    ) -> Result<Self> {
        ordinary.iter().try_for_each(|ordinary| ordinary.expect_late(LateRanks::Ignore))?;
        // An algorithm that is made for late ranks is told them, as its authors do.
        let known: Option<Vec<_>> = config.late.iter().map(|late| late.rank).collect();
        if let (Some(Algo::BuiltIn(_)), Some(known @ [_, ..])) = (&config.algo, known.as_deref()) {
            comm.expect_late(LateRanks::Known(known.into()))?;
        }
        let on_gpu: Vec<_> = config
            .contestants()
            .into_iter()
            .filter(|it| it.memory.is_on_gpu())
            .map(|it| it.backend)
            .collect();
        let gpu = (!on_gpu.is_empty()).then(|| Gpu::open(harness, config)).transpose()?;
        let mpi = config.open_mpi()?;
        if let Some(mpi) = mpi.filter(|_| on_gpu.contains(&Backend::Mpi)) {
            together(harness, mpi.require_cuda().map_err(Into::into))?;
        }
        let join = |backend, comm: Option<_>| {
            gpu.as_ref()
                .zip(comm)
                .filter(|_| on_gpu.contains(&backend))
                .map(|(gpu, comm)| Member::join(gpu, comm))
                .transpose()
        };
        Ok(Self {
            members: [join(Backend::Tutti, Some(comm))?, join(Backend::Ordinary, ordinary)?],
            nccl: config.uses(Backend::Nccl).then(|| OnNccl::join(harness)).transpose()?,
            hccl: config.uses(Backend::Hccl).then(|| OnGaudi::join(harness)).transpose()?,
            comm,
            ordinary,
            mpi,
            gpu,
        })
    }

    pub fn contender<'b>(
        &'b self,
        Contestant { backend, memory }: Contestant,
        case: &'b Case,
        config: &Config,
    ) -> Result<Box<dyn Contender + 'b>> {
        let (layout, gpu) =
            (case.layout(self.comm.rank(), backend), self.gpu.as_ref().filter(|_| memory.is_on_gpu()));
        let is_shared = matches!(memory, Memory::Shared | Memory::CudaShared);
        match (backend, self.mpi, gpu, &self.nccl, &self.hccl) {
            (Backend::Mpi, Some(library), ..) => {
                return mpi::contender(library, gpu, case, layout, is_shared);
            }
            (Backend::Nccl, _, Some(gpu), Some(nccl), _) => {
                return nccl.contender(gpu, case, layout, is_shared);
            }
            (Backend::Hccl, .., Some(hccl)) => return hccl.contender(case, layout),
            _ => {}
        }
        let (comm, member, algo) = match (backend, self.ordinary) {
            (Backend::Ordinary, Some(ordinary)) => (ordinary, &self.members[1], None),
            _ => (self.comm, &self.members[0], config.algo.as_ref()),
        };
        match algo.zip(case.kind()) {
            Some((Algo::BuiltIn(algorithm), kind)) => comm.use_algorithm(kind, *algorithm)?,
            Some((Algo::Schedule(schedule), _)) => comm.use_schedule(schedule.clone())?,
            None => {}
        }
        match gpu.zip(member.as_ref()) {
            Some((gpu, member)) => member.contender(gpu, case, layout, is_shared),
            None => host::tutti(comm, case, layout, is_shared, algo.is_some()),
        }
    }

    /// After a run that has ended on all ranks.
    pub fn close(self) -> Result<()> {
        self.hccl.map_or(Ok(()), OnGaudi::close)
    }
}

//! The libraries under test, each behind the same few operations.

mod gpu;
mod host;

use std::path::PathBuf;

use tutti_ccl::{Communicator, Launcher, Placement};
use tutti_vendor::mpi::{Abi, Mpi};

use crate::config::{Algo, Backend, Case, Config, Memory};
use crate::data::Number;
use crate::{Error, Result};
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
    comm: &'a Communicator,
    pub mpi: Option<Mpi>,
    pub gpu: Option<Gpu<'a>>,
}

impl<'a> Libraries<'a> {
    pub fn open(comm: &'a Communicator, config: &Config) -> Result<Self> {
        let mpi = config.backends.contains(&Backend::Mpi).then(|| open_mpi(comm)).transpose()?;
        let gpu = (config.memory == Memory::Cuda).then(|| Gpu::open(comm)).transpose()?;
        Ok(Self { comm, mpi, gpu })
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

    pub fn close(self) -> Result<()> {
        Ok(self.mpi.map_or(Ok(()), Mpi::finalize)?)
    }
}

/// Loads the MPI that belongs to the launcher, or the one in `TUTTI_MPI_LIBRARY`.
fn open_mpi(comm: &Communicator) -> Result<Mpi> {
    let launcher = std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok();
    let named = std::env::var_os("TUTTI_MPI_LIBRARY").filter(|path| !path.is_empty());
    let candidates = match (named, Placement::from_env()?.map(|placement| placement.launcher)) {
        (Some(path), _) => vec![PathBuf::from(path)],
        (None, Some(Launcher::OpenMpi)) => Mpi::candidates(Abi::OpenMpi, launcher.as_deref()),
        (None, Some(Launcher::Hydra)) => Mpi::candidates(Abi::Mpich, launcher.as_deref()),
        (None, _) => {
            let problem = "--backend mpi needs ranks that mpirun started, or else the library's path in TUTTI_MPI_LIBRARY";
            return Err(Error::Usage(problem.into()));
        }
    };
    let mpi = Mpi::init(&candidates)?;
    if (mpi.rank(), mpi.size()) != (comm.rank(), comm.size()) {
        return Err(Error::Usage(format!(
            "{} sees {} rank(s) where the launcher started {}; use that MPI's own mpirun",
            mpi.version(),
            mpi.size(),
            comm.size()
        )));
    }
    Ok(mpi)
}

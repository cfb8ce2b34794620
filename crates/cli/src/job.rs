//! Starts or joins the ranks of a benchmark.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use tutti_bench::{Backend, Config, Report};
use tutti_ccl::schedule::parse_name;
use tutti_ccl::{Communicator, GpuTransport, Placement, Settings, TransportKind};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::{launch, pinning};

/// Set on the ranks that `-n` has started.
const STARTED: &str = "TUTTI_STARTED_BY_N";

/// Called on rank 0.
type Reporter<'a> = dyn Fn() -> Box<dyn Report> + Sync + 'a;

#[derive(Clone, Copy)]
pub enum Transport {
    Host(TransportKind),
    Gpu(GpuTransport),
}

impl std::str::FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let on_gpu = |problem| {
            parse_name("", text)
                .map(Self::Gpu)
                .map_err(|_| format!("{problem}, or for device memory from peer, apart, nccl, host"))
        };
        parse_name("transport", text).map(Self::Host).or_else(on_gpu)
    }
}

pub struct Job {
    /// How many to start here, instead of joining a launcher's job.
    pub ranks: Option<usize>,
    pub threads: bool,
    pub transports: Vec<Transport>,
}

impl Job {
    /// `config` is given the number of ranks.
    pub fn measure(
        self,
        config: impl FnOnce(usize) -> Result<Config>,
        report: impl Fn() -> Box<dyn Report> + Sync,
    ) -> Result {
        let placement = Placement::from_env()?;
        let start = self.ranks.filter(|_| std::env::var_os(STARTED).is_none());
        let (rank, size) = placement.as_ref().map_or((0, 1), |placement| (placement.rank, placement.size));
        let size = start.unwrap_or(size);
        let checked = config(size).and_then(|config| {
            if let (Some(_), Some(outer)) = (start, placement.as_ref().filter(|outer| outer.size > 1)) {
                return Err(Failure::usage(format!(
                    "{} has started {} ranks already; leave out -n to join them",
                    outer.launcher, outer.size
                )));
            }
            config.validate(size, start.unwrap_or(1), self.threads)?;
            let mut settings = Settings::from_env()?;
            for &transport in &self.transports {
                match transport {
                    Transport::Host(kind) if self.threads => {
                        return Err(Failure::usage(format!(
                            "threads share their memory, so --threads does not go with --transport {kind}"
                        )));
                    }
                    Transport::Gpu(kind) if !config.memory.is_on_gpu() => {
                        return Err(Failure::usage(format!(
                            "--transport {kind} needs --memory cuda or cuda-shared"
                        )));
                    }
                    Transport::Host(kind) => settings.transport = Some(kind),
                    Transport::Gpu(kind) => settings.gpu_transport = Some(kind),
                }
            }
            Ok((config, settings))
        });
        let (config, settings) = checked.map_err(|failure| said_once(rank, failure))?;
        match start {
            None => {
                config.open_mpi().map_err(|error| said_once(rank, error.into()))?;
                let placement = placement.unwrap_or_else(|| Placement::new(0, 1, ""));
                be_rank(&Communicator::join(&placement, &settings)?, &config, &report)
            }
            Some(ranks) if self.threads => {
                start_threads(Communicator::threads(ranks, &settings)?, &config, &report)
            }
            Some(ranks) => start_processes(
                ranks,
                config.backends.contains(&Backend::Mpi) || settings.transport == Some(TransportKind::Mpi),
            ),
        }
    }
}

fn be_rank(comm: &Communicator, config: &Config, report: &Reporter) -> Result {
    let failure = match tutti_bench::run(comm, config, (comm.rank() == 0).then(report)) {
        Ok(0) => return Ok(()),
        Ok(wrong) => Failure::new(NEGATIVE, format!("{wrong} elements were wrong")),
        Err(error) => {
            comm.abort_handle().abort(&error.to_string());
            // Rank 0 speaks for all, unless the trouble is that it cannot.
            use tutti_ccl::Error::{PeerDied, Timeout, Unreachable};
            let about_rank_0 = matches!(
                &error,
                tutti_bench::Error::Tutti(PeerDied { rank: 0 } | Timeout { .. } | Unreachable { .. })
            );
            if about_rank_0 {
                return Err(error.into());
            }
            error.into()
        }
    };
    Err(said_once(comm.rank(), failure))
}

fn start_threads(comms: Vec<Communicator>, config: &Config, report: &Reporter) -> Result {
    let shares = pinning::shares(comms.len());
    let rank = |comm: Communicator| {
        if let Some(shares) = &shares {
            rustix::thread::sched_setaffinity(None, &shares[comm.rank()]).map_err(std::io::Error::from)?;
        }
        be_rank(&comm, config, report)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(move || rank(comm))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or(Err(Failure::silent(NEGATIVE))))
    })
}

/// Leaves the message to rank 0. A launcher may kill it as soon as another rank exits, so they give it a moment.
fn said_once(rank: usize, failure: Failure) -> Failure {
    if rank == 0 {
        return failure;
    }
    std::thread::sleep(std::time::Duration::from_millis(200));
    Failure::silent(failure.status)
}

/// Runs this very command line again, once for each rank. MPI's ranks must come from its own launcher.
fn start_processes(ranks: usize, uses_mpi: bool) -> Result {
    let mut command: Vec<OsString> = std::env::args_os().collect();
    command[0] = std::env::current_exe()?.into();
    // SAFETY: this process has no other thread yet.
    unsafe { std::env::set_var(STARTED, "1") };
    if !uses_mpi {
        return launch::launch(ranks, true, &command);
    }
    let error = std::process::Command::new("mpirun").args(["-n", &ranks.to_string()]).args(command).exec();
    Err(Failure::usage(format!("MPI needs an mpirun on the PATH to start its ranks: {error}")))
}

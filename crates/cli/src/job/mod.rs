//! Starts or joins the ranks of a command.

mod interrupt;
mod mpirun;
mod progress;

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tutti_bench::{Audience, Backend, Config, Contestant, Report};
use tutti_ccl::schedule::parse_name;
use tutti_ccl::{Communicator, GpuTransport, Placement, Settings, TransportKind};

use tutti_join::Device;

use crate::failure::{Failure, NEGATIVE, Result, tell};
use crate::{compat, launch, pinning};
pub use mpirun::mpirun;
pub use progress::Progress;

/// Set on the ranks that `-n` has started.
const STARTED: &str = "TUTTI_STARTED_BY_N";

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

/// What to measure, and what rank 0 says of it.
pub struct Request {
    pub config: Config,
    pub reports: Vec<Box<dyn Report>>,
    /// For stderr.
    pub notes: Vec<String>,
}

impl Request {
    pub fn new(config: Config, report: impl Report + 'static) -> Self {
        Self { config, reports: vec![Box::new(report)], notes: Vec::new() }
    }
}

/// One host's part of a job whose other parts are started likewise.
pub struct Part {
    pub first_rank: usize,
    pub world_size: usize,
    /// Rank 0's.
    pub address: String,
}

#[derive(Default)]
pub struct Job {
    /// How many to start here, instead of joining a launcher's job.
    pub ranks: Option<usize>,
    pub part: Option<Part>,
    /// This process's place, if it is not a launcher that tells.
    pub placement: Option<Placement>,
    /// The ranks that take part, in their new order, if not all do.
    pub members: Option<Vec<usize>>,
    pub threads: bool,
    pub transports: Vec<Transport>,
    pub timeout: Option<Duration>,
}

impl Job {
    /// `request` is given the number of ranks.
    pub fn measure(self, request: impl FnOnce(usize) -> Result<Request>) -> Result {
        let placement = self.placement.clone().map_or_else(Placement::from_env, |given| Ok(Some(given)))?;
        let placement = placement.unwrap_or_else(|| Placement::new(0, 1, ""));
        let start = self.ranks.filter(|_| std::env::var_os(STARTED).is_none());
        let checked = self.check(&placement, start, request);
        let (Request { config, mut reports, notes }, settings) =
            checked.map_err(|failure| failure.said_once(placement.rank))?;
        if let Some(ranks) = start.filter(|_| !self.threads) {
            return self.start_processes(
                ranks,
                config.uses(Backend::Mpi) || settings.transport == Some(TransportKind::Mpi),
            );
        }
        let speaker = self.members.as_ref().map_or(0, |members| members[0]);
        notes.iter().filter(|_| placement.rank == speaker).for_each(tell);
        reports.insert(0, Box::new(Progress::new()));
        let audience = Arc::new(Audience::new(reports));
        interrupt::watch(audience.clone(), placement.rank == speaker)?;
        if let Some(ranks) = start {
            return start_threads(Communicator::threads(ranks, &settings)?, |comm| {
                be_rank(comm, &config, &audience)
            });
        }
        config.open_mpi().map_err(|error| Failure::from(error).said_once(placement.rank))?;
        let world = Communicator::join(&placement, &settings)?;
        let Some(members) = &self.members else { return be_rank(&world, &config, &audience) };
        let seat = members.iter().position(|&member| member == world.rank());
        let group = world.split(seat.is_some().into(), seat.unwrap_or(0))?;
        let outcome = seat.map_or(Ok(()), |_| be_rank(&group, &config, &audience));
        // Across hosts ranks pass on news for each other, so all stay. The members have told of any failure.
        let met = world.barrier().map_err(|_| Failure::silent(NEGATIVE));
        outcome.and(met)
    }

    /// Runs something other than a benchmark of collectives. All ranks must fail if one does.
    pub fn run(self, device: Device, rank: impl Fn(&Communicator) -> Result + Sync) -> Result {
        let placement = Placement::from_env()?.unwrap_or_else(|| Placement::new(0, 1, ""));
        let (start, mut settings) =
            (self.ranks.filter(|_| std::env::var_os(STARTED).is_none()), Settings::from_env()?);
        Self::check_launcher(&placement, start)
            .and_then(|()| {
                self.set_transports(&mut settings, (device == Device::Cpu).then_some("--device cuda"))
            })
            .map_err(|failure| failure.said_once(placement.rank))?;
        let rank = |comm: &Communicator| {
            rank(comm).map_err(|failure| match comm.check() {
                Err(error) if !is_known_to_rank_0(&error) => failure,
                _ => failure.said_once(comm.rank()),
            })
        };
        match start {
            Some(ranks) if self.threads => start_threads(Communicator::threads(ranks, &settings)?, rank),
            Some(ranks) => self.start_processes(ranks, settings.transport == Some(TransportKind::Mpi)),
            None => rank(&Communicator::join(&placement, &settings)?),
        }
    }

    fn check_launcher(Placement { launcher, size, .. }: &Placement, start: Option<usize>) -> Result {
        if start.is_some() && *size > 1 {
            return Err(Failure::usage(format!(
                "{launcher} has started {size} ranks already; leave out -n, or what else starts ranks, to join them"
            )));
        }
        Ok(())
    }

    fn check(
        &self,
        placement: &Placement,
        start: Option<usize>,
        request: impl FnOnce(usize) -> Result<Request>,
    ) -> Result<(Request, Settings)> {
        Self::check_launcher(placement, start)?;
        let world_size = self.part.as_ref().map(|part| part.world_size).or(start).unwrap_or(placement.size);
        if let Some(rank) = self.members.iter().flatten().find(|&&rank| rank >= world_size) {
            return Err(Failure::usage(format!(
                "rank {rank} is out of range: ranks are 0 to {}",
                world_size - 1
            )));
        }
        let size = self.members.as_ref().map_or(world_size, Vec::len);
        let (mut request, mut settings) = (request(size)?, Settings::from_env()?);
        request.config.validate(size, start.unwrap_or(1).min(size), self.threads)?;
        let is_on_gpu = request.config.contestants().iter().any(|contestant| contestant.memory.is_on_gpu());
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        let is_tutti =
            |contestant: &Contestant| matches!(contestant.backend, Backend::Tutti | Backend::Ordinary);
        let (own, others): (Vec<_>, Vec<_>) = request.config.contestants().into_iter().partition(is_tutti);
        match self.transports[..] {
            [] => {}
            _ if own.is_empty() => {
                return Err(Failure::usage("--transport is for Tutti, which is not among the back ends"));
            }
            _ => request.notes.extend(
                others
                    .first()
                    .map(|other| format!("--transport is Tutti's alone; {} chooses its own", other.backend)),
            ),
        }
        self.set_transports(&mut settings, (!is_on_gpu).then_some("--memory cuda or cuda-shared"))?;
        Ok((request, settings))
    }

    /// `for_gpu` is the flag that is missing if nothing runs on a GPU.
    fn set_transports(&self, settings: &mut Settings, for_gpu: Option<&str>) -> Result {
        if !self.transports.iter().map(std::mem::discriminant).all_unique() {
            return Err(Failure::usage("--transport takes one transport for the host, and one for the GPU"));
        }
        for &transport in &self.transports {
            match transport {
                Transport::Host(kind) if self.threads => {
                    return Err(Failure::usage(format!(
                        "threads share their memory, so --threads does not go with --transport {kind}"
                    )));
                }
                Transport::Gpu(kind) if let Some(flag) = for_gpu => {
                    return Err(Failure::usage(format!("--transport {kind} needs {flag}")));
                }
                Transport::Host(kind) => settings.transport = Some(kind),
                Transport::Gpu(kind) => settings.gpu_transport = Some(kind),
            }
        }
        Ok(())
    }

    /// Runs this very command line again, once for each rank. MPI's ranks must come from its own launcher.
    fn start_processes(&self, ranks: usize, uses_mpi: bool) -> Result {
        let mut command = compat::command_line();
        command.splice(..1, crate::invocation().program.clone());
        let variables = |index: usize| {
            let of_part = self.part.iter().flat_map(|Part { first_rank, world_size, address }| {
                let [rank, size] = [first_rank + index, *world_size].map(|number| number.to_string());
                [
                    ("TUTTI_RANK", rank),
                    ("TUTTI_WORLD_SIZE", size),
                    ("TUTTI_ADDR", address.clone()),
                    ("TUTTI_JOB", String::new()),
                ]
            });
            of_part.chain([(STARTED, "1".into())]).collect()
        };
        match (uses_mpi, &self.part) {
            (false, _) => launch::launch(&launch::Launch {
                ranks,
                pin: true,
                command: &command,
                variables: &variables,
                ranks_explain: true,
            }),
            (true, None) => mpirun(["-n".into(), ranks.to_string().into()].into_iter().chain(command)),
            (true, Some(_)) => Err(Failure::usage("MPI's ranks on several hosts must be started by mpirun")),
        }
    }
}

fn is_known_to_rank_0(error: &tutti_ccl::Error) -> bool {
    use tutti_ccl::Error::{PeerDied, Timeout, Unreachable};
    !matches!(error, PeerDied { rank: 0 } | Timeout { .. } | Unreachable { .. })
}

fn be_rank(comm: &Communicator, config: &Config, audience: &Audience) -> Result {
    use tutti_bench::Error::{Gpu, Interrupted, Tutti, Usage, Wrong};
    let Err(error) = tutti_bench::run(comm, config, audience) else { return Ok(()) };
    if matches!(error, Usage(_) | Wrong { .. } | Interrupted) {
        return Err(Failure::from(error).said_once(comm.rank()));
    }
    comm.abort_handle().abort(&error.to_string());
    // Rank 0 speaks for all, unless it cannot, or does not know what has happened here.
    let is_known = match &error {
        Tutti(error) | Gpu(tutti_cuda::Error::Ranks(error)) => is_known_to_rank_0(error),
        _ => error.is_bad_request(),
    };
    Err(Failure::from(error).said_once(if is_known { comm.rank() } else { 0 }))
}

fn start_threads(comms: Vec<Communicator>, work: impl Fn(&Communicator) -> Result + Sync) -> Result {
    let shares = pinning::shares(comms.len());
    let rank = |comm: Communicator| {
        if let Some(shares) = &shares {
            rustix::thread::sched_setaffinity(None, &shares[comm.rank()]).map_err(std::io::Error::from)?;
        }
        work(&comm)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(move || rank(comm))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or(Err(Failure::silent(NEGATIVE))))
    })
}

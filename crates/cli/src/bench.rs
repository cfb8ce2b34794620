//! `tutti bench`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use strum::VariantArray;
use tutti_bench::{Backend, Config, Format, Memory, Printer};
use tutti_ccl::{Communicator, DType, Kind, Op, Placement, Settings, TransportKind};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::{files, launch, named, pinning};

#[derive(clap::Args)]
pub struct Arguments {
    /// Collectives, separated by commas, or `all`: allreduce, reduce, broadcast, allgather,
    /// reduce_scatter, alltoall, gather, scatter, sendrecv, scan, barrier
    #[arg(value_parser = collectives)]
    collectives: std::vec::Vec<Kind>,
    /// Start this many ranks here, instead of joining the job of mpirun, srun, torchrun or `tutti run`
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
    /// Bytes in a rank's largest buffer: a list such as 64,1K, or a range that doubles
    #[arg(long, default_value = "64..64M", value_parser = tutti_bench::parse_sizes)]
    sizes: std::vec::Vec<usize>,
    /// i8 to i64, u8 to u64, f16, bf16, f32 or f64
    #[arg(long, default_value = "f32", value_parser = named::<DType>("type"))]
    dtype: DType,
    /// sum, prod, min, max, avg, and, or, xor
    #[arg(long, default_value = "sum", value_parser = named::<Op>("operator"))]
    op: Op,
    /// tutti, mpi, or both, separated by a comma
    #[arg(long, default_value = "tutti", value_delimiter = ',', value_parser = named::<Backend>("back end"))]
    backend: Vec<Backend>,
    /// host (ordinary vectors), shared (each library's own allocator) or cuda
    #[arg(long, default_value = "host", value_parser = named::<Memory>("memory"))]
    memory: Memory,
    /// Between hosts, or with -n between all ranks: shm, tcp, mpi or ucx [default: chosen]
    #[arg(long, value_parser = named::<TransportKind>("transport"), conflicts_with = "threads")]
    transport: Option<TransportKind>,
    /// Tutti's algorithm or a schedule file [default: the cost model's choice]
    #[arg(long, value_name = "NAME|FILE")]
    algo: Option<String>,
    /// Timed calls at each size [default: as many as fill 30 ms, and at least 15]
    #[arg(long, value_parser = clap::builder::RangedU64ValueParser::<usize>::from(1..))]
    iters: Option<usize>,
    /// Rewrite the input and read the output between calls
    #[arg(long)]
    fresh: bool,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    threads: bool,
    /// table, csv or json
    #[arg(long, default_value = "table", value_parser = named::<Format>("format"))]
    format: Format,
    /// Set on the ranks that `-n` has started.
    #[arg(long, hide = true)]
    as_rank: bool,
}

fn collectives(text: &str) -> std::result::Result<Vec<Kind>, String> {
    if text.eq_ignore_ascii_case("all") {
        Ok(Kind::VARIANTS.to_vec())
    } else {
        text.split(',').map(str::parse).collect()
    }
}

impl Arguments {
    pub fn run(self) -> Result {
        let placement = Placement::from_env()?;
        let start = self.ranks.filter(|_| !self.as_rank);
        let (rank, size) = placement.as_ref().map_or((0, 1), |placement| (placement.rank, placement.size));
        let size = start.unwrap_or(size);
        let checked = self.config().and_then(|config| {
            if let (Some(_), Some(outer)) = (start, placement.as_ref().filter(|outer| outer.size > 1)) {
                return Err(Failure::usage(format!(
                    "{} has started {} ranks already; leave out -n to join them",
                    outer.launcher, outer.size
                )));
            }
            config.validate(size, start.unwrap_or(1), self.threads)?;
            let settings = Settings::from_env()?;
            Ok((
                config,
                match self.transport {
                    Some(transport) => settings.with_transport(transport),
                    None => settings,
                },
            ))
        });
        let (config, settings) = checked.map_err(|failure| said_once(rank, failure))?;
        match start {
            None => {
                config.open_mpi().map_err(|error| said_once(rank, error.into()))?;
                self.be_rank(
                    &Communicator::join(&placement.unwrap_or_else(|| Placement::new(0, 1, "")), &settings)?,
                    &config,
                )
            }
            Some(ranks) if self.threads => {
                self.start_threads(Communicator::threads(ranks, &settings)?, &config)
            }
            Some(ranks) => start_processes(
                ranks,
                config.backends.contains(&Backend::Mpi) || settings.transport == Some(TransportKind::Mpi),
            ),
        }
    }

    fn config(&self) -> Result<Config> {
        Ok(Config {
            collectives: self.collectives.clone(),
            sizes: self.sizes.clone(),
            dtype: self.dtype,
            op: self.op,
            backends: self.backend.clone(),
            memory: self.memory,
            algo: self.algo.as_deref().map(files::algorithm_or_schedule).transpose()?,
            iterations: self.iters,
            fresh: self.fresh,
        })
    }

    fn be_rank(&self, comm: &Communicator, config: &Config) -> Result {
        let printer = (comm.rank() == 0).then(|| Printer::new(self.format, std::io::stdout()));
        let failure = match tutti_bench::run(comm, config, printer) {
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

    fn start_threads(&self, comms: Vec<Communicator>, config: &Config) -> Result {
        let shares = pinning::shares(comms.len());
        let rank = |comm: Communicator| {
            if let Some(shares) = &shares {
                rustix::thread::sched_setaffinity(None, &shares[comm.rank()])
                    .map_err(std::io::Error::from)?;
            }
            self.be_rank(&comm, config)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(move || rank(comm))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or(Err(Failure::silent(NEGATIVE))))
        })
    }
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
    command.insert(2, "--as-rank".into());
    if !uses_mpi {
        return launch::launch(ranks, true, &command);
    }
    let error = std::process::Command::new("mpirun").args(["-n", &ranks.to_string()]).args(command).exec();
    Err(Failure::usage(format!("MPI needs an mpirun on the PATH to start its ranks: {error}")))
}

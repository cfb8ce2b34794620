//! `tutti bench`.

use std::io::{self, Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use tutti_bench::{
    Backend, Config, Contestant, Extent, Format, Late, LinkTest, Memory, Operation, Pace, Size, Sweep, Timing,
};
use tutti_ccl::{DType, Kind, Op};

use crate::failure::{Failure, Result};
use crate::job::{Job, Request, Transport};
use crate::results::Saver;
use crate::{files, named, positive, seconds};

#[derive(Clone)]
enum Subject {
    Operations(Vec<Operation>),
    All,
    Links,
}

#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Place {
    Out,
    In,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Time a join of generated tables
    Join(crate::bench_join::Arguments),
}

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub struct Arguments {
    #[command(subcommand)]
    other: Option<Other>,
    /// Any of allreduce, reduce, broadcast, allgather, reduce_scatter, alltoall, gather, scatter, sendrecv, scan,
    /// barrier and p2p, separated by commas; `all` collectives; or `links`, between all pairs of ranks
    #[arg(value_parser = subject, value_name = "OPERATIONS", required = true)]
    subject: Option<Subject>,
    /// Start this many ranks here, instead of joining the job of mpirun, srun, torchrun or `tutti run`
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    threads: bool,

    /// Bytes in a rank's largest buffer: a list such as 64,1K:i32, or a range that doubles [default: 64..64M, and for links 8,1M]
    #[arg(long, value_parser = tutti_bench::parse_typed_sizes, help_heading = WHAT)]
    sizes: Option<std::vec::Vec<Size>>,
    /// Any of i8 to i64, u8 to u64, f8e4m3, f8e5m2, f16, bf16, f32 and f64 [default: f32]
    #[arg(long, value_delimiter = ',', value_parser = named::<DType>("type"), help_heading = WHAT)]
    dtype: Vec<DType>,
    /// Any of sum, prod, min, max, avg, and, or, xor [default: sum]
    #[arg(long, value_delimiter = ',', value_parser = named::<Op>("operator"), help_heading = WHAT)]
    op: Vec<Op>,
    /// Any ranks [default: 0]
    #[arg(long, value_delimiter = ',', help_heading = WHAT)]
    root: Vec<usize>,
    /// `out` of place, `in` place, or `out,in` [default: only a broadcast is in place]
    #[arg(long, value_delimiter = ',', value_parser = named::<Place>("place"), help_heading = WHAT)]
    place: Vec<Place>,
    /// Any of tutti, mpi, nccl, hccl and ordinary (Tutti with no regard for late ranks)
    #[arg(long, default_value = "tutti", value_delimiter = ',', value_parser = named::<Backend>("back end"), help_heading = WHAT)]
    backend: Vec<Backend>,
    /// Any of host, shared (each library's own allocator), cuda, cuda-shared (registered) and gaudi [default: host, but cuda beside NCCL]
    #[arg(long, value_delimiter = ',', value_parser = named::<Memory>("memory"), help_heading = WHAT)]
    memory: Vec<Memory>,
    /// Between hosts, or with -n between all ranks: shm, tcp, mpi or ucx. For device memory: peer, apart, nccl or host [default: chosen]
    #[arg(long, value_delimiter = ',', help_heading = WHAT)]
    transport: Vec<Transport>,
    /// Tutti's algorithm or a schedule file [default: the cost model's choice]
    #[arg(long, value_name = "NAME|FILE", help_heading = WHAT)]
    algo: Option<String>,
    /// Make a rank, or a `random` one in each call, so many milliseconds late. Separate several by commas
    #[arg(long, value_name = "RANK:MS", value_delimiter = ',', help_heading = WHAT)]
    late: Vec<Late>,

    /// Timed calls in each cell [default: 15 batches of about 2 ms]
    #[arg(long, value_parser = positive(), help_heading = HOW)]
    iters: Option<usize>,
    /// Time each cell for so long. With --iters, the first to be reached counts
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = HOW)]
    time: Option<Duration>,
    /// Untimed calls before each cell [default: about 2 ms of them]
    #[arg(long, value_name = "CALLS", help_heading = HOW)]
    warmup: Option<usize>,
    /// The same as a time
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = HOW)]
    warmup_time: Option<Duration>,
    /// Time each call alone, after a barrier, instead of batches of calls back to back
    #[arg(long, help_heading = HOW)]
    blocking: bool,
    /// List the time of every call. It implies --blocking
    #[arg(long, help_heading = HOW)]
    every_call: bool,
    /// Rewrite the input and read the output between calls
    #[arg(long, help_heading = HOW)]
    fresh: bool,
    /// Capture the calls in a CUDA graph, and time its replay
    #[arg(long, help_heading = HOW)]
    graph: bool,
    /// Go through all cells so many times, which shows `tutti compare` how far they drift
    #[arg(long, default_value = "1", value_name = "TIMES", value_parser = positive(), help_heading = HOW)]
    repeat: usize,

    /// table, csv or json
    #[arg(long, default_value = "table", value_parser = named::<Format>("format"))]
    format: Format,
    /// Also save the results as JSON, as they come
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

const WHAT: &str = "What to measure (lists are separated by commas)";
const HOW: &str = "How to time it";

fn subject(text: &str) -> std::result::Result<Subject, String> {
    match &*text.to_ascii_lowercase() {
        "all" => Ok(Subject::All),
        "links" => Ok(Subject::Links),
        _ => text.split(',').map(str::parse).collect::<std::result::Result<_, _>>().map(Subject::Operations),
    }
}

/// An output whose reader may leave, as `head` does, while the results are still being saved.
struct Optional<W>(W);

impl<W: Write> Write for Optional<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).or_else(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe { Ok(bytes.len()) } else { Err(error) }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0
            .flush()
            .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    }
}

fn or<T: Clone>(list: &[T], default: T) -> Vec<T> {
    if list.is_empty() { vec![default] } else { list.to_vec() }
}

impl Arguments {
    pub fn run(self) -> Result {
        if let Some(Other::Join(arguments)) = self.other {
            return arguments.run();
        }
        let job = Job {
            ranks: self.ranks,
            threads: self.threads,
            transports: self.transport.clone(),
            ..Job::default()
        };
        job.measure(|ranks| self.request(ranks))
    }

    fn request(&self, ranks: usize) -> Result<Request> {
        let mut config = Config {
            repeats: self.repeat - 1,
            timing: Timing {
                warmup: Extent { calls: self.warmup, time: self.warmup_time },
                run: Extent { calls: self.iters, time: self.time },
                pace: if self.blocking || self.every_call {
                    Pace::Blocking { barrier: true }
                } else {
                    Pace::Batches
                },
                fresh: self.fresh,
                keeps_all: self.every_call,
                ..Timing::default()
            },
            algo: self.algo.as_deref().map(files::algorithm_or_schedule).transpose()?,
            graph: self.graph,
            late: self.late.clone(),
            ..Config::default()
        };
        let (contestants, mut left_out) = (Contestant::all(&self.backend, &self.memory)?, Vec::new());
        let operations = match &self.subject {
            Some(Subject::Operations(operations)) => operations.clone(),
            Some(Subject::All) => Kind::BUILT_IN.iter().copied().map(Operation::Collective).collect(),
            _ => Vec::new(),
        };
        if operations.is_empty() {
            config.links = Some(self.link_test(contestants)?);
        } else {
            let sweep = Sweep {
                operations,
                sizes: self
                    .sizes
                    .clone()
                    .map_or_else(|| tutti_bench::parse_typed_sizes("64..64M"), Ok)
                    .map_err(Failure::usage)?,
                dtypes: or(&self.dtype, DType::F32),
                ops: or(&self.op, Op::Sum),
                roots: or(&self.root, 0),
                places: self.place.iter().map(|&place| place == Place::In).collect(),
                contestants,
                is_lenient: matches!(self.subject, Some(Subject::All)) || self.place.len() > 1,
            };
            (config.cases, left_out) = sweep.cases(ranks, config.algo.as_ref())?;
        }
        let saver = self.output.as_deref().map(Saver::boxed).transpose()?;
        let printer = if saver.is_some() {
            self.format.printer(Optional(stdout()))
        } else {
            self.format.printer(stdout())
        };
        let reports = saver.into_iter().chain([printer]).collect();
        Ok(Request {
            config,
            reports,
            notes: left_out.into_iter().map(|why| format!("left out: {why}")).collect(),
        })
    }

    fn link_test(&self, contestants: Vec<Contestant>) -> Result<LinkTest> {
        let given = [
            ("--dtype", !self.dtype.is_empty()),
            ("--op", !self.op.is_empty()),
            ("--root", !self.root.is_empty()),
            ("--place", !self.place.is_empty()),
            ("--late", !self.late.is_empty()),
            ("--every-call", self.every_call),
            ("--repeat", self.repeat > 1),
        ];
        if let Some((flag, _)) = given.iter().find(|(_, is_given)| *is_given) {
            return Err(Failure::usage(format!("{flag} does not go with links")));
        }
        let (latency_bytes, bandwidth_bytes) = match self.sizes.as_deref() {
            None => (8, 1 << 20),
            Some(&[Size { bytes: large @ 1.., dtype: None }]) => (8, large),
            Some(&[Size { bytes: small, dtype: None }, Size { bytes: large @ 1.., dtype: None }]) => {
                (small, large)
            }
            _ => {
                return Err(Failure::usage(
                    "links take a size for the bandwidth, and before it perhaps one for the latency",
                ));
            }
        };
        Ok(LinkTest { contestants, latency_bytes, bandwidth_bytes })
    }
}

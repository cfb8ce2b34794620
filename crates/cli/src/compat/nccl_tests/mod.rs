//! `tutti compat nccl-tests`.

mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use itertools::iproduct;
use tutti_bench::{Backend, Case, Config, Contestant, Extent, Memory, Pace, Pattern, Timing, parse_size};
use tutti_ccl::schedule::Collective;
use tutti_ccl::{DType, Kind, Op, Placement};

use super::Substitute;
use crate::failure::{Failure, NEGATIVE, Result};
use crate::job::{Job, Request};
use crate::positive;
use table::Table;

const MOST_SIZES: usize = 1 << 16;

const TESTS: [(&str, Kind); 9] = [
    ("all_reduce_perf", Kind::Allreduce),
    ("all_gather_perf", Kind::Allgather),
    ("alltoall_perf", Kind::Alltoall),
    ("broadcast_perf", Kind::Broadcast),
    ("gather_perf", Kind::Gather),
    ("reduce_perf", Kind::Reduce),
    ("reduce_scatter_perf", Kind::ReduceScatter),
    ("scatter_perf", Kind::Scatter),
    ("sendrecv_perf", Kind::Sendrecv),
];

const TYPES: [(&str, DType); 12] = {
    use DType::*;
    [
        ("int8", I8),
        ("uint8", U8),
        ("int32", I32),
        ("uint32", U32),
        ("int64", I64),
        ("uint64", U64),
        ("half", F16),
        ("float", F32),
        ("double", F64),
        ("bfloat16", Bf16),
        ("f8e4m3", F8e4m3),
        ("f8e5m2", F8e5m2),
    ]
};

const OPS: [(&str, Op); 5] =
    [("sum", Op::Sum), ("prod", Op::Prod), ("max", Op::Max), ("min", Op::Min), ("avg", Op::Avg)];

/// The flags that are taken only with their default value.
const UNSUPPORTED: [(char, &str, &str); 12] = [
    ('m', "agg_iters", "1"),
    ('y', "stream_null", "0"),
    ('C', "report_cputime", "0"),
    ('S', "report_timestamps", "0"),
    ('J', "output_file", ""),
    ('x', "cta_policy", "0"),
    ('D', "device_implementation", "0"),
    ('V', "device_cta_count", "16"),
    ('M', "memory_report", "0"),
    ('u', "unalign", "0"),
    ('I', "per_iter_timing", "0"),
    ('K', "per_iter_skip", "0"),
];

fn unsupported() -> [clap::Arg; 12] {
    UNSUPPORTED.map(|(short, long, default)| {
        let only_default = move |text: &str| match default {
            _ if text == default => Ok(()),
            "" => Err(format!("Tutti cannot honour -{short}; `tutti bench -o` saves results")),
            _ => Err(format!("Tutti cannot honour -{short}, other than as {default}")),
        };
        clap::Arg::new(long).short(short).long(long).hide(true).value_parser(only_default)
    })
}

#[derive(clap::Args, Clone)]
#[command(rename_all = "snake_case", args_override_self = true, args = unsupported())]
pub struct Arguments {
    /// all_reduce_perf, all_gather_perf, alltoall_perf, broadcast_perf, gather_perf, reduce_perf, reduce_scatter_perf, scatter_perf or sendrecv_perf
    test: String,
    /// The first size
    #[arg(short = 'b', long, default_value = "32M", value_parser = parse_size)]
    minbytes: usize,
    /// The last
    #[arg(short = 'e', long, default_value = "32M", value_parser = parse_size)]
    maxbytes: usize,
    /// What is added to a size
    #[arg(short = 'i', long, default_value = "1M", value_parser = parse_size)]
    stepbytes: usize,
    /// If above 1, what it is multiplied by instead
    #[arg(short = 'f', long, default_value = "1")]
    stepfactor: usize,
    /// Timed calls
    #[arg(short = 'n', long, default_value = "20", value_parser = positive())]
    iters: usize,
    /// Untimed calls
    #[arg(short = 'w', long, default_value = "1")]
    warmup_iters: usize,
    /// Threads. There are -t times -g ranks, each a thread
    #[arg(short = 't', long, default_value = "1", value_parser = crate::local_ranks())]
    nthreads: usize,
    /// GPUs for each thread
    #[arg(short = 'g', long, default_value = "1", value_parser = crate::local_ranks())]
    ngpus: usize,
    /// Ranks always start in parallel
    #[arg(short = 'p', long, hide = true)]
    parallel_init: Option<u8>,
    /// How often to go through the sizes; 0 is until interrupted
    #[arg(short = 'N', long, default_value = "1")]
    run_cycles: usize,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all
    #[arg(short = 'd', long, default_value = "float")]
    datatype: String,
    /// sum, prod, max, min, avg or all
    #[arg(short = 'o', long, default_value = "sum")]
    op: String,
    /// A rank, or all
    #[arg(short = 'r', long, default_value = "0", allow_negative_numbers = true)]
    root: String,
    /// How many outputs to check
    #[arg(short = 'c', long, default_value = "1")]
    check: usize,
    /// The time of 0: rank 0, 1: the mean of the ranks, 2: the fastest, 3: the slowest
    #[arg(short = 'a', long, default_value = "1", value_parser = clap::value_parser!(u8).range(..=3))]
    average: u8,
    /// 1 or 3: wait for each call, after an untimed barrier. 2: without the barrier
    #[arg(short = 'z', long, default_value = "0", value_parser = clap::value_parser!(u8).range(..=3))]
    blocking: u8,
    /// Seconds that one wait may take
    #[arg(short = 'T', long, value_parser = crate::seconds)]
    timeout: Option<Duration>,
    /// Capture the calls in a graph, and launch it so many times
    #[arg(short = 'G', long, default_value = "0")]
    cudagraph: usize,
    /// 1 registers the buffers
    #[arg(short = 'R', long, default_value = "0", value_parser = clap::value_parser!(u8).range(..=1))]
    local_register: u8,
    #[command(flatten)]
    substitute: Substitute,
    /// Start this many processes here, instead of joining a launcher's job
    #[arg(long, value_parser = crate::local_ranks(), help_heading = "Tutti's own")]
    ranks: Option<usize>,
}

fn one_or_all<T: Copy>(what: &str, name: &str, known: &[(&str, T)]) -> Result<Vec<T>> {
    if name == "all" {
        return Ok(known.iter().map(|&(_, value)| value).collect());
    }
    Ok(vec![super::look_up(what, name, known).map_err(Failure::usage)?])
}

fn variable<T: std::str::FromStr>(name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.trim().parse().map_err(|_| Failure::usage(format!("{name} must be a number, not {text:?}")))
    };
    std::env::var(name).ok().filter(|text| !text.is_empty()).map(parse).transpose()
}

impl Arguments {
    pub fn run(self) -> Result {
        let (threads, is_too_slow) = (self.nthreads * self.ngpus, Arc::new(AtomicBool::new(false)));
        let has_processes =
            self.ranks.is_some() || Placement::from_env()?.is_some_and(|placement| placement.size > 1);
        let in_threads = (threads > 1 && !has_processes).then_some(threads);
        let timeout = self.timeout.filter(|timeout| !timeout.is_zero());
        let job = Job {
            ranks: self.ranks.or(in_threads),
            threads: in_threads.is_some(),
            timeout,
            ..Job::default()
        };
        job.measure(|ranks| {
            if threads > 1 && has_processes {
                return Err(Failure::usage("Tutti cannot honour -g or -t above 1 in a job of several processes; start one for each GPU"));
            }
            self.request(ranks, is_too_slow.clone())
        })?;
        if is_too_slow.load(Ordering::Relaxed) {
            Err(Failure::new(NEGATIVE, "the mean bus bandwidth is below 90% of NCCL_TESTS_MIN_BW"))
        } else {
            Ok(())
        }
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        let next = |&size: &usize| {
            if self.stepfactor > 1 {
                size.checked_mul(self.stepfactor)
            } else {
                size.checked_add(self.stepbytes)
            }
        };
        let sizes: Vec<_> = std::iter::successors(Some(self.minbytes), next)
            .take_while(|&size| size <= self.maxbytes)
            .take(MOST_SIZES + 1)
            .collect();
        match sizes.len() {
            0 => Err(Failure::usage(format!("-b {} is above -e {}", self.minbytes, self.maxbytes))),
            1..=MOST_SIZES => Ok(sizes),
            _ if sizes[0] == sizes[1] => {
                Err(Failure::usage(format!("the step of -i or -f does not get beyond -b {}", sizes[0])))
            }
            _ => Err(Failure::usage(format!("-b, -e, -i and -f give more than {MOST_SIZES} sizes"))),
        }
    }

    fn contestant(&self) -> Result<(Contestant, String)> {
        let mut substitute = self.substitute.clone();
        // Whoever names another library most likely wants it where NCCL would be.
        if substitute.backend == Some(Backend::Tutti) && Backend::Nccl.is_here() {
            substitute.memory.get_or_insert(Memory::Cuda);
        }
        if self.local_register == 1 {
            let is_on_gpu = substitute.choose(Backend::Nccl)?.0.memory.is_on_gpu();
            substitute.memory = Some(if is_on_gpu { Memory::CudaShared } else { Memory::Shared });
        }
        substitute.choose(Backend::Nccl)
    }

    /// For each line of the table, a case out of place and one in place.
    fn cases(&self, ranks: usize, contestant: Contestant) -> Result<Vec<Case>> {
        let kind = super::look_up("test", &self.test, &TESTS).map_err(Failure::usage)?;
        let roots = match &*self.root {
            _ if !kind.is_rooted() => 0..1,
            "all" | "-1" => 0..ranks,
            root => root
                .parse()
                .map(|root: usize| root..root.saturating_add(1))
                .map_err(|_| Failure::usage(format!("-r {root} is not a rank")))?,
        };
        let (dtypes, ops) =
            (one_or_all("type", &self.datatype, &TYPES)?, one_or_all("operator", &self.op, &OPS)?);
        let (ops, mut cases) = (if kind.combines() { ops } else { vec![Op::Sum] }, Vec::new());
        for (dtype, op, root, size, in_place) in iproduct!(dtypes, ops, roots, self.sizes()?, [false, true]) {
            let pattern = Pattern::Collective(Collective::rooted(kind, ranks, root)?);
            let bytes = if kind.has_block_per_rank() { size / ranks / 16 * 16 } else { size };
            let mut case = Case {
                pattern,
                count: bytes / dtype.size(),
                dtype,
                op,
                in_place,
                contestants: vec![contestant],
            };
            // A library that has one form only is timed with that in both columns, as the original does.
            case.in_place ^= contestant.backend.objection(&case).is_some();
            cases.push(case);
        }
        Ok(cases)
    }

    fn request(&self, ranks: usize, is_too_slow: Arc<AtomicBool>) -> Result<Request> {
        if let Some(name) = ["NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"]
            .into_iter()
            .find(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
        {
            return Err(Failure::usage(format!("Tutti cannot honour {name}")));
        }
        let (contestant, choice) = self.contestant()?;
        let timing = Timing {
            warmup: Extent::calls(self.warmup_iters.saturating_add(1)),
            run: Extent::calls(self.iters.saturating_mul(self.cudagraph.max(1))),
            pace: if self.blocking == 0 {
                Pace::Batch(self.iters)
            } else {
                Pace::Blocking { barrier: self.blocking != 2 }
            },
            checks: self.check,
            ..Timing::default()
        };
        let config = Config {
            cases: self.cases(ranks, contestant)?,
            repeats: self.run_cycles.wrapping_sub(1),
            timing,
            graph: self.cudagraph > 0,
            first_gpu: variable("NCCL_TESTS_DEVICE")?,
            ..Config::default()
        };
        if config.graph && !contestant.memory.is_on_gpu() {
            return Err(Failure::usage(format!("-G needs a GPU. {choice}")));
        }
        Ok(Request::new(
            config,
            Table::new(self.clone(), choice, variable("NCCL_TESTS_MIN_BW")?, is_too_slow),
        ))
    }
}

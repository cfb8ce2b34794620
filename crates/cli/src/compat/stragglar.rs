//! `tutti compat stragglar`.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::time::Duration;

use tutti_bench::{
    Algo, Backend, Case, Config, Contestant, Extent, Late, Memory, Pattern, Report, Row, Timing,
};
use tutti_ccl::schedule::Collective;
use tutti_ccl::{Algorithm, DType, Kind, Op, Placement};

use crate::failure::{Failure, Result};
use crate::job::{Job, Request};
use crate::named;

/// The ranks of the original program.
const RANKS: usize = 4;

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Name {
    Stragglar,
    Ring,
    Rhd,
    Direct,
}

#[derive(clap::Args, Clone)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// The buffer's size, which is rounded down to whole float32 values
    #[arg(value_parser = tutti_bench::parse_size)]
    bytes: usize,
    /// stragglar, ring, rhd (recursive halving and doubling) or direct
    #[arg(value_parser = named::<Name>("algorithm"))]
    algorithm: Name,
    /// Timed calls
    iters: NonZeroUsize,
    /// How late the last rank is. A negative value means not at all
    sleep_ms: f64,
    /// Start this many ranks here [default: join the launcher's job, or else start 4]
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
}

impl Arguments {
    pub fn run(self) -> Result {
        let alone = Placement::from_env()?.is_none();
        let job = Job { ranks: self.ranks.or(alone.then_some(RANKS)), ..Job::default() };
        job.measure(|ranks| Ok(Request::new(self.config(ranks)?, self.clone())))
    }

    fn config(&self, ranks: usize) -> Result<Config> {
        if self.bytes < size_of::<f32>() {
            return Err(Failure::usage(format!("{} bytes do not hold a float32", self.bytes)));
        }
        let delay = Duration::try_from_secs_f64(self.sleep_ms.clamp(0.0, f64::MAX) / 1e3)
            .map_err(|_| Failure::usage(format!("{} ms is not a delay", self.sleep_ms)))?;
        Ok(Config {
            cases: vec![Case {
                pattern: Pattern::Collective(Collective::new(Kind::Allreduce, ranks)?),
                count: self.bytes / size_of::<f32>(),
                dtype: DType::F32,
                op: Op::Sum,
                in_place: false,
                contestants: vec![Contestant { backend: Backend::Tutti, memory: Memory::Host }],
            }],
            algo: Some(Algo::BuiltIn(match self.algorithm {
                Name::Stragglar => Algorithm::Stragglar,
                Name::Ring => Algorithm::Ring,
                Name::Rhd => Algorithm::HalvingDoubling,
                Name::Direct => Algorithm::LateBroadcast,
            })),
            timing: Timing { run: Extent::calls(self.iters.get()), keeps_all: true, ..Timing::default() },
            late: vec![Late { rank: Some(ranks - 1), delay }],
            ..Config::default()
        })
    }
}

impl Report for Arguments {
    fn case(&mut self, _: &Case, rows: &[Row]) -> std::io::Result<()> {
        let (Self { algorithm, sleep_ms, .. }, Row { bytes, calls, .. }) = (self, &rows[0]);
        writeln!(stdout(), "algorithm,buffer_size_bytes,iteration,delay,runtime_ms,BW(GB/s)")?;
        (1..).zip(calls).try_for_each(|(iteration, call)| {
            let (runtime_ms, rate) = (call.seconds * 1e3, *bytes as f64 / call.after_late / 1e9);
            writeln!(stdout(), "{algorithm},{bytes},{iteration},{sleep_ms:.3},{runtime_ms:.3},{rate:.3}")
        })
    }
}

//! What to measure.

use std::sync::Arc;

use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::schedule::{Collective, Verified};
use tutti_ccl::{Algorithm, DType, Kind, Op, Placement};
use tutti_vendor::mpi::Mpi;

use crate::{Error, Late, Result};

/// A library to measure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Backend {
    /// Tutti.
    Tutti,
    /// Tutti with its own choice of algorithm, and no regard for late ranks.
    Ordinary,
    /// The MPI whose `mpirun` started the ranks.
    Mpi,
}

/// Where the buffers are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Memory {
    /// In ordinary vectors.
    Host,
    /// In memory from each library's own allocator.
    Shared,
    /// On the GPU, from `cuMemAlloc`.
    Cuda,
    /// The same, registered with each library that can use that.
    CudaShared,
}

impl Memory {
    /// Whether it is device memory.
    pub fn is_on_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaShared)
    }
}

/// What Tutti is told to run.
#[derive(Debug, Clone)]
pub enum Algo {
    /// A built-in algorithm.
    BuiltIn(Algorithm),
    /// A schedule from a file.
    Schedule(Arc<Verified>),
}

/// A benchmark: every collective at every size, on every back end.
#[derive(Debug, Clone)]
pub struct Config {
    /// The collectives.
    pub collectives: Vec<Kind>,
    /// The bytes in a rank's largest buffer. They are rounded down to whole elements and blocks.
    pub sizes: Vec<usize>,
    /// The element type.
    pub dtype: DType,
    /// The operator of reductions.
    pub op: Op,
    /// The libraries.
    pub backends: Vec<Backend>,
    /// Where the buffers are.
    pub memory: Memory,
    /// Tutti's algorithm, if it is not to choose.
    pub algo: Option<Algo>,
    /// The number of timed calls, if it is not to follow from their time.
    pub iterations: Option<usize>,
    /// Whether to rewrite the input and read the output between calls.
    pub fresh: bool,
    /// Whether calls on the GPU are captured in a graph, which is then replayed.
    pub graph: bool,
    /// The ranks that come late to each call.
    pub late: Vec<Late>,
}

/// One collective at one size.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Case {
    pub collective: Collective,
    pub op: Op,
    /// Elements in a block.
    pub count: usize,
}

impl Config {
    /// Refuses what cannot be measured on so many ranks, of which some are known to be on this host.
    pub fn validate(&self, ranks: usize, ranks_here: usize, threads: bool) -> Result<()> {
        let Self { dtype, op, memory, .. } = *self;
        let refuse = |problem: String| Err(Error::Usage(problem));
        let reduces = self.collectives.iter().any(|&kind| kind.combines() && kind != Kind::Barrier);
        let mpi = self.backends.contains(&Backend::Mpi);
        if reduces && !op.supports(dtype) {
            return refuse(format!("{op} is a bitwise operator, and {dtype} is not an integer"));
        }
        if mpi && reduces && !Mpi::can_reduce(dtype, op) {
            return refuse(format!("MPI has no {op} of {dtype}"));
        }
        if mpi && threads {
            return refuse("MPI's ranks are processes, so --backend mpi does not go with --threads".into());
        }

        if !self.late.is_empty() {
            Late::ranks(&self.late, ranks, 0).map_err(Error::Usage)?;
        }
        if self.graph && (!memory.is_on_gpu() || mpi || !self.late.is_empty()) {
            return refuse(
                "--graph needs --memory cuda or cuda-shared, and goes with neither --late nor MPI".into(),
            );
        }
        for &kind in &self.collectives {
            match &self.algo {
                _ if kind == Kind::Custom
                    && (mpi
                        || self.backends.contains(&Backend::Ordinary)
                        || !matches!(self.algo, Some(Algo::Schedule(_)))) =>
                {
                    return refuse(
                        "a custom collective runs on Tutti alone, with its schedule as --algo".into(),
                    );
                }
                Some(Algo::BuiltIn(algorithm)) if !algorithm.supports(kind) => {
                    return refuse(
                        tutti_ccl::schedule::Error::Unsupported { algorithm: *algorithm, kind }.to_string(),
                    );
                }
                Some(Algo::BuiltIn(algorithm @ (Algorithm::Stragglar | Algorithm::LateBroadcast)))
                    if self.late.len() > 1 =>
                {
                    return refuse(format!("{algorithm} takes one late rank; two-hop takes several"));
                }
                Some(Algo::Schedule(schedule))
                    if schedule.collective.ranks() != ranks
                        || ![schedule.collective.kind(), Kind::Custom].contains(&kind) =>
                {
                    return refuse(format!(
                        "the schedule is for {}, not {kind} on {ranks}",
                        schedule.collective
                    ));
                }
                _ => {}
            }
        }
        let needed = self.sizes.iter().max().unwrap_or(&0) * 2 * ranks_here * self.backends.len();
        match crate::report::installed_memory() {
            Some(installed) if needed > installed => refuse(format!(
                "the buffers of {ranks_here} rank(s) need {} MiB, and this machine has {}",
                needed >> 20,
                installed >> 20
            )),
            _ => Ok(()),
        }
    }

    /// Starts MPI if it is to be measured. Called before the ranks meet, this gives it the same
    /// single-threaded mode as in its own benchmarks, even if Tutti then uses it too.
    pub fn open_mpi(&self) -> Result<Option<&'static Mpi>> {
        if !self.backends.contains(&Backend::Mpi) {
            return Ok(None);
        }
        Ok(Some(tutti_ccl::open_mpi(
            &Placement::from_env()?.unwrap_or_else(|| Placement::new(0, 1, "")),
            false,
        )?))
    }

    pub(crate) fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        let mut cases: Vec<Case> = Vec::new();
        for &kind in &self.collectives {
            let collective = match &self.algo {
                Some(Algo::Schedule(schedule)) => schedule.collective,
                _ => Collective::new(kind, ranks).map_err(tutti_ccl::Error::from)?,
            };
            let blocks = collective.most_blocks();
            for &bytes in &self.sizes {
                let count = if kind == Kind::Barrier {
                    0
                } else {
                    (bytes / self.dtype.size() / blocks).max(bytes.min(1))
                };
                cases.push(Case { collective, op: self.op, count });
            }
        }
        cases.dedup_by_key(|case| (case.collective, case.count));
        Ok(cases)
    }
}

impl Case {
    pub fn kind(&self) -> Kind {
        self.collective.kind()
    }

    /// The elements in a rank's input and output. A broadcast has only the one buffer, as in MPI.
    pub fn lengths(&self, rank: usize) -> (usize, usize) {
        let (input, output) = Counts::Even(self.count).buffer_lengths(self.collective, rank);
        (if self.kind() == Kind::Broadcast { 0 } else { input }, output)
    }

    /// The elements in the largest buffer of any rank.
    pub fn largest_len(&self) -> usize {
        self.count * self.collective.most_blocks()
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(&self) -> f64 {
        let others = 1.0 - 1.0 / self.collective.ranks() as f64;
        match self.kind() {
            Kind::Allreduce => 2.0 * others,
            kind if kind.has_block_per_rank() => others,
            _ => 1.0,
        }
    }
}

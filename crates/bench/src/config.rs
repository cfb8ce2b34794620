//! What to measure, and the checks that need no other rank.

use std::sync::Arc;

use itertools::Itertools;
use tutti_ccl::schedule::Verified;
use tutti_ccl::{Algorithm, Placement};
use tutti_vendor::mpi::Mpi;

use crate::links::MOST_RANKS;
use crate::{Backend, Case, Contestant, Error, Late, LinkTest, Result, Timing};

/// What Tutti is told to run.
#[derive(Debug, Clone)]
pub enum Algo {
    /// A built-in algorithm.
    BuiltIn(Algorithm),
    /// A schedule from a file.
    Schedule(Arc<Verified>),
}

/// A benchmark. All ranks must have the same.
#[derive(Debug, Clone, Default)]
pub struct Config {
    /// What to measure, in order.
    pub cases: Vec<Case>,
    /// How often to go through them again.
    pub repeats: usize,
    /// Whether to measure between all pairs of ranks too.
    pub links: Option<LinkTest>,
    /// How calls are timed.
    pub timing: Timing,
    /// Tutti's algorithm, if it is not to choose.
    pub algo: Option<Algo>,
    /// Whether calls on the GPU are captured in a graph, which is then replayed.
    pub graph: bool,
    /// The ranks that come late to each call.
    pub late: Vec<Late>,
    /// The GPU of each process's first rank, if ranks are not to take them in turn.
    pub first_gpu: Option<usize>,
}

impl Config {
    /// All that take part.
    pub fn contestants(&self) -> Vec<Contestant> {
        let of_links = self.links.iter().flat_map(|links| &links.contestants);
        self.cases.iter().flat_map(|case| &case.contestants).chain(of_links).copied().unique().collect()
    }

    /// Whether a library takes part.
    pub fn uses(&self, backend: Backend) -> bool {
        self.contestants().iter().any(|contestant| contestant.backend == backend)
    }

    /// Refuses what cannot be measured on so many ranks, of which some are known to be on this host.
    pub fn validate(&self, ranks: usize, ranks_here: usize, threads: bool) -> Result<()> {
        let refuse = |problem: String| Err(Error::Usage(problem));
        if let Some(backend) =
            [Backend::Mpi, Backend::Hccl].into_iter().find(|&backend| threads && self.uses(backend))
        {
            return refuse(format!("{backend}'s ranks are processes, so it does not go with threads"));
        }
        if !self.late.is_empty() {
            Late::ranks(&self.late, ranks, 0).map_err(Error::Usage)?;
        }
        let can_capture =
            |contestant: &Contestant| contestant.memory.is_on_gpu() && contestant.backend != Backend::Mpi;
        if self.graph && !(self.contestants().iter().all(can_capture) && self.late.is_empty()) {
            return refuse(
                "--graph needs --memory cuda or cuda-shared, and goes with neither --late nor MPI".into(),
            );
        }
        if self.links.is_some() && !(2..=MOST_RANKS).contains(&ranks) {
            return refuse(format!("links are measured among 2 to {MOST_RANKS} ranks, not {ranks}"));
        }
        if self.algo.is_some() && !self.uses(Backend::Tutti) {
            return refuse("--algo is for Tutti, which is not among the back ends".into());
        }
        let (of_links, installed) =
            (self.links.iter().flat_map(LinkTest::examples).collect_vec(), tutti_join::installed_memory());
        for case in self.cases.iter().chain(&of_links) {
            self.objection(case).map_or(Ok(()), refuse)?;
            let needed = case.bytes_needed(|memory| memory.is_on_host()).saturating_mul(ranks_here);
            if needed > installed {
                let [needed, installed] = [needed, installed].map(|bytes| bytes >> 20);
                return refuse(format!(
                    "the buffers of {ranks_here} rank(s) need {needed} MiB, and this machine has {installed}"
                ));
            }
        }
        Ok(())
    }

    fn objection(&self, case: &Case) -> Option<String> {
        case.contestants.iter().find_map(|contestant| contestant.backend.objection(case)).or(
            match (&self.algo, case.kind()) {
                (Some(_), None) => Some(format!("{} has no algorithm to choose", case.name())),
                (&Some(Algo::BuiltIn(algorithm)), Some(kind)) if !algorithm.supports(kind) => {
                    Some(tutti_ccl::schedule::Error::Unsupported { algorithm, kind }.to_string())
                }
                (Some(Algo::BuiltIn(algorithm @ (Algorithm::Stragglar | Algorithm::LateBroadcast))), _)
                    if self.late.len() > 1 =>
                {
                    Some(format!("{algorithm} takes one late rank; two-hop takes several"))
                }
                _ => None,
            },
        )
    }

    /// Starts MPI if it is to be measured. Called before the ranks meet, this gives it the same
    /// single-threaded mode as in its own benchmarks, even if Tutti then uses it too.
    pub fn open_mpi(&self) -> Result<Option<&'static Mpi>> {
        let on_mpi = self
            .contestants()
            .into_iter()
            .filter(|contestant| contestant.backend == Backend::Mpi)
            .collect_vec();
        if on_mpi.is_empty() {
            return Ok(None);
        }
        let placement = Placement::from_env()?.unwrap_or_else(|| Placement::new(0, 1, ""));
        if on_mpi.iter().any(|contestant| contestant.memory.is_on_gpu()) {
            // Open MPI drops its fast path between GPUs unless it starts with one. A failure is reported later, by all.
            let gpu = self.first_gpu.or(placement.local_rank).unwrap_or(placement.rank);
            std::mem::forget(tutti_cuda::open_device_in_turn(gpu));
        }
        Ok(Some(tutti_ccl::open_mpi(&placement, false)?))
    }
}

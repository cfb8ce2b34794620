//! The built-in algorithms. Each is a pure function of the collective, for any number of ranks.

mod bruck;
mod builder;
mod direct;
mod doubling;
mod hierarchy;
mod ring;
mod tree;

use std::str::FromStr;
use std::sync::Arc;

use strum::VariantArray;

use crate::{Collective, Error, Hosts, Kind, Schedule, Transfer, limits, parse_name};
use builder::{Builder, Sink};

/// A built-in algorithm. docs/schedules.md lists the steps and bytes of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Algorithm {
    /// Every output is made straight from the inputs, in one step.
    OneShot,
    /// Each rank makes one chunk of the result, then hands it to the others.
    TwoShot,
    /// Data moves only to the next rank.
    Ring,
    /// Ranks swap all they have at doubling distances.
    RecursiveDoubling,
    /// Ranks swap ever smaller halves to reduce, and ever larger ones to gather.
    HalvingDoubling,
    /// A binomial tree.
    Binomial,
    /// A binary tree through which chunks follow each other.
    PipelinedTree,
    /// Bruck's shifts by doubling distances.
    Bruck,
    /// In step s, each rank sends straight to the rank s + 1 after it.
    Pairwise,
}

/// Chunks of a pipelined algorithm, unless the caller chooses.
const PIPELINE_CHUNKS: usize = 8;

impl Algorithm {
    /// Whether the algorithm has a form for this collective.
    pub fn supports(self, kind: Kind) -> bool {
        self.generator(kind).is_some()
    }

    /// The algorithms for a collective, simplest first.
    pub fn all_for(kind: Kind) -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(move |algorithm| algorithm.supports(kind))
    }

    pub(crate) fn names_for(kind: Kind) -> String {
        Self::all_for(kind).map(|algorithm| algorithm.to_string()).collect::<Vec<_>>().join(", ")
    }

    /// Whether the caller may choose the number of chunks; see [`Self::generate_pipelined`].
    pub fn is_pipelined(self, kind: Kind) -> bool {
        self == Self::PipelinedTree
            || self == Self::Ring && matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Scan)
    }

    /// The whole schedule.
    pub fn generate(self, collective: Collective) -> Result<Schedule, Error> {
        Recipe::from(self).generate(collective)
    }

    /// The whole schedule of a pipelined algorithm, with a chosen number of chunks.
    pub fn generate_pipelined(self, collective: Collective, chunks: usize) -> Result<Schedule, Error> {
        Error::check_range("chunks", chunks, limits::CHUNKS)?;
        let kind = collective.kind();
        if self.supports(kind) && !self.is_pipelined(kind) {
            return Err(Error::Invalid(format!("{self} {kind} has a fixed number of chunks")));
        }
        Recipe { pipeline: chunks, ..self.into() }.generate(collective)
    }

    /// Only the transfers that `rank` sends or receives, without building those of the others.
    pub fn generate_part(self, collective: Collective, rank: usize) -> Result<Schedule, Error> {
        Recipe::from(self).generate_part(collective, rank)
    }

    fn generator(self, kind: Kind) -> Option<fn(&mut Builder)> {
        use Kind::*;
        Some(match (self, kind) {
            (Self::OneShot, _) => direct::one_shot,
            (Self::TwoShot, Allreduce | Reduce | Broadcast) => direct::two_shot,
            (Self::Pairwise, Alltoall | Allgather | ReduceScatter) => direct::pairwise,
            (Self::Ring, Allreduce | ReduceScatter | Allgather) => ring::ring,
            (Self::Ring, Broadcast | Reduce) => tree::chain,
            (Self::Ring, Scan) => ring::scan,
            (Self::RecursiveDoubling, Allreduce | Barrier) => doubling::allreduce,
            (Self::RecursiveDoubling, Allgather) => doubling::allgather,
            (Self::RecursiveDoubling, Scan) => doubling::scan,
            (Self::HalvingDoubling, Allreduce | ReduceScatter) => doubling::halving,
            (Self::Binomial, Allreduce | Reduce | Broadcast | Barrier) => tree::binomial,
            (Self::Binomial, Gather | Scatter) => tree::binomial_blocks,
            (Self::PipelinedTree, Allreduce | Reduce | Broadcast) => tree::binary,
            (Self::Bruck, Allgather) => bruck::allgather,
            (Self::Bruck, Alltoall) => bruck::alltoall,
            _ => return None,
        })
    }
}

/// A built-in algorithm, run among all ranks or among their hosts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Recipe {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The hosts, and over how many of each one's ranks its traffic is spread.
    hierarchy: Option<(Arc<Hosts>, usize)>,
    pipeline: usize,
}

impl From<Algorithm> for Recipe {
    fn from(algorithm: Algorithm) -> Self {
        Self { algorithm, hierarchy: None, pipeline: PIPELINE_CHUNKS }
    }
}

impl Recipe {
    /// Runs the algorithm among hosts. Ranks of a host first combine their data and afterwards share
    /// the result, so a byte enters each host once. If `spread`, several of them carry the traffic.
    ///
    /// For collectives that a hierarchy cannot help, and for hosts of one rank, it is the plain algorithm.
    pub fn across(algorithm: Algorithm, kind: Kind, hosts: &Arc<Hosts>, spread: bool) -> Self {
        let rails = match kind {
            Kind::Allgather | Kind::ReduceScatter => hosts.most_ranks(),
            _ if spread => hosts.fewest_ranks(),
            _ => 1,
        };
        Self {
            hierarchy: Self::has_hierarchy(kind, hosts).then(|| (hosts.clone(), rails)),
            ..algorithm.into()
        }
    }

    /// In the other collectives, the direct algorithms already send each byte between hosts once.
    pub(crate) fn has_hierarchy(kind: Kind, hosts: &Hosts) -> bool {
        let repeats =
            kind.combines() && kind != Kind::Scan || matches!(kind, Kind::Broadcast | Kind::Allgather);
        repeats && hosts.most_ranks() > 1
    }

    /// The number of ranks on each host that carry its traffic, or 0 without a hierarchy.
    pub fn rails(&self) -> usize {
        self.hierarchy.as_ref().map_or(0, |(_, rails)| *rails)
    }

    /// The whole schedule.
    pub fn generate(&self, collective: Collective) -> Result<Schedule, Error> {
        self.build(collective, None, None)
    }

    /// Only the transfers that `rank` sends or receives, without building those of the others.
    pub fn generate_part(&self, collective: Collective, rank: usize) -> Result<Schedule, Error> {
        self.build(collective, Some(rank), None)
    }

    /// Visits every transfer after those that it depends on, with its step and the number of chunks
    /// in a block. Schedules that grow with the square of the ranks are never held in memory.
    pub(crate) fn stream(
        &self,
        collective: Collective,
        mut visit: impl FnMut(usize, usize, Transfer),
    ) -> Result<(), Error> {
        let by_tree = self.algorithm == Algorithm::Binomial || self.algorithm.is_pipelined(collective.kind());
        if self.hierarchy.is_some() || !by_tree {
            return self.build(collective, None, Some(&mut visit)).map(drop);
        }
        self.generate(collective)?.visit(visit);
        Ok(())
    }

    fn build(
        &self,
        collective: Collective,
        only: Option<usize>,
        sink: Option<Sink>,
    ) -> Result<Schedule, Error> {
        let (algorithm, kind) = (self.algorithm, collective.kind());
        let generator = algorithm.generator(kind).ok_or(Error::Unsupported { algorithm, kind })?;
        let chunks = if algorithm.is_pipelined(kind) { self.pipeline } else { 1 };
        let mut builder = Builder::new(self.to_string(), collective, chunks, only);
        builder.sink = sink;
        match &self.hierarchy {
            None => generator(&mut builder),
            Some((hosts, rails)) => {
                let among_hosts = Self { hierarchy: None, ..*self };
                let inner = among_hosts.build(
                    hosts.collective(collective)?,
                    only.map(|rank| hosts.host_of(rank)),
                    None,
                )?;
                hierarchy::lift(&mut builder, &inner, hosts, *rails);
            }
        }
        builder.finish()
    }
}

impl std::fmt::Display for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.algorithm, if self.hierarchy.is_some() { " among hosts" } else { "" })
    }
}

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("algorithm", text)
    }
}

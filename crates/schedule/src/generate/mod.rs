//! The built-in algorithms. Each is a pure function of the collective, for any number of ranks.

mod bruck;
mod builder;
mod direct;
mod doubling;
mod ring;
mod tree;

use std::str::FromStr;

use strum::VariantArray;

use crate::{Collective, Error, Kind, Schedule, limits, parse_name};
use builder::Builder;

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
        self.build(collective, None, PIPELINE_CHUNKS)
    }

    /// The whole schedule of a pipelined algorithm, with a chosen number of chunks.
    pub fn generate_pipelined(self, collective: Collective, chunks: usize) -> Result<Schedule, Error> {
        Error::check_range("chunks", chunks, limits::CHUNKS)?;
        let kind = collective.kind();
        if self.supports(kind) && !self.is_pipelined(kind) {
            return Err(Error::Invalid(format!("{self} {kind} has a fixed number of chunks")));
        }
        self.build(collective, None, chunks)
    }

    /// Only the transfers that `rank` sends or receives, without building those of the others.
    pub fn generate_part(self, collective: Collective, rank: usize) -> Result<Schedule, Error> {
        self.build(collective, Some(rank), PIPELINE_CHUNKS)
    }

    fn build(self, collective: Collective, only: Option<usize>, pipeline: usize) -> Result<Schedule, Error> {
        let kind = collective.kind();
        let generator = self.generator(kind).ok_or(Error::Unsupported { algorithm: self, kind })?;
        let chunks = if self.is_pipelined(kind) { pipeline } else { 1 };
        let mut builder = Builder::new(self.to_string(), collective, chunks, only);
        generator(&mut builder);
        builder.finish()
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

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("algorithm", text)
    }
}

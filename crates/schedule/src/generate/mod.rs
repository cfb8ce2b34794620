//! The built-in algorithms. Each is a pure function of the collective, for any number of ranks.

mod bruck;
mod builder;
mod direct;
mod doubling;
mod hierarchy;
mod ring;
mod stragglar;
mod tree;
mod two_hop;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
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
    /// For one late rank: a reduce-scatter among the others, then the fewest rounds of one chunk a rank.
    Stragglar,
    /// For any late ranks: the others own the chunks, and add in the order of the direct algorithms.
    TwoHop,
    /// For one late rank: an allreduce among the others, a swap with one of them, and a broadcast.
    LateBroadcast,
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

    /// Whether it is made for late ranks; see [`Recipe::with_late`].
    pub fn expects_late_ranks(self) -> bool {
        matches!(self, Self::Stragglar | Self::TwoHop | Self::LateBroadcast)
    }

    /// Whether the caller may choose the number of chunks; see [`Self::generate_pipelined`].
    pub fn is_pipelined(self, kind: Kind) -> bool {
        matches!(self, Self::PipelinedTree | Self::Stragglar)
            || self == Self::Ring && matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Scan)
    }

    /// The whole schedule.
    pub fn generate(self, collective: Collective) -> Result<Schedule, Error> {
        Recipe::from(self).generate(collective)
    }

    /// The whole schedule of a pipelined algorithm, with a chosen number of chunks.
    pub fn generate_pipelined(self, collective: Collective, chunks: usize) -> Result<Schedule, Error> {
        Recipe::from(self).with_chunks(chunks).generate(collective)
    }

    /// Only the transfers that `rank` sends or receives, without building those of the others.
    pub fn generate_part(self, collective: Collective, rank: usize) -> Result<Schedule, Error> {
        Recipe::from(self).generate_part(collective, rank)
    }

    fn generator(self, kind: Kind) -> Option<fn(&mut Builder)> {
        use Kind::*;
        Some(match (self, kind) {
            (_, Custom) => return None,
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
            (Self::Stragglar, Allreduce) => stragglar::stragglar,
            (Self::TwoHop, Allreduce) => two_hop::two_hop,
            (Self::LateBroadcast, Allreduce) => stragglar::late_broadcast,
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
    chunks: Option<usize>,
    late: Option<Arc<[usize]>>,
}

impl From<Algorithm> for Recipe {
    fn from(algorithm: Algorithm) -> Self {
        Self { algorithm, hierarchy: None, chunks: None, late: None }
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
        let among_ranks = matches!(algorithm, Algorithm::Stragglar | Algorithm::LateBroadcast);
        let lifted = Self::has_hierarchy(kind, hosts) && !among_ranks;
        Self { hierarchy: lifted.then(|| (hosts.clone(), rails)), ..algorithm.into() }
    }

    /// The same with a chosen number of chunks, for a pipelined algorithm. StragglAR takes any multiple of the early ranks.
    #[must_use]
    pub fn with_chunks(self, chunks: usize) -> Self {
        Self { chunks: Some(chunks), ..self }
    }

    /// The same for other late ranks than the last, for an algorithm that expects some.
    #[must_use]
    pub fn with_late(self, ranks: &[usize]) -> Self {
        Self { late: Some(ranks.into()), ..self }
    }

    /// A hash of all but the hosts, which is even and not 0.
    pub fn digest(&self) -> u64 {
        let details = self.late.is_some() || self.chunks.is_some();
        let details = if details {
            BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.late, self.chunks))
        } else {
            0
        };
        2 * (self.algorithm as u64 + 1) + ((self.rails() as u64 ^ details) << 8)
    }

    fn chunks(&self, collective: Collective) -> Result<usize, Error> {
        let (algorithm, kind, early) = (self.algorithm, collective.kind(), (collective.ranks() - 1).max(1));
        match (self.chunks, algorithm) {
            (Some(_), _) if !algorithm.is_pipelined(kind) => {
                Err(Error::Invalid(format!("{algorithm} {kind} has a fixed number of chunks")))
            }
            (Some(chunks), Algorithm::Stragglar) if !chunks.is_multiple_of(early) => {
                Err(Error::Invalid(format!(
                    "{algorithm} takes a multiple of {early} chunks, the number of early ranks, not {chunks}"
                )))
            }
            (Some(chunks), _) => Error::check_range("chunks", chunks, limits::CHUNKS).map(|()| chunks),
            (None, Algorithm::Stragglar) => Ok(early),
            (None, _) => Ok(if algorithm.is_pipelined(kind) { PIPELINE_CHUNKS } else { 1 }),
        }
    }

    fn late(&self, collective: Collective) -> Result<Vec<usize>, Error> {
        let (algorithm, ranks) = (self.algorithm, collective.ranks());
        let Some(late) = &self.late else { return Ok(vec![ranks - 1]) };
        let marks = collective.mark_late(late)?;

        let problem = match (algorithm, &self.hierarchy) {
            _ if !algorithm.expects_late_ranks() => {
                "is not made for late ranks; stragglar, two-hop and late-broadcast are"
            }
            (Algorithm::TwoHop, Some((hosts, _))) if hosts.early_hosts(late) == 0 => {
                "needs a host with no late rank"
            }
            (Algorithm::Stragglar | Algorithm::LateBroadcast, _) if late.len() > 1 => {
                "takes one late rank; two-hop takes several"
            }
            _ => return Ok((0..ranks).filter(|&rank| marks[rank]).collect()),
        };
        Err(Error::Invalid(format!("{algorithm} {problem}")))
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
        let by_tree = self.algorithm == Algorithm::Binomial
            || self.algorithm.is_pipelined(collective.kind()) && !self.algorithm.expects_late_ranks();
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
        self.hierarchy.iter().try_for_each(|(hosts, _)| hosts.collective(collective).map(drop))?;
        let mut builder = Builder::new(self.to_string(), collective, self.chunks(collective)?, only);
        (builder.sink, builder.late) = (sink, self.late(collective)?);
        match &self.hierarchy {
            None => generator(&mut builder),
            Some((hosts, rails)) if algorithm == Algorithm::TwoHop => {
                two_hop::among(&mut builder, hosts, *rails)
            }
            Some((hosts, rails)) => {
                let among_hosts = Self { hierarchy: None, ..self.clone() };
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

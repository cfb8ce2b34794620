//! One thing to measure, and what it means for each rank's buffers.

use std::fmt;

use itertools::Itertools;
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{DType, Kind, Op};
use tutti_vendor::xccl::Message;

use crate::contestant::{Backend, Contestant, Memory};
use crate::sizes::format_size;

/// What the ranks do in a call.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// A collective.
    Collective(Collective),
    /// Each pair's first rank sends a block to its second, all at the same time. No pair is there twice.
    Pairs(Vec<(usize, usize)>),
    /// The same, and then the other way. No rank is in two pairs. A time is for one way.
    PingPong(Vec<(usize, usize)>),
}

/// One pattern at one size and type, and the libraries that take turns at it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Case {
    /// What the ranks do.
    pub pattern: Pattern,
    /// The elements in a block.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
    /// The operator, where the pattern has one.
    pub op: Op,
    /// Whether input and output share a buffer.
    pub in_place: bool,
    /// Who runs it.
    pub contestants: Vec<Contestant>,
}

/// A rank's two buffers, in bytes. In place, the first is empty.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub lengths: [usize; 2],
    /// The buffer that holds the input.
    pub input_in: usize,
    /// Where the input and the output begin in their buffers.
    pub starts: [usize; 2],
}

impl Layout {
    /// The addresses of the input and the output, given those of the buffers.
    pub fn addresses(&self, buffers: [u64; 2]) -> [u64; 2] {
        [buffers[self.input_in] + self.starts[0] as u64, buffers[1] + self.starts[1] as u64]
    }
}

/// The ranks that one sends to and receives from at the same time, ascending. Each has the next block of its buffer.
pub(crate) type Round = [Vec<usize>; 2];

impl Case {
    /// The kind of collective, if it is one.
    pub fn kind(&self) -> Option<Kind> {
        self.collective().map(Collective::kind)
    }

    pub(crate) fn collective(&self) -> Option<Collective> {
        if let Pattern::Collective(collective) = self.pattern { Some(collective) } else { None }
    }

    /// Whether it has an operator.
    pub fn reduces(&self) -> bool {
        self.kind().is_some_and(|kind| kind.combines() && kind != Kind::Barrier)
    }

    /// The root, where it has one.
    pub fn root(&self) -> Option<usize> {
        match &self.pattern {
            Pattern::Collective(collective) => collective.kind().is_rooted().then(|| collective.root()),
            Pattern::PingPong(pairs) => pairs.first().map(|pair| pair.0),
            Pattern::Pairs(_) => None,
        }
    }

    /// Whether it is pairs of which some share their sender or their receiver.
    pub(crate) fn fans_out(&self) -> bool {
        let Pattern::Pairs(pairs) = &self.pattern else { return false };
        !(pairs.iter().map(|pair| pair.0).all_unique() && pairs.iter().map(|pair| pair.1).all_unique())
    }

    pub(crate) fn name(&self) -> String {
        match &self.pattern {
            Pattern::Collective(collective) => collective.kind().to_string(),
            Pattern::Pairs(_) => "pairs".into(),
            Pattern::PingPong(_) => "p2p".into(),
        }
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.count.saturating_mul(self.dtype.size())
    }

    /// The largest buffer of any rank or, between pairs, a message.
    pub(crate) fn bytes(&self) -> usize {
        self.block_bytes().saturating_mul(self.collective().map_or(1, Collective::most_blocks))
    }

    /// The most that a rank's buffers take, over the contestants in some kinds of memory.
    pub(crate) fn bytes_needed(&self, counts: impl Fn(Memory) -> bool) -> usize {
        let root = self.collective().map_or(0, Collective::root);
        let [input, output] = self.layout(root, Backend::Tutti).lengths;
        let contestants = self.contestants.iter().filter(|contestant| counts(contestant.memory)).count();
        input.saturating_add(output).saturating_mul(contestants)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(&self) -> f64 {
        let Some(collective) = self.collective() else { return 1.0 };
        let others = 1.0 - 1.0 / collective.ranks() as f64;
        match collective.kind() {
            Kind::Allreduce => 2.0 * others,
            kind if kind.has_block_per_rank() => others,
            _ => 1.0,
        }
    }

    /// Whether a call leaves the input as it was, so that the next has the same result.
    pub(crate) fn is_repeatable(&self) -> bool {
        !self.in_place
            || matches!(self.kind(), Some(Kind::Broadcast | Kind::Allgather | Kind::Gather | Kind::Scatter))
    }

    /// `None` for a collective that is more than messages.
    pub(crate) fn rounds(&self, rank: usize) -> Option<Vec<Round>> {
        let ends = |pairs: &[(usize, usize)]| {
            let mut to: Vec<_> = pairs.iter().filter(|pair| pair.0 == rank).map(|pair| pair.1).collect();
            let mut from: Vec<_> = pairs.iter().filter(|pair| pair.1 == rank).map(|pair| pair.0).collect();
            to.sort_unstable();
            from.sort_unstable();
            [to, from]
        };
        let collective = match &self.pattern {
            Pattern::Pairs(pairs) => return Some(vec![ends(pairs)]),
            Pattern::PingPong(pairs) => {
                let [to, from] = ends(pairs);
                return Some(vec![[to.clone(), from.clone()], [from, to]]);
            }
            Pattern::Collective(collective) => collective,
        };
        let (ranks, root) = (collective.ranks(), collective.root());
        let all_if = |condition: bool| (0..ranks).filter(|_| condition).collect();
        Some(vec![match collective.kind() {
            Kind::Alltoall => [all_if(true), all_if(true)],
            Kind::Gather => [vec![root], all_if(rank == root)],
            Kind::Scatter => [all_if(rank == root), vec![root]],
            Kind::Sendrecv => [1, ranks - 1].map(|ahead| vec![(rank + ahead) % ranks]),
            _ => return None,
        }])
    }

    /// Each round's messages, given the addresses of the input and the output.
    pub(crate) fn messages(&self, rank: usize, mut next: [u64; 2]) -> Option<Vec<Vec<Message>>> {
        let bytes = self.block_bytes();
        let mut message = |side: usize, peer| {
            next[side] += bytes as u64;
            Message { sends: side == 0, peer, address: next[side] - bytes as u64, bytes }
        };
        let of_round = |round: Round| {
            let ends = round
                .into_iter()
                .enumerate()
                .flat_map(|(side, peers)| peers.into_iter().map(move |peer| (side, peer)));
            // In place, a rank's own block is where it belongs.
            ends.map(|(side, peer)| message(side, peer))
                .filter(|message| !self.in_place || message.peer != rank)
                .collect()
        };
        Some(self.rounds(rank)?.into_iter().map(of_round).collect())
    }

    /// For pairs, the counts of an uneven alltoall for each round.
    pub(crate) fn as_alltoalls(&self, ranks: usize) -> Vec<Vec<usize>> {
        let counts = |pairs: &[(usize, usize)], is_back: bool| {
            let mut counts = vec![0; ranks * ranks];
            pairs
                .iter()
                .for_each(|&(a, b)| counts[if is_back { b * ranks + a } else { a * ranks + b }] = self.count);
            counts
        };
        match &self.pattern {
            Pattern::Pairs(pairs) => vec![counts(pairs, false)],
            Pattern::PingPong(pairs) => vec![counts(pairs, false), counts(pairs, true)],
            Pattern::Collective(_) => Vec::new(),
        }
    }

    pub(crate) fn layout(&self, rank: usize, backend: Backend) -> Layout {
        let bytes = |elements: usize| elements.saturating_mul(self.dtype.size());
        let apart = |lengths: [usize; 2]| Layout { lengths: lengths.map(bytes), input_in: 0, starts: [0; 2] };
        let Some(collective) = self.collective() else {
            let rounds = self.rounds(rank).unwrap_or_default();
            return apart([0, 1].map(|side| {
                rounds.iter().map(|round| round[side].len()).sum::<usize>().saturating_mul(self.count)
            }));
        };
        if !self.in_place {
            return apart(Counts::Even(self.count).buffer_lengths(collective, rank).into());
        }
        let [input, output] = Counts::Even(self.count).in_place_ranges(collective, rank);
        let moves_to_front = backend == Backend::Mpi && collective.kind() == Kind::ReduceScatter;
        let starts = [input.start, if moves_to_front { 0 } else { output.start }].map(bytes);
        Layout { lengths: [0, bytes(input.end.max(output.end))], input_in: 1, starts }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.name(), format_size(self.bytes()))
    }
}

//! What each collective means: who holds which data before, and who must hold it after.

use std::fmt;

use std::str::FromStr;

use either::Either;
use strum::VariantArray;

use crate::custom::Pattern;
use crate::{Error, limits, parse_name};

/// A collective operation, without its ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// Every rank gets the reduction of all inputs.
    Allreduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// Every rank gets all inputs, in rank order.
    Allgather,
    /// Rank r gets the reduction of everybody's block r.
    ReduceScatter,
    /// Rank r gets everybody's block r, in rank order.
    Alltoall,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank r gets the root's block r.
    Scatter,
    /// Every rank gets the input of the rank before it, in a ring.
    Sendrecv,
    /// Rank r gets the reduction of the inputs of ranks 0 to r.
    Scan,
    /// An allreduce of nothing: no rank leaves before all have entered.
    Barrier,
    /// What a list of [`Part`](crate::Part)s says.
    Custom,
}

impl Kind {
    /// All but [`Custom`](Self::Custom).
    pub const BUILT_IN: &[Self] = Self::VARIANTS.split_at(Self::Custom as usize).0;
    /// Whether one rank, the root, has a role of its own.
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether results may combine the data of several ranks.
    pub fn combines(self) -> bool {
        matches!(
            self,
            Self::Allreduce | Self::Reduce | Self::ReduceScatter | Self::Scan | Self::Barrier | Self::Custom
        )
    }

    /// Whether the largest buffer has one block for each rank, rather than one in all.
    pub fn has_block_per_rank(self) -> bool {
        matches!(self, Self::Allgather | Self::ReduceScatter | Self::Alltoall | Self::Gather | Self::Scatter)
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("collective", text)
    }
}

/// A collective operation among a number of ranks.
///
/// Buffers are made of *blocks*: one in all, or one for each rank. A block keeps its identity,
/// its *block id*, wherever it travels, and the blocks that are summed together share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Collective {
    kind: Kind,
    ranks: usize,
    root: usize,
    pattern: Option<&'static Pattern>,
}

impl Collective {
    /// A collective whose root, if it has one, is rank 0.
    pub fn new(kind: Kind, ranks: usize) -> Result<Self, Error> {
        Self::rooted(kind, ranks, 0)
    }

    /// A collective with a root. Kinds that have none ignore it.
    #[inline]
    pub fn rooted(kind: Kind, ranks: usize, root: usize) -> Result<Self, Error> {
        Error::check_range("ranks", ranks, limits::RANKS)?;
        if root >= ranks {
            return Err(Error::Invalid(format!("root {root} is out of range: ranks are 0 to {}", ranks - 1)));
        }
        if kind == Kind::Custom {
            return Err(Error::Invalid(
                "a custom collective needs its parts, which a schedule or a collective file has".into(),
            ));
        }
        Ok(Self { kind, ranks, root: if kind.is_rooted() { root } else { 0 }, pattern: None })
    }

    pub(crate) fn of_pattern(pattern: &'static Pattern) -> Self {
        Self { kind: Kind::Custom, ranks: pattern.inputs.len(), root: 0, pattern: Some(pattern) }
    }

    pub(crate) fn pattern(self) -> Option<&'static Pattern> {
        self.pattern
    }

    /// Refuses so many chunks in a block that the ranks' slots would be past the limit of transfers.
    pub fn check_items(self, chunks: usize) -> Result<(), Error> {
        let slots: usize =
            (0..self.ranks).map(|rank| self.input_blocks(rank).max(self.output_blocks(rank))).sum();
        let numbered = self.pattern.and_then(|pattern| pattern.parts.last()).map_or(0, |last| last.block + 1);
        Error::check_range(
            "chunks on all ranks",
            slots.max(numbered).saturating_mul(chunks),
            limits::TRANSFERS,
        )
    }

    /// The operation.
    pub fn kind(self) -> Kind {
        self.kind
    }

    /// The number of ranks.
    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// The root, or 0 where there is none.
    pub fn root(self) -> usize {
        self.root
    }

    /// The number of blocks in a rank's input.
    pub fn input_blocks(self, rank: usize) -> usize {
        match self.kind {
            _ if let Some(pattern) = self.pattern => pattern.inputs[rank].len(),
            Kind::Broadcast | Kind::Scatter if rank != self.root => 0,
            Kind::Scatter | Kind::ReduceScatter | Kind::Alltoall => self.ranks,
            _ => 1,
        }
    }

    /// The number of blocks in a rank's output.
    pub fn output_blocks(self, rank: usize) -> usize {
        match self.kind {
            _ if let Some(pattern) = self.pattern => pattern.outputs[rank].len(),
            Kind::Reduce | Kind::Gather if rank != self.root => 0,
            Kind::Gather | Kind::Allgather | Kind::Alltoall => self.ranks,
            _ => 1,
        }
    }

    /// The number of blocks in the largest buffer of any rank.
    pub fn most_blocks(self) -> usize {
        match self.kind {
            Kind::Custom => (0..self.ranks)
                .map(|rank| self.input_blocks(rank).max(self.output_blocks(rank)))
                .max()
                .unwrap_or(1),
            kind => {
                if kind.has_block_per_rank() {
                    self.ranks
                } else {
                    1
                }
            }
        }
    }

    /// The id of the block at `index` of a rank's input.
    pub fn input_block_id(self, rank: usize, index: usize) -> usize {
        match self.kind {
            _ if let Some(pattern) = self.pattern => pattern.inputs[rank][index].0,
            Kind::Allgather | Kind::Gather | Kind::Sendrecv => rank,
            Kind::Alltoall => rank * self.ranks + index,
            _ => index,
        }
    }

    /// The id of the block that belongs at `index` of a rank's output.
    pub fn output_block_id(self, rank: usize, index: usize) -> usize {
        match self.kind {
            _ if let Some(pattern) = self.pattern => pattern.outputs[rank][index].0,
            Kind::ReduceScatter | Kind::Scatter => rank,
            Kind::Sendrecv => (rank + self.ranks - 1) % self.ranks,
            Kind::Alltoall => index * self.ranks + rank,
            _ => index,
        }
    }

    /// The rank whose contribution an input block counts as: its own, unless a lower one starts with the same data.
    pub fn origin(self, rank: usize, index: usize) -> usize {
        self.pattern.map_or(rank, |pattern| pattern.inputs[rank][index].1)
    }

    /// The ranks whose data make up the block at `index` of a rank's output, ascending.
    pub fn contributors(self, rank: usize, index: usize) -> impl ExactSizeIterator<Item = usize> + Clone {
        let only = |rank: usize| rank..rank + 1;
        Either::Left(match self.kind {
            _ if let Some(pattern) = self.pattern => {
                return Either::Right(pattern.outputs[rank][index].1.iter().copied());
            }
            Kind::Scan => 0..rank + 1,
            Kind::Broadcast | Kind::Scatter => only(self.root),
            Kind::Allgather | Kind::Gather | Kind::Alltoall => only(index),
            Kind::Sendrecv => only(self.output_block_id(rank, index)),
            _ => 0..self.ranks,
        })
    }

    /// The output block that shares its memory with input block `index` in an in-place call.
    /// A custom collective has no such calls.
    pub fn alias(self, rank: usize, index: usize) -> Option<usize> {
        match (self.input_blocks(rank), self.output_blocks(rank)) {
            (0, _) | (_, 0) => None,
            _ if self.pattern.is_some() => None,
            (inputs, outputs) if inputs == outputs => Some(index),
            (1, _) => Some(rank),
            _ => (index == rank).then_some(0),
        }
    }

    /// For each rank, whether it is among `late`. Some rank must be, and some must not.
    pub fn mark_late(self, late: &[usize]) -> Result<Vec<bool>, Error> {
        let mut marks = vec![false; self.ranks];
        for &rank in late {
            let out_of_range = || {
                Error::Invalid(format!("late rank {rank} is out of range: ranks are 0 to {}", self.ranks - 1))
            };
            if std::mem::replace(marks.get_mut(rank).ok_or_else(out_of_range)?, true) {
                return Err(Error::Invalid(format!("late rank {rank} is named twice")));
            }
        }
        if late.is_empty() || late.len() == self.ranks {
            return Err(Error::Invalid(format!(
                "of {} rank(s), some must be late and some early",
                self.ranks
            )));
        }
        Ok(marks)
    }

    /// Names a chunk of a block for a message.
    pub(crate) fn describe(self, block_id: usize, chunk: usize) -> String {
        match self.kind {
            Kind::Alltoall => {
                let (from, to) = (block_id / self.ranks, block_id % self.ranks);
                format!("chunk {chunk} of rank {from}'s block for rank {to}")
            }
            Kind::ReduceScatter | Kind::Scatter => format!("chunk {chunk} of the block for rank {block_id}"),
            Kind::Allgather | Kind::Gather | Kind::Sendrecv => {
                format!("chunk {chunk} of rank {block_id}'s block")
            }
            Kind::Custom => format!("chunk {chunk} of block {block_id}"),
            _ => format!("chunk {chunk}"),
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} rank{}", self.kind, self.ranks, if self.ranks == 1 { "" } else { "s" })?;
        if self.kind.is_rooted() {
            write!(f, " with root {}", self.root)?;
        }
        Ok(())
    }
}

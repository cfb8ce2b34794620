//! What each collective means: who holds which data before, and who must hold it after.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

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
}

impl Kind {
    /// Whether one rank, the root, has a role of its own.
    pub fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether results combine the data of several ranks.
    pub fn combines(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter | Self::Scan | Self::Barrier)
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
}

impl Collective {
    /// A collective whose root, if it has one, is rank 0.
    pub fn new(kind: Kind, ranks: usize) -> Result<Self, Error> {
        Self::rooted(kind, ranks, 0)
    }

    /// A collective with a root. Kinds that have none ignore it.
    pub fn rooted(kind: Kind, ranks: usize, root: usize) -> Result<Self, Error> {
        Error::check_range("ranks", ranks, limits::RANKS)?;
        if root >= ranks {
            return Err(Error::Invalid(format!("root {root} is out of range: ranks are 0 to {}", ranks - 1)));
        }
        Ok(Self { kind, ranks, root: if kind.is_rooted() { root } else { 0 } })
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
            Kind::Broadcast | Kind::Scatter if rank != self.root => 0,
            Kind::Scatter | Kind::ReduceScatter | Kind::Alltoall => self.ranks,
            _ => 1,
        }
    }

    /// The number of blocks in a rank's output.
    pub fn output_blocks(self, rank: usize) -> usize {
        match self.kind {
            Kind::Reduce | Kind::Gather if rank != self.root => 0,
            Kind::Gather | Kind::Allgather | Kind::Alltoall => self.ranks,
            _ => 1,
        }
    }

    /// The id of the block at `index` of a rank's input.
    pub fn input_block_id(self, rank: usize, index: usize) -> usize {
        match self.kind {
            Kind::Allgather | Kind::Gather | Kind::Sendrecv => rank,
            Kind::Alltoall => rank * self.ranks + index,
            _ => index,
        }
    }

    /// The id of the block that belongs at `index` of a rank's output.
    pub fn output_block_id(self, rank: usize, index: usize) -> usize {
        match self.kind {
            Kind::ReduceScatter | Kind::Scatter => rank,
            Kind::Sendrecv => (rank + self.ranks - 1) % self.ranks,
            Kind::Alltoall => index * self.ranks + rank,
            _ => index,
        }
    }

    /// The ranks whose data make up the block at `index` of a rank's output.
    pub fn contributors(self, rank: usize, index: usize) -> Range<usize> {
        let only = match self.kind {
            Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter | Kind::Barrier => return 0..self.ranks,
            Kind::Scan => return 0..rank + 1,
            Kind::Broadcast | Kind::Scatter => self.root,
            Kind::Allgather | Kind::Gather | Kind::Alltoall => index,
            Kind::Sendrecv => self.output_block_id(rank, index),
        };
        only..only + 1
    }

    /// The output block that shares its memory with input block `index` in an in-place call.
    pub fn alias(self, rank: usize, index: usize) -> Option<usize> {
        match (self.input_blocks(rank), self.output_blocks(rank)) {
            (0, _) | (_, 0) => None,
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

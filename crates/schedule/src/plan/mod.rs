//! Plans: what one rank does to run a verified schedule, on the host or on a GPU.
//!
//! [`Plan::lower`] replaces a schedule's slots by data dependencies, and fuses its transfers into
//! [`Fold`]s that read k places and write m in one pass. [`Plan::bind`] then fixes the sizes, which
//! gives a [`Program`] of byte offsets.
//!
//! A rank publishes its progress as a growing *mark*, and puts what others cannot read in place
//! into its *stage*. Large data runs in *segments*: the whole plan once for each, with a fresh
//! stage and fresh marks.
//!
//! Two ranks that each have something for the other alone can use a pair of *lanes* instead of
//! their stages, and trade them after every segment. Each then writes to memory that it has just
//! read, and a cache line that crosses between their cores carries data both ways.

mod bind;
pub mod exchange;
mod lower;
pub mod relay;
mod shelf;

pub use crate::flow::Piece;
pub use bind::{Counts, Cut, Geometry, Instruction, Operand, OwnedCounts, Pass, Program};
pub use shelf::{Half, Kept, Shelf};

use crate::Collective;

/// The most slots in a lane.
pub const LANE_SLOTS: usize = 16;

/// What a rank may do to its peers' buffers. The rest goes through stages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    /// Nothing.
    Staged,
    /// Nothing, but pairs of ranks trade lanes.
    Traded,
    /// Read inputs.
    ReadInputs,
    /// Read inputs and outputs.
    Read,
    /// Read, and write a result to all who need it. A receiver still fetches what it gets in step 0.
    ReadWrite,
    /// Read, and leave every copy to its sender.
    WriteFirst,
}

/// A memory area of a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Area {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
    /// Memory that only its rank writes and all ranks can read.
    Stage,
    /// The lane that this rank writes for the named rank.
    LaneTo,
    /// The lane that the named rank writes for this one.
    LaneFrom,
    /// This rank's [`Shelf`].
    Shelf,
}

impl Area {
    /// Whether it is one of the caller's buffers.
    #[inline]
    pub fn is_buffer(self) -> bool {
        matches!(self, Self::Input | Self::Output)
    }
}

/// Where a piece is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    /// The rank whose memory it is.
    pub rank: u32,
    /// The area.
    pub area: Area,
    /// The block of a buffer, or the slot of a stage, lane or shelf.
    pub index: u32,
    /// Whether more will be added to it. Partial sums keep the accumulator's type and are not yet averaged.
    pub partial: bool,
}

/// Sums the sources along the binary tree and writes the result to every target.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fold {
    /// The part of the data.
    pub piece: Piece,
    /// What is read. One source makes a copy.
    pub sources: Vec<Place>,
    /// What is written. A target may be the same memory as a source, but not overlap it otherwise.
    pub targets: Vec<Place>,
    /// The number of ranks in the sum, by which an average divides.
    pub contributions: u32,
    /// Whether the sources are added one after another instead. Only a late half has such folds.
    pub chained: bool,
}

/// A point in a rank's progress through one segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Milestone {
    /// The rank.
    pub rank: u32,
    /// Its mark. Mark 0 says that it has begun.
    pub mark: u32,
}

/// One thing that a rank does.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    /// Waits until peers have reached these marks.
    Wait(Vec<Milestone>),
    /// Moves or reduces data.
    Fold(Fold),
    /// Publishes a mark, and with it everything written so far.
    Signal(u32),
}

/// One rank's work for a schedule, for any size and type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// What it computes.
    pub collective: Collective,
    /// Chunks in a block.
    pub chunks: usize,
    /// The stage slots of the rank that needs the most.
    pub stage_slots: usize,
    /// The slots of the lane that needs the most.
    pub lane_slots: usize,
    /// The stage and lane slots that one rank writes, for the rank that writes the most.
    pub written_slots: usize,
    /// The ranks with which this one trades lanes after each segment.
    pub partners: Vec<u32>,
    /// Whether any rank stages partial sums.
    pub stages_partials: bool,
    /// What a late half starts from.
    pub shelf: Shelf,
    /// The tasks, in order. When they end, no peer touches this rank's buffers any more.
    pub tasks: Vec<Task>,
}

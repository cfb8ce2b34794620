//! From a plan and the sizes of one call to byte offsets.

use std::ops::Range;

use super::{Area, Milestone, Piece, Place, Plan, Task};
use crate::{Collective, Error};

/// Chunks and stage slots start on cache lines, so that two ranks never write to the same one.
const LINE: usize = 64;

/// The number of elements in each block. Blocks lie in a buffer without gaps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counts<'a> {
    /// The same for all blocks.
    Even(usize),
    /// One count for each block id; see [`Collective`].
    Uneven(&'a [usize]),
}

impl Counts<'_> {
    /// The count of the block with this id.
    pub fn of(self, block_id: usize) -> usize {
        match self {
            Self::Even(count) => count,
            Self::Uneven(counts) => counts[block_id],
        }
    }

    /// The count of the largest block.
    pub fn largest(self) -> usize {
        match self {
            Self::Even(count) => count,
            Self::Uneven(counts) => counts.iter().copied().max().unwrap_or(0),
        }
    }

    /// The elements before block `index` of a rank's input or output. It saturates, so that absurd
    /// counts match no buffer.
    #[inline]
    pub fn before(self, collective: Collective, rank: usize, area: Area, index: usize) -> usize {
        let block_id =
            if area == Area::Input { Collective::input_block_id } else { Collective::output_block_id };
        match self {
            Self::Even(count) => count.saturating_mul(index),
            Self::Uneven(counts) => {
                (0..index).fold(0, |sum, block| sum.saturating_add(counts[block_id(collective, rank, block)]))
            }
        }
    }

    /// The elements in a rank's input and in its output.
    #[inline]
    pub fn buffer_lengths(self, collective: Collective, rank: usize) -> (usize, usize) {
        (
            self.before(collective, rank, Area::Input, collective.input_blocks(rank)),
            self.before(collective, rank, Area::Output, collective.output_blocks(rank)),
        )
    }

    /// Where a rank's input and output lie in the one buffer of an in-place call: the smaller is
    /// the rank's own block of the larger.
    #[inline]
    pub fn in_place_ranges(self, collective: Collective, rank: usize) -> [Range<usize>; 2] {
        let (input, output) = self.buffer_lengths(collective, rank);
        let own_block = |area, len: usize| {
            let start = self.before(collective, rank, area, rank);
            start..start.saturating_add(len)
        };
        match (collective.input_blocks(rank), collective.output_blocks(rank)) {
            (1, 2..) => [own_block(Area::Output, input), 0..output],
            (2.., 1) => [0..input, own_block(Area::Input, output)],
            _ => [0..input, 0..output],
        }
    }
}

/// [`Counts`] that own their list.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum OwnedCounts {
    /// The same for all blocks.
    Even(usize),
    /// One count for each block id.
    Uneven(Vec<usize>),
}

impl OwnedCounts {
    /// Changes each of the counts.
    #[inline]
    pub fn map(counts: Counts, change: impl Fn(usize) -> usize) -> Self {
        match counts {
            Counts::Even(count) => Self::Even(change(count)),
            Counts::Uneven(counts) => Self::Uneven(counts.iter().copied().map(change).collect()),
        }
    }

    /// Borrows them.
    #[inline]
    pub fn get(&self) -> Counts<'_> {
        match self {
            Self::Even(count) => Counts::Even(*count),
            Self::Uneven(counts) => Counts::Uneven(counts),
        }
    }
}

/// The sizes that an executor works with, in bytes. They must be the same on all ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// An element.
    pub element: usize,
    /// An element of a partial sum.
    pub accumulator: usize,
    /// A rank's stage.
    pub stage: usize,
    /// A lane. It must hold an accumulator in each of [`LANE_SLOTS`](super::LANE_SLOTS).
    pub lane: usize,
    /// How much a rank should write to its stage and lanes in a segment, where the plan allows so little.
    pub per_segment: usize,
}

/// A source or target of a [`Pass`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Operand {
    /// Bytes from the start of the area. In a caller's buffer or a shelf, later segments lie further on.
    pub offset: usize,
    /// The rank whose memory it is.
    pub rank: u32,
    /// The area.
    pub area: Area,
    /// Whether it holds accumulators rather than elements.
    pub partial: bool,
}

/// A [`Fold`](super::Fold) with its sizes fixed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pass {
    /// Elements, over all segments.
    pub count: usize,
    /// A range of [`Program::operands`]: first the sources, then the targets.
    pub operands: Range<usize>,
    /// How many of the operands are sources.
    pub sources: usize,
    /// The number of ranks in the sum.
    pub contributions: u32,
    /// See [`Fold::chained`](super::Fold::chained).
    pub chained: bool,
}

/// A [`Task`] with its sizes fixed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Instruction {
    /// Waits for a range of [`Program::milestones`].
    Wait(Range<usize>),
    /// Moves or reduces data.
    Pass(Pass),
    /// Publishes a mark.
    Signal(u32),
}

/// A plan with its sizes fixed. Binding into a used program reuses its memory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Program {
    /// What to do in each segment.
    pub instructions: Vec<Instruction>,
    /// The operands of all passes.
    pub operands: Vec<Operand>,
    /// What all waits wait for.
    pub milestones: Vec<Milestone>,
    /// How many elements of each pass a segment covers.
    pub segment_len: usize,
    /// The number of segments, at least one, and the same on all ranks.
    pub segments: usize,
    /// The bytes of a stage that are used, by the rank that uses the most.
    pub stage_bytes: usize,
}

impl Plan {
    /// Fixes the sizes. It fails, on all ranks alike, if the stage cannot hold one element a slot.
    pub fn bind(&self, counts: Counts, geometry: Geometry, program: &mut Program) -> Result<(), Error> {
        let cut = Cut { counts, chunks: self.chunks, element: geometry.element };
        let longest = cut.longest();
        let width = if self.stages_partials { geometry.accumulator } else { geometry.element };
        let segment_len = self.segment_limit(width, geometry)?.min(longest);
        let slot_bytes = match segment_len * width {
            _ if counts.largest() == 0 => 0,
            bytes if bytes < LINE => bytes,
            bytes => bytes.next_multiple_of(LINE),
        };
        program.segment_len = segment_len;
        program.segments = longest.div_ceil(segment_len);
        program.stage_bytes = slot_bytes * self.stage_slots;
        let Program { instructions, operands, milestones, .. } = program;
        instructions.clear();
        operands.clear();
        milestones.clear();

        for task in &self.tasks {
            match task {
                Task::Signal(mark) => instructions.push(Instruction::Signal(*mark)),
                Task::Wait(awaited) => {
                    instructions.push(Instruction::Wait(milestones.len()..milestones.len() + awaited.len()));
                    milestones.extend(awaited);
                }
                Task::Fold(fold) => {
                    let range = cut.range(fold.piece);
                    if range.is_empty() {
                        continue;
                    }
                    let operand = |&Place { rank, area, index, partial }| {
                        let before = || counts.before(self.collective, rank as usize, area, index as usize);
                        let offset = match area {
                            Area::Input | Area::Output => (before() + range.start) * geometry.element,
                            Area::Shelf => {
                                self.shelf.before(index as usize, [geometry.element, geometry.accumulator])
                                    * longest
                            }
                            _ => index as usize * slot_bytes,
                        };
                        Operand { offset, rank, area, partial }
                    };
                    let first = operands.len();
                    operands.extend(fold.sources.iter().chain(&fold.targets).map(operand));
                    instructions.push(Instruction::Pass(Pass {
                        count: range.len(),
                        operands: first..operands.len(),
                        sources: fold.sources.len(),
                        contributions: fold.contributions,
                        chained: fold.chained,
                    }));
                }
            }
        }
        Ok(())
    }

    /// The most elements of `width` bytes that a stage slot can hold.
    fn segment_limit(&self, width: usize, geometry: Geometry) -> Result<usize, Error> {
        if self.written_slots == 0 {
            return Ok(usize::MAX);
        }
        let share = |bytes: usize, slots: usize| bytes.checked_div(slots).unwrap_or(usize::MAX);
        let room = share(geometry.stage, self.stage_slots).min(share(geometry.lane, self.lane_slots));
        let bytes = (geometry.per_segment / self.written_slots).max(16 * LINE).min(room);
        match if bytes >= LINE { bytes / LINE * LINE } else { bytes } / width {
            0 => Err(Error::Invalid(format!(
                "the schedule has a rank hold {} chunks on their way, and for this type the limit is {}",
                self.stage_slots,
                geometry.stage / width
            ))),
            elements => Ok(elements),
        }
    }
}

/// How blocks are cut into chunks.
#[derive(Debug, Clone, Copy)]
pub struct Cut<'a> {
    /// The blocks' sizes.
    pub counts: Counts<'a>,
    /// Chunks in a block.
    pub chunks: usize,
    /// Bytes in an element.
    pub element: usize,
}

impl Cut<'_> {
    fn chunk_len(&self, block_len: usize) -> usize {
        block_len.div_ceil(self.chunks).next_multiple_of(LINE / self.element)
    }

    /// The elements in the longest chunk, and at least 1.
    pub fn longest(&self) -> usize {
        self.chunk_len(self.counts.largest()).min(self.counts.largest()).max(1)
    }

    /// The elements of its block that a piece covers. The last chunks may be short or empty.
    pub fn range(&self, piece: Piece) -> Range<usize> {
        let block_len = self.counts.of(piece.block_id as usize);
        let edge = |chunk: u32| (self.chunk_len(block_len) * chunk as usize).min(block_len);
        edge(piece.chunk)..edge(piece.chunk + 1)
    }
}

//! A program with all that the host executor can work out before it runs.

use std::ops::Range;
use std::sync::Arc;

use tutti_kernels::{Reducer, Stores};
use tutti_schedule::Kind;
use tutti_schedule::plan::{Area, Counts, Geometry, Instruction, Operand, Program};

use super::STAGE_BYTES;
use crate::Result;
use crate::group::Group;
use crate::protocol::frames::Header;
use crate::select::{self, NamedPlan, Reach};

pub(crate) const LINE: usize = 64;
/// The header's two cache lines also hold an offer, or the whole stage of a tiny call.
const HEADER_LINES: usize = 2 * LINE;
pub(crate) const INLINE_BYTES: usize = HEADER_LINES - size_of::<Header>();

/// About as many lines as a core can have on their way. Asking for more holds up the real loads.
const LINES_IN_FLIGHT: usize = 32;

pub(crate) struct Script {
    pub plan: Arc<NamedPlan>,
    pub program: Program,
    pub reducer: Reducer,
    pub reach: Reach,
    /// How results are written to callers' buffers.
    pub stores: Stores,
    /// Whether the rank runs one call ahead, and checks this call's peers in its next.
    pub only_sends: bool,
    /// Where the stage begins in a slot.
    pub stage_offset: usize,
    /// Whether the stage is put together elsewhere, and goes to the header's lines all at once.
    /// Peers poll those, and would take them away between any two stores.
    pub drafted: bool,
    pub spills_into_second_line: bool,
    /// How many lines of the next slot to take back from their readers when a frame ends.
    pub claim: usize,
    /// For each wait, the range of `first_lines` that is read right after it.
    pub hints: Vec<Range<usize>>,
    pub first_lines: Vec<Operand>,
}

impl Script {
    /// `negotiated` says that an offer follows the header. `old` lends its memory.
    pub fn new(
        group: &Group,
        plan: Arc<NamedPlan>,
        counts: Counts,
        reducer: Reducer,
        (reach, negotiated): (Reach, bool),
        old: Option<Self>,
    ) -> Result<Self> {
        let (mut program, hints, first_lines) =
            old.map(|old| (old.program, old.hints, old.first_lines)).unwrap_or_default();
        let (collective, element) = (plan.plan.collective, reducer.width(false));
        let geometry = Geometry {
            element,
            accumulator: reducer.width(true),
            stage: STAGE_BYTES,
            lane: group.layout.lane_bytes(),
            per_segment: select::SEGMENT_BYTES,
        };
        plan.plan.bind(counts, geometry, &mut program)?;

        let inline = !negotiated && program.stage_bytes <= INLINE_BYTES;
        let stage_offset = if inline { size_of::<Header>() } else { HEADER_LINES };
        let slot_lines = (stage_offset + program.stage_bytes).div_ceil(LINE);
        let signals = program
            .instructions
            .iter()
            .filter(|instruction| matches!(instruction, Instruction::Signal(_)))
            .count();
        let (input, output) = counts.buffer_lengths(collective, group.rank);
        let mut script = Self {
            reducer,
            reach,
            stores: select::stores_for((input + output) * element, group.size()),
            only_sends: match collective.kind() {
                Kind::Broadcast | Kind::Scatter => group.rank == collective.root(),
                Kind::Gather => group.rank != collective.root(),
                Kind::Scan => group.rank == 0,
                _ => false,
            },
            stage_offset,
            // A second signal would write over what peers are reading.
            drafted: inline && program.stage_bytes > 0 && signals == 1 && plan.plan.stage_slots > 1,
            spills_into_second_line: inline && slot_lines > 1,
            claim: slot_lines.min(LINES_IN_FLIGHT),
            hints,
            first_lines,
            plan,
            program,
        };
        script.find_first_lines(group.rank, inline);
        Ok(script)
    }

    /// Shares the lines that can be in flight among the sources that each wait makes ready.
    fn find_first_lines(&mut self, me: usize, inline: bool) {
        let Self { program, hints, first_lines, .. } = self;
        hints.clear();
        first_lines.clear();
        let is_wait = |instruction: &Instruction| matches!(instruction, Instruction::Wait(_));
        let is_far = |source: &&Operand| {
            source.area == Area::LaneFrom
                || source.area == Area::Stage && source.rank as usize != me && !inline
        };
        for after_wait in program.instructions.split(is_wait).skip(1) {
            let passes = after_wait.iter().filter_map(|instruction| match instruction {
                Instruction::Pass(pass) => Some(pass),
                _ => None,
            });
            let sources = passes.flat_map(|pass| {
                program.operands[pass.operands.start..][..pass.sources]
                    .iter()
                    .filter(is_far)
                    .map(|source| (source, pass.count))
            });
            let (start, share) = (first_lines.len(), LINES_IN_FLIGHT / sources.clone().count().max(1));
            for (source, count) in sources {
                let lines = (count * self.reducer.width(source.partial)).div_ceil(LINE).min(share);
                first_lines.extend(
                    (0..lines).map(|line| Operand { offset: source.offset + line * LINE, ..*source }),
                );
            }
            hints.push(start..first_lines.len());
        }
    }
}

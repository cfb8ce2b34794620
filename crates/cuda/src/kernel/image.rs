//! Ranks' programs, laid out as executor.cu reads them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use tutti_ccl::schedule::plan::{self, Area, Counts, Geometry, Milestone, Pass, Plan, Program, Task};

use super::{MAX_OPERANDS, STAGE_BYTES, THREADS, Variant};
use crate::{Error, Result};

/// How ranks wait for each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Protocol {
    Free,
    Marks,
    Packets,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Pass,
    Wait,
    Signal,
    Send,
    Receive,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Instruction {
    amount: u64,
    operands: u16,
    contributions: u16,
    kind: u8,
    sources: u8,
    chained: u8,
    mixed: u8,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Operand {
    offset: u64,
    rank: u32,
    area: u8,
    partial: u8,
    padding: u16,
}

impl Operand {
    pub fn at(rank: u32, offset: usize) -> Self {
        Self { offset: offset as u64, rank, ..Self::default() }
    }
}

pub(crate) struct Image {
    pub(super) words: Vec<Instruction>,
    /// The words of each program.
    pub(super) programs: Vec<Range<u32>>,
    pub(super) variant: Variant,
    pub protocol: Protocol,
    /// The elements in the longest pass.
    pub longest: usize,
    pub(super) segment_len: usize,
}

pub(super) fn bind(plans: &[Plan], counts: Counts, variant: Variant, stage: usize) -> Result<Vec<Program>> {
    let [element, accumulator] = variant.widths();
    let geometry = Geometry { element, accumulator, stage, lane: 0, per_segment: stage };
    let bind = |plan: &Plan| {
        let mut program = Program::default();
        Ok(plan.bind(counts, geometry, &mut program).map(|()| program)?)
    };
    plans.iter().map(bind).collect()
}

/// Whether all that a plan waits for is that its peers have begun, and at its end that they have finished.
fn only_meets(plan: &Plan) -> bool {
    let is_start = |task: &Task| !matches!(task, Task::Wait(goals) if goals.iter().any(|goal| goal.mark > 0));
    plan.written_slots == 0 && plan.tasks.iter().rev().skip(1).all(is_start)
}

impl Image {
    /// One with no programs yet, whose passes wait for nothing.
    pub fn new(variant: Variant) -> Self {
        Self {
            words: Vec::new(),
            programs: Vec::new(),
            variant,
            protocol: Protocol::Free,
            longest: 0,
            segment_len: 1,
        }
    }

    /// The plans without their waits, if the order of streams can stand in for all of those.
    pub fn free(plans: &[Plan], counts: Counts, variant: Variant) -> Result<Option<Self>> {
        if !plans.iter().all(only_meets) {
            return Ok(None);
        }
        let mut image = Self::new(variant);
        for program in bind(plans, counts, variant, STAGE_BYTES)? {
            for instruction in &program.instructions {
                if let plan::Instruction::Pass(pass) = instruction {
                    image.push_pass(pass, &program.operands[pass.operands.clone()])?;
                }
            }
            image.end_program();
        }
        Ok(Some(image))
    }

    /// The plans for so many blocks a rank. With `meet_first`, no rank starts before all have.
    pub fn with_marks(
        plans: &[Plan],
        counts: Counts,
        variant: Variant,
        blocks: usize,
        meet_first: bool,
    ) -> Result<Self> {
        let mut image = Self { protocol: Protocol::Marks, ..Self::new(variant) };
        let programs = bind(plans, counts, variant, STAGE_BYTES)?;
        for program in &programs {
            if meet_first {
                image.push(Kind::Signal, 0, []);
                image.push(Kind::Wait, 0, (0..plans.len() as u32).map(|rank| Operand::at(rank, 0)));
            }
            for instruction in &program.instructions {
                match instruction {
                    plan::Instruction::Pass(pass) => {
                        image.push_pass(pass, &program.operands[pass.operands.clone()])?
                    }
                    plan::Instruction::Signal(mark) => image.push(Kind::Signal, *mark as usize, []),
                    plan::Instruction::Wait(goals) => {
                        let goal = |&Milestone { rank, mark }| Operand::at(rank, mark as usize);
                        image.push(Kind::Wait, 0, program.milestones[goals.clone()].iter().map(goal));
                    }
                }
            }
            image.end_program();
        }
        image.share_among(blocks, 16 * THREADS, programs[0].segment_len);
        Ok(image)
    }

    /// Cuts segments so that all blocks get one, in multiples of `grain` bytes and of at most `limit` elements.
    pub(super) fn share_among(&mut self, blocks: usize, grain: usize, limit: usize) {
        let share = self.longest.div_ceil(blocks).max(1).next_multiple_of(grain / self.variant.widths()[0]);
        // The kernel counts within a segment in 32 bits.
        self.segment_len = share.min(limit).min(1 << 30);
    }

    pub(super) fn push(&mut self, kind: Kind, amount: usize, operands: impl IntoIterator<Item = Operand>) {
        let head = self.words.len();
        self.words.push(Instruction { amount: amount as u64, kind: kind as u8, ..Instruction::default() });
        self.words.extend(operands.into_iter().map(bytemuck::cast::<_, Instruction>));
        self.words[head].operands = (self.words.len() - head - 1) as u16;
    }

    pub fn push_pass(&mut self, pass: &Pass, operands: &[plan::Operand]) -> Result<()> {
        if operands.len() > MAX_OPERANDS || pass.sources > super::MAX_PEERS {
            return Err(Error::invalid(format!(
                "the schedule sums {} chunks at once into {} places; on a GPU the limits are {}, and {MAX_OPERANDS} in all",
                pass.sources,
                operands.len() - pass.sources,
                super::MAX_PEERS
            )));
        }
        let (head, has_own_partials) = (self.words.len(), self.variant.has_own_partials());
        let encode = |operand: &plan::Operand| Operand {
            area: match operand.area {
                Area::Input => 0,
                Area::Output => 1,
                Area::Shelf => 2,
                _ => 3,
            },
            partial: u8::from(operand.partial && has_own_partials),
            ..Operand::at(operand.rank, operand.offset)
        };
        self.push(Kind::Pass, pass.count, operands.iter().map(encode));
        self.words[head] = Instruction {
            sources: pass.sources as u8,
            contributions: pass.contributions as u16,
            chained: pass.chained.into(),
            mixed: u8::from(has_own_partials && operands.iter().any(|operand| operand.partial)),
            ..self.words[head]
        };
        self.longest = self.longest.max(pass.count);
        // Blocks that come and go share out the memory's bandwidth best. These packs a thread were fastest on an H100.
        let packs = match operands.len() {
            16.. => 8,
            8.. => 1,
            _ => 4,
        };
        self.segment_len = self.segment_len.max(packs * 16 * THREADS / self.variant.widths()[0]);
        Ok(())
    }

    pub fn end_program(&mut self) {
        self.programs.push(self.programs.last().map_or(0, |last| last.end)..self.words.len() as u32);
    }
}

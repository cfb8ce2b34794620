//! All ranks' programs, laid out as the kernel in executor.cu reads them.

use bytemuck::{Pod, Zeroable};
use tutti_ccl::schedule::Verified;
use tutti_ccl::schedule::plan::{self, Access, Counts, Geometry, Plan, Program};

use crate::Result;

/// The most ranks on one GPU.
pub const MAX_RANKS: usize = 16;

/// Each rank's room for partial sums on their way.
pub(crate) const STAGE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Instruction {
    count: u64,
    kind: u32,
    first: u32,
    end: u32,
    sources: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Reference {
    offset: u64,
    rank: u32,
    area: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Launch {
    pub instructions: u64,
    pub references: u64,
    pub flags: u64,
    pub failed: u64,
    pub first_frame: u64,
    pub segment_len: u64,
    pub segments: u64,
    pub patience_ns: u64,
    pub areas: [[u64; 3]; MAX_RANKS],
    pub programs: [u32; MAX_RANKS + 1],
}

// SAFETY: it is plain data with the layout of the kernel's parameter.
unsafe impl cudarc::driver::DeviceRepr for Launch {}

pub(crate) struct Image {
    pub instructions: Vec<Instruction>,
    pub references: Vec<Reference>,
    /// Where each rank's instructions begin, and where the last one's end.
    pub programs: [u32; MAX_RANKS + 1],
    pub segment_len: usize,
    pub segments: usize,
}

impl Image {
    pub fn new(schedule: &Verified, count: usize, in_place: bool) -> Result<Self> {
        let element = size_of::<f32>();
        let geometry =
            Geometry { element, accumulator: element, stage: STAGE_BYTES, lane: 0, per_segment: STAGE_BYTES };
        let (instructions, references, programs) = (Vec::new(), Vec::new(), [0; MAX_RANKS + 1]);
        let mut image = Self { instructions, references, programs, segment_len: 0, segments: 0 };
        let mut program = Program::default();
        for rank in 0..schedule.collective.ranks() {
            let plan = Plan::lower(schedule, rank, Access::ReadWrite, in_place);
            plan.bind(Counts::Even(count), geometry, &mut program).map_err(tutti_ccl::Error::from)?;
            program.instructions.iter().for_each(|instruction| image.push(&program, instruction));
            image.programs[rank + 1] = image.instructions.len() as u32;
        }
        Ok(Self { segment_len: program.segment_len, segments: program.segments, ..image })
    }

    fn push(&mut self, program: &Program, instruction: &plan::Instruction) {
        let first = self.references.len() as u32;
        let (kind, count, sources) = match instruction {
            plan::Instruction::Wait(range) => {
                let goal =
                    |goal: &plan::Milestone| Reference { offset: goal.mark.into(), rank: goal.rank, area: 0 };
                self.references.extend(program.milestones[range.clone()].iter().map(goal));
                (0, 0, 0)
            }
            plan::Instruction::Pass(pass) => {
                let place = |at: &plan::Operand| Reference {
                    offset: at.offset as u64,
                    rank: at.rank,
                    area: at.area as u32,
                };
                self.references.extend(program.operands[pass.operands.clone()].iter().map(place));
                (1, pass.count as u64, pass.sources as u32)
            }
            plan::Instruction::Signal(mark) => (2, u64::from(*mark), 0),
        };
        self.instructions.push(Instruction {
            count,
            kind,
            first,
            end: self.references.len() as u32,
            sources,
        });
    }
}

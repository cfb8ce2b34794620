//! Turns staged plans into ones for small messages. Stages move to shared memory, a signal becomes
//! sending what has been staged to those who read it, and a wait becomes receiving it.

use std::collections::BTreeSet;

use tutti_ccl::schedule::plan::{self, Area, Counts, Instruction, Plan, Program};

use super::image::{Kind, Operand, bind};
use super::{Image, PACKET_BLOCKS, PACKET_BYTES, Protocol, Variant};
use crate::Result;

/// The stage slots that some instructions read, or write: the holder and the offset of each.
fn slots(program: &Program, instructions: &[Instruction], written: bool) -> BTreeSet<(u32, usize)> {
    let operands = instructions.iter().flat_map(|instruction| match instruction {
        Instruction::Pass(pass) => {
            <[_; 2]>::from(program.operands[pass.operands.clone()].split_at(pass.sources))
                [usize::from(written)]
        }
        _ => &[],
    });
    operands
        .filter(|operand| operand.area == Area::Stage)
        .map(|operand| (operand.rank, operand.offset))
        .collect()
}

impl Image {
    /// `None` if the data is none, or more than one frame of each block.
    pub fn with_packets(
        plans: &[Plan],
        counts: Counts,
        variant: Variant,
        blocks: usize,
    ) -> Result<Option<Self>> {
        // Shared memory leaves room for fewer blocks.
        let (blocks, stage_slots) = (blocks.div_ceil(2).min(PACKET_BLOCKS), plans[0].stage_slots);
        if counts.largest() == 0 || !(1..=PACKET_BYTES / 64).contains(&stage_slots) {
            return Ok(None);
        }
        let mut programs = bind(plans, counts, variant, PACKET_BYTES)?;
        let Program { segment_len, segments, stage_bytes, .. } = programs[0];
        if segments > blocks {
            return Ok(None);
        }
        // Slots must be whole packets, and aligned for the widest accumulator.
        let stride = stage_bytes / stage_slots;
        let is_staged = |operand: &&mut plan::Operand| operand.area == Area::Stage;
        for operand in programs.iter_mut().flat_map(|program| &mut program.operands).filter(is_staged) {
            operand.offset = operand.offset / stride * stride.next_multiple_of(16);
        }
        let passes = programs.iter().flat_map(|program| &program.instructions);
        let longest = passes
            .map(|instruction| if let Instruction::Pass(pass) = instruction { pass.count } else { 0 })
            .max();
        let mut image =
            Self { protocol: Protocol::Packets, longest: longest.unwrap_or(0), ..Self::new(variant) };
        image.share_among(blocks, 256, segment_len);
        let segment_len = image.segment_len;
        let units = (segment_len * variant.widths()[usize::from(plans[0].stages_partials)]).div_ceil(8);

        let reads: Vec<_> =
            programs.iter().map(|program| slots(program, &program.instructions, false)).collect();
        for (me, program) in (0..).zip(&programs) {
            let (mut sent_until, mut received) = (0, BTreeSet::new());
            for (index, instruction) in program.instructions.iter().enumerate() {
                match instruction {
                    Instruction::Pass(pass) => {
                        image.push_pass(pass, &program.operands[pass.operands.clone()])?
                    }
                    Instruction::Signal(_) => {
                        let written = slots(
                            program,
                            &program.instructions[std::mem::replace(&mut sent_until, index)..index],
                            true,
                        );
                        let readers = (0..).zip(&reads).filter(|&(reader, _)| reader != me);
                        let sends = readers.flat_map(|(reader, read)| {
                            read.intersection(&written).map(move |&(_, offset)| Operand::at(reader, offset))
                        });
                        image.push(Kind::Send, units, sends);
                    }
                    Instruction::Wait(_) => {
                        let next = program.instructions[index + 1..]
                            .split(|later| matches!(later, Instruction::Wait(_)))
                            .next();
                        let needed = slots(program, next.unwrap_or_default(), false).into_iter();
                        let new = needed.filter(|&slot| slot.0 != me && received.insert(slot));
                        image.push(
                            Kind::Receive,
                            units,
                            new.map(|(holder, offset)| Operand::at(holder, offset)),
                        );
                    }
                }
            }
            image.end_program();
        }
        Ok(Some(Self { segment_len, ..image }))
    }
}

//! One rank's rounds of messages and folds, with the sizes of a call.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use tutti_ccl::schedule::Verified;
use tutti_ccl::schedule::plan::exchange::{Exchange, Round};
use tutti_ccl::schedule::plan::{Area, Cut, Operand, Pass, Piece, Place};
use tutti_vendor::xccl::Message;

use crate::job::Job;
use crate::kernel::{Image, Loaded, Variant};
use crate::{Error, Result};

/// For chunks on their way. More data than fits runs in segments.
pub(super) const SCRATCH_BYTES: usize = 64 << 20;

/// One rank's rounds, out of place and in place.
pub(super) struct Rounds {
    rounds: [Vec<Round>; 2],
    /// Of any rank, in either form, so that all cut the same segments.
    slots: usize,
}

impl Rounds {
    pub fn new(schedule: &Verified, rank: usize) -> Self {
        let exchanges = [false, true].map(|in_place| Exchange::lower(schedule, in_place));
        let slots = exchanges[0].slots.max(exchanges[1].slots);
        Self { rounds: exchanges.map(|mut exchange| exchange.rounds.swap_remove(rank)), slots }
    }
}

struct Transfer {
    sends: bool,
    peer: usize,
    at: Operand,
    count: usize,
}

/// The executor takes the scratch memory for a shelf, and has a program for each round.
pub(super) struct Script {
    pub folds: Loaded,
    transfers: Vec<Vec<Transfer>>,
    widths: [usize; 2],
    pub longest: usize,
    pub segment_len: usize,
}

impl Script {
    pub fn new(job: &Job, chunks: usize, plan: &Rounds, stream: &Arc<CudaStream>) -> Result<Self> {
        let variant = Variant::of(job.call);
        let widths @ [element, accumulator] = variant.widths();
        let cut = Cut { counts: job.counts, chunks, element };
        let room = SCRATCH_BYTES.checked_div(plan.slots).unwrap_or(usize::MAX) / accumulator / 64 * 64;
        if room == 0 {
            return Err(Error::invalid(format!(
                "the schedule has a rank hold {} chunks on their way, which is too many",
                plan.slots
            )));
        }
        let segment_len = cut.longest().next_multiple_of(64).min(room);
        let operand = |&Place { rank, area, index, partial }: &Place, piece: Piece| {
            let (area, offset) = match area {
                Area::Stage => (Area::Shelf, index as usize * segment_len * accumulator),
                _ => (
                    area,
                    (job.counts.before(job.collective, rank as usize, area, index as usize)
                        + cut.range(piece).start)
                        * element,
                ),
            };
            Operand { offset, rank: 0, area, partial }
        };
        let (mut image, mut transfers) = (Image::new(variant), Vec::new());
        for Round { sends, receives, folds, .. } in &plan.rounds[usize::from(job.in_place)] {
            let messages =
                sends.iter().map(|send| (true, send)).chain(receives.iter().map(|receive| (false, receive)));
            transfers.push(
                messages
                    .map(|(sends, message)| Transfer {
                        sends,
                        peer: message.peer as usize,
                        at: operand(&message.place, message.piece),
                        count: cut.range(message.piece).len(),
                    })
                    .collect(),
            );
            for fold in folds.iter().filter(|fold| !cut.range(fold.piece).is_empty()) {
                let operands: Vec<_> = fold
                    .sources
                    .iter()
                    .chain(&fold.targets)
                    .map(|place| operand(place, fold.piece))
                    .collect();
                let (count, sources) = (cut.range(fold.piece).len(), fold.sources.len());
                image.push_pass(
                    &Pass {
                        count,
                        operands: 0..0,
                        sources,
                        contributions: fold.contributions,
                        chained: false,
                    },
                    &operands,
                )?;
            }
            image.end_program();
        }
        Ok(Self {
            folds: Loaded::new(image, stream)?,
            transfers,
            widths,
            longest: cut.longest(),
            segment_len,
        })
    }

    pub fn rounds(&self) -> usize {
        self.transfers.len()
    }

    /// A round's messages for the segment that begins at element `first`, given the input, output and scratch.
    pub fn messages(
        &self,
        round: usize,
        first: usize,
        [input, output, scratch]: [u64; 3],
    ) -> impl Iterator<Item = Message> {
        self.transfers[round].iter().filter(move |transfer| transfer.count > first).map(
            move |&Transfer { sends, peer, at, count }| {
                let width = self.widths[usize::from(at.partial)];
                let start = match at.area {
                    Area::Input => input + (first * width) as u64,
                    Area::Output => output + (first * width) as u64,
                    _ => scratch,
                };
                Message {
                    sends,
                    peer,
                    address: start + at.offset as u64,
                    bytes: (count - first).min(self.segment_len) * width,
                }
            },
        )
    }
}

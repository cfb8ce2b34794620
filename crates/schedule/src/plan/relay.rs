//! Plans for ranks that can only pass messages.
//!
//! A [`Relay`] is made from one rank's part of a schedule alone, so it stays cheap at thousands of
//! ranks. What the part does not tell, namely the length of a passing chunk and who has contributed
//! to it, travels with each message.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Area, Cut, Piece};
use crate::{Action, Collective, Schedule, Slot};

/// Where a value comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    /// A slot of the input.
    Input(usize),
    /// A message.
    Arrival,
    /// The sum of these values, in the order of their lowest contributors.
    Sum(Vec<usize>),
}

/// A chunk that the rank holds at some time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Value {
    /// Where it comes from.
    pub origin: Origin,
    /// The slot of the output in which it ends.
    pub output: Option<usize>,
    /// The sums that it is an operand of.
    pub sums: Vec<usize>,
    /// How many sums and sends read it.
    pub readers: usize,
    /// In an in-place call, the result that takes this input's memory, or the other way round.
    pub alias: Option<usize>,
}

/// The messages between this rank and one peer. Both ends list them in the same order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    /// The peer.
    pub peer: usize,
    /// For each step with any, the step and the values sent.
    pub sends: Vec<(usize, Vec<usize>)>,
    /// Likewise the values received.
    pub receives: Vec<(usize, Vec<usize>)>,
}

/// One rank's work for a schedule, for any size and type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Relay {
    /// What it computes.
    pub collective: Collective,
    /// Chunks in a block.
    pub chunks: usize,
    /// The values, each after its operands.
    pub values: Vec<Value>,
    /// The peers.
    pub links: Vec<Link>,
    rank: usize,
}

fn list(messages: &mut Vec<(usize, Vec<usize>)>, step: usize, value: usize) {
    match messages.last_mut() {
        Some((last, values)) if *last == step => values.push(value),
        _ => messages.push((step, vec![value])),
    }
}

impl Relay {
    /// The plan of `rank`, from a schedule that is verified or built in, or from its part of one.
    ///
    /// # Panics
    /// If the rank reads a slot that nothing has written, which the verifier rules out.
    pub fn lower(schedule: &Schedule, rank: usize) -> Self {
        let Schedule { collective, chunks, .. } = *schedule;
        let mut relay = Self { collective, chunks, values: Vec::new(), links: Vec::new(), rank };
        let mut held = FxHashMap::<Slot, usize>::default();
        let mut links = BTreeMap::<usize, Link>::new();
        let me = rank as u32;
        for (step, transfers) in schedule.steps.iter().map(|step| &step.transfers).enumerate() {
            let mut arrivals = Vec::new();
            for transfer in transfers.iter().filter(|transfer| transfer.from == me || transfer.to == me) {
                let value = match transfer.src {
                    _ if transfer.from != me => relay.push(Origin::Arrival),
                    Slot::Input(slot) => {
                        *held.entry(transfer.src).or_insert_with(|| relay.push(Origin::Input(slot as usize)))
                    }
                    slot => held[&slot],
                };
                if transfer.to != me {
                    relay.values[value].readers += 1;
                    list(&mut links.entry(transfer.to as usize).or_default().sends, step, value);
                    continue;
                }
                if transfer.from != me {
                    list(&mut links.entry(transfer.from as usize).or_default().receives, step, value);
                }
                arrivals.push((transfer.dst, transfer.action, value));
            }
            arrivals.sort_by_key(|&(slot, ..)| slot);
            for group in arrivals.chunk_by(|a, b| a.0 == b.0) {
                let kept =
                    group.iter().all(|&(_, action, _)| action == Action::Add).then(|| held[&group[0].0]);
                let operands: Vec<_> = group.iter().map(|&(.., value)| value).chain(kept).collect();
                held.insert(
                    group[0].0,
                    if let [only] = operands[..] { only } else { relay.push(Origin::Sum(operands)) },
                );
            }
        }

        for (&slot, &value) in &held {
            match slot {
                Slot::Output(slot) => relay.values[value].output = Some(slot as usize),
                Slot::Input(slot) => {
                    let block = collective.alias(rank, slot as usize / chunks);
                    let result = block
                        .map(|block| held[&Slot::Output((block * chunks + slot as usize % chunks) as u32)]);
                    if let Some(result) = result.filter(|&result| result != value) {
                        (relay.values[value].alias, relay.values[result].alias) = (Some(result), Some(value));
                    }
                }
                Slot::Scratch(_) => {}
            }
        }
        // Each rank starts with its next neighbour, so that no link is everybody's first.
        relay.links = links.into_iter().map(|(peer, link)| Link { peer, ..link }).collect();
        relay.links.sort_by_key(|link| link.peer.wrapping_sub(rank));
        relay
    }

    fn push(&mut self, origin: Origin) -> usize {
        let id = self.values.len();
        if let Origin::Sum(operands) = &origin {
            for &operand in operands {
                self.values[operand].readers += 1;
                self.values[operand].sums.push(id);
            }
        }
        self.values.push(Value { origin, output: None, sums: Vec::new(), readers: 0, alias: None });
        id
    }

    /// The elements of the rank's input or output that a slot covers.
    pub fn range(&self, cut: &Cut, area: Area, slot: usize) -> Range<usize> {
        let (block, chunk) = (slot / self.chunks, (slot % self.chunks) as u32);
        let block_id =
            if area == Area::Input { Collective::input_block_id } else { Collective::output_block_id };
        let within = cut.range(Piece { block_id: block_id(self.collective, self.rank, block) as u32, chunk });
        let before = cut.counts.before(self.collective, self.rank, area, block);
        before + within.start..before + within.end
    }
}

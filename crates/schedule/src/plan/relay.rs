//! Plans for ranks that can only pass messages.
//!
//! A [`Relay`] is made from one rank's part of a schedule alone, so it stays cheap at thousands of
//! ranks. What the part does not tell, namely the length of a passing chunk and who has contributed
//! to it, travels with each message.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Area, Cut, Half, Piece, Shelf};
use crate::{Action, Collective, Schedule, Slot, Step, Verified};

/// Where a value comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    /// A slot of the input.
    Input(usize),
    /// A place on the shelf.
    Shelf(usize),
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
    /// The place on the shelf in which it ends.
    pub kept: Option<usize>,
    /// The sums that it is an operand of.
    pub sums: Vec<usize>,
    /// How many sums and sends read it.
    pub readers: usize,
    /// In an in-place call, the result that takes this input's memory, or the other way round.
    pub alias: Option<usize>,
}

impl Value {
    /// Whether it ends in the output or on the shelf.
    pub fn is_stored(&self) -> bool {
        self.output.is_some() || self.kept.is_some()
    }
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
    /// What an early half ends with, or a late half starts from.
    pub shelf: Shelf,
    rank: usize,
}

/// The value in each slot.
type Held = FxHashMap<Slot, usize>;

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
        let (mut relay, mut held) = (Self::empty(schedule, rank, Shelf::default()), Held::default());
        relay.follow(&schedule.steps, &mut held);
        relay.mark_results(&held);
        relay
    }

    /// The same for one half of an allreduce with an arrival.
    pub fn lower_half(schedule: &Verified, rank: usize, half: Half) -> Self {
        let shelf = schedule.shelf(rank);
        let (mut relay, mut held) = (Self::empty(schedule, rank, shelf.clone()), Held::default());
        let (early, late) = schedule.steps.split_at(schedule.late.as_ref().map_or(0, |late| late.step));
        if half == Half::Early {
            relay.follow(early, &mut held);
            for (index, kept) in shelf.0.iter().enumerate() {
                let value = relay.read(kept.slots[0], &mut held);
                relay.values[value].kept = Some(index);
            }
        } else {
            for (index, kept) in shelf.0.iter().enumerate() {
                let value = relay.push(Origin::Shelf(index));
                held.extend(kept.slots.iter().map(|&slot| (slot, value)));
            }
            relay.follow(late, &mut held);
            relay.mark_results(&held);
        }
        relay
    }

    fn empty(schedule: &Schedule, rank: usize, shelf: Shelf) -> Self {
        Self {
            collective: schedule.collective,
            chunks: schedule.chunks,
            values: Vec::new(),
            links: Vec::new(),
            shelf,
            rank,
        }
    }

    fn read(&mut self, slot: Slot, held: &mut Held) -> usize {
        match slot {
            Slot::Input(index) => {
                *held.entry(slot).or_insert_with(|| self.push(Origin::Input(index as usize)))
            }
            _ => held[&slot],
        }
    }

    fn follow(&mut self, steps: &[Step], held: &mut Held) {
        let mut links = BTreeMap::<usize, Link>::new();
        let me = self.rank as u32;
        for (step, transfers) in steps.iter().map(|step| &step.transfers).enumerate() {
            let mut arrivals = Vec::new();
            for transfer in transfers.iter().filter(|transfer| transfer.from == me || transfer.to == me) {
                let value = if transfer.from == me {
                    self.read(transfer.src, held)
                } else {
                    self.push(Origin::Arrival)
                };
                if transfer.to != me {
                    self.values[value].readers += 1;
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
                    if let [only] = operands[..] { only } else { self.push(Origin::Sum(operands)) },
                );
            }
        }

        // Each rank starts with its next neighbour, so that no link is everybody's first.
        self.links = links.into_iter().map(|(peer, link)| Link { peer, ..link }).collect();
        self.links.sort_by_key(|link| link.peer.wrapping_sub(self.rank));
    }

    fn mark_results(&mut self, held: &Held) {
        for (&slot, &value) in held {
            match (slot, &self.values[value].origin) {
                (Slot::Output(slot), _) => self.values[value].output = Some(slot as usize),
                (Slot::Input(_), &Origin::Input(slot)) => {
                    let (block, chunk) =
                        (self.collective.alias(self.rank, slot / self.chunks), slot % self.chunks);
                    let result = block.map(|block| held[&Slot::Output((block * self.chunks + chunk) as u32)]);
                    if let Some(result) = result.filter(|&result| result != value) {
                        (self.values[value].alias, self.values[result].alias) = (Some(result), Some(value));
                    }
                }
                _ => {}
            }
        }
    }

    fn push(&mut self, origin: Origin) -> usize {
        let id = self.values.len();
        if let Origin::Sum(operands) = &origin {
            for &operand in operands {
                self.values[operand].readers += 1;
                self.values[operand].sums.push(id);
            }
        }
        self.values.push(Value {
            origin,
            output: None,
            kept: None,
            sums: Vec::new(),
            readers: 0,
            alias: None,
        });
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

//! Plans for ranks that can only send and receive in groups, as with NCCL. Each step of the schedule
//! becomes one group of messages, followed by folds in the rank's own memory.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::lower::Lowering;
use super::{Access, Area, Fold, Piece, Place};
use crate::Verified;
use crate::flow::ValueId;

/// A chunk that is sent or received. Both ends list the messages between them in the same order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Message {
    /// The other end.
    pub peer: u32,
    /// The part of the data.
    pub piece: Piece,
    /// Where it is on this rank.
    pub place: Place,
}

/// One rank's work in one step. No fold touches what another of the round writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Round {
    /// The step of the schedule, or `None` for setting aside inputs that an in-place call overwrites too soon.
    pub step: Option<u32>,
    /// What leaves.
    pub sends: Vec<Message>,
    /// What comes at the same time.
    pub receives: Vec<Message>,
    /// What is done when all that has ended.
    pub folds: Vec<Fold>,
}

/// All ranks' work for a schedule, for any size and type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exchange {
    /// For each rank, the rounds in which it has work.
    pub rounds: Vec<Vec<Round>>,
    /// The stage slots of the rank that needs the most.
    pub slots: usize,
}

/// One rank's rounds, and for each of its slots the last step that uses it.
#[derive(Default, Clone)]
struct Ledger {
    rounds: BTreeMap<Option<u32>, Round>,
    busy_until: Vec<u32>,
}

impl Ledger {
    fn round(&mut self, step: Option<u32>) -> &mut Round {
        self.rounds.entry(step).or_insert_with(|| Round { step, ..Round::default() })
    }

    fn slot(&mut self, rank: u32, partial: bool, [from, until]: [u32; 2]) -> Place {
        let index = self.busy_until.iter().position(|&last| last < from).unwrap_or(self.busy_until.len());
        self.busy_until.resize(self.busy_until.len().max(index + 1), 0);
        self.busy_until[index] = until;
        Place { rank, area: Area::Stage, index: index as u32, partial }
    }
}

struct Planner<'a> {
    lowering: Lowering<'a>,
    ledgers: Vec<Ledger>,
    readers: Vec<Vec<ValueId>>,
    /// Where each value is read from.
    homes: FxHashMap<ValueId, Place>,
    /// For a result, the last step that reads the input whose memory it takes.
    input_read_until: FxHashMap<ValueId, u32>,
}

impl Exchange {
    /// The messages are the same whether in place or not, so each rank may choose for itself.
    pub fn lower(schedule: &Verified, in_place: bool) -> Self {
        let lowering = Lowering::new(schedule, &schedule.flow, Access::Read, in_place);
        let mut made: Vec<_> = lowering.ids().filter(|&id| lowering.is_needed(id)).collect();
        let mut readers = vec![Vec::new(); schedule.flow.values.len()];
        for &id in &made {
            lowering.operands(id).iter().for_each(|&operand| readers[operand as usize].push(id));
        }
        made.sort_by_key(|&id| (lowering.input_place(id).is_none(), lowering.value(id).step));
        let ledgers = vec![Ledger::default(); schedule.collective.ranks()];
        let (homes, input_read_until) = Default::default();
        let mut planner = Planner { lowering, ledgers, readers, homes, input_read_until };
        for id in made {
            match planner.lowering.input_place(id) {
                Some(place) => planner.place_input(id, place),
                None => planner.make(id),
            }
        }
        Self {
            slots: planner.ledgers.iter().map(|ledger| ledger.busy_until.len()).max().unwrap_or(0),
            rounds: planner.ledgers.into_iter().map(|ledger| ledger.rounds.into_values().collect()).collect(),
        }
    }
}

impl Planner<'_> {
    fn last_read(&self, id: ValueId) -> Option<u32> {
        self.readers[id as usize].iter().map(|&reader| self.lowering.value(reader).step).max()
    }

    fn fold(&mut self, id: ValueId, step: Option<u32>, sources: Vec<Place>, targets: Vec<Place>) {
        let value = self.lowering.value(id);
        let fold =
            Fold { piece: value.piece, sources, targets, contributions: value.contributions, chained: false };
        if !fold.targets.is_empty() {
            self.ledgers[value.rank as usize].round(step).folds.push(fold);
        }
    }

    fn place_input(&mut self, id: ValueId, mut home: Place) {
        let (lowering, rank) = (&self.lowering, home.rank);
        let mut targets: Vec<_> = lowering.output_place(id).into_iter().collect();
        let (input, replaced_by) = (home, lowering.fate(id).replaced_by);
        let replaced_by = replaced_by.filter(|&result| lowering.operands(result) != [id]);
        if let Some((result, last)) = replaced_by.zip(self.last_read(id)) {
            let step = lowering.value(result).step;
            // What a step sends has left before its folds begin.
            let in_time = |&reader: &ValueId| {
                let value = lowering.value(reader);
                value.step < step || value.step == step && (reader == result || value.rank != rank)
            };
            if self.readers[id as usize].iter().all(in_time) {
                self.input_read_until.insert(result, last);
            } else {
                home = self.ledgers[rank as usize].slot(rank, false, [0, last]);
                targets.push(home);
            }
        }
        self.fold(id, None, vec![input], targets);
        self.homes.insert(id, home);
    }

    fn make(&mut self, id: ValueId) {
        let (value, operands) = (self.lowering.value(id), self.lowering.operands(id));
        let (rank, step, piece, partial) =
            (value.rank, value.step, value.piece, self.lowering.fate(id).partial);
        let output = self.lowering.output_place(id);
        let kept_until = self.last_read(id).filter(|_| partial || output.is_none());
        let slot = kept_until.map(|last| self.ledgers[rank as usize].slot(rank, partial, [step, last]));
        let targets: Vec<_> = slot.into_iter().chain(output).collect();
        self.homes.insert(id, targets[0]);

        let is_free = slot.is_some() || self.input_read_until.get(&id).is_none_or(|&last| last < step);
        let mut sources = Vec::new();
        for operand in operands {
            let from = self.homes[operand];
            let at = match targets[0] {
                _ if from.rank == rank => from,
                home if operands.len() == 1 && home.partial == from.partial && is_free => home,
                _ => self.ledgers[rank as usize].slot(rank, from.partial, [step, step]),
            };
            if from.rank != rank {
                let [send, receive] =
                    [(rank, from), (from.rank, at)].map(|(peer, place)| Message { peer, piece, place });
                self.ledgers[from.rank as usize].round(Some(step)).sends.push(send);
                self.ledgers[rank as usize].round(Some(step)).receives.push(receive);
            }
            sources.push(at);
        }
        let targets = targets.into_iter().filter(|&target| sources != [target]).collect();
        self.fold(id, Some(step), sources, targets);
    }
}

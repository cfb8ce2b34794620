//! The verifier runs a schedule on symbols instead of numbers.
//!
//! A transfer names both of its ends and reads only what earlier steps wrote, so every wait is for
//! an earlier step. The one way to write a deadlock is for ranks to pass on, in a cycle, what they
//! only receive in the same step; that is rejected here.

use std::hash::{BuildHasher, Hash};
use std::ops::Deref;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::flow::{Flow, Piece, Value, ValueId};
use crate::plan::{Kept, Shelf};
use crate::sums::{SumId, Sums};
use crate::{Action, Error, Flaw, Rejection, Schedule, Slot, Transfer, limits};

/// A schedule that is proven to compute its collective. It dereferences to the schedule.
#[derive(Debug, Clone)]
pub struct Verified<S = Schedule> {
    schedule: S,
    pub(crate) flow: Flow,
    /// By rank, if the schedule has an arrival.
    pub(crate) shelves: Vec<Shelf>,
    same_bits: bool,
    fingerprint: u64,
}

impl<S> Verified<S> {
    /// Whether ranks that get the same result add it in the same order, and so get the same bits.
    pub fn same_bits(&self) -> bool {
        self.same_bits
    }

    /// A hash of all but the name, by which ranks check that they run the same schedule.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Gives up the proof, so that the schedule can be changed.
    pub fn into_inner(self) -> S {
        self.schedule
    }
}

impl<S> Deref for Verified<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.schedule
    }
}

impl Schedule {
    /// Proves that every output holds each of its contributions exactly once, that nothing reads
    /// an unwritten slot, that nothing deadlocks, and that nothing before an arrival involves a late rank.
    pub fn verify(self) -> Result<Verified, Error> {
        Error::check_range("chunks", self.chunks, limits::CHUNKS)?;
        Error::check_range("steps", self.steps.len(), limits::STEPS)?;
        Error::check_range("transfers", self.transfer_count().max(1), limits::TRANSFERS)?;
        let mut run = SymbolicRun::new(&self)?;
        for (step, transfers) in self.steps.iter().enumerate() {
            run.step(step, &transfers.transfers)?;
        }
        let same_bits = run.check_outputs()?;
        let (shelves, flow) = (run.shelves(), run.flow);
        let fingerprint = hash((self.collective, self.chunks, &self.steps, &self.late));
        Ok(Verified { schedule: self, flow, shelves, same_bits, fingerprint })
    }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// A slot of a rank.
type Site = (u32, Slot);

fn reject((rank, slot): Site, step: usize, flaw: Flaw) -> Error {
    Rejection { rank: rank as usize, step, slot, flaw }.into()
}

struct SymbolicRun<'a> {
    schedule: &'a Schedule,
    flow: Flow,
    sums: Sums,
    /// The sum that each value of the flow stands for.
    sum_of: Vec<SumId>,
    /// What each slot holds, and the step that wrote it.
    held: FxHashMap<Site, (ValueId, u32)>,
    /// For each rank, whether it is late. Empty if none is.
    is_late: Vec<bool>,
    arrival: usize,
    /// What early ranks use after the arrival, and have had from before.
    kept: Vec<(ValueId, Slot)>,
}

impl<'a> SymbolicRun<'a> {
    fn new(schedule: &'a Schedule) -> Result<Self, Error> {
        let (ranks, steps) = (schedule.collective.ranks(), schedule.steps.len());
        let (is_late, arrival) = match &schedule.late {
            None => (Vec::new(), 0),
            Some(late) if late.step >= steps => {
                return Err(Error::Invalid(format!(
                    "the late ranks arrive at step {}, but the last is {}",
                    late.step,
                    steps - 1
                )));
            }
            Some(late) => (schedule.collective.mark_late(&late.ranks)?, late.step),
        };
        let (flow, sum_of, kept) = Default::default();
        let held = FxHashMap::with_capacity_and_hasher(schedule.transfer_count().min(1 << 20), FxBuildHasher);
        Ok(Self { schedule, flow, sums: Sums::new(ranks), sum_of, held, is_late, arrival, kept })
    }

    fn step(&mut self, step: usize, transfers: &[Transfer]) -> Result<(), Error> {
        let mut arrivals = Vec::with_capacity(transfers.len());
        for transfer in transfers {
            let (source, target) = ((transfer.from, transfer.src), (transfer.to, transfer.dst));
            for site in [source, target] {
                self.check_exists(site, step).map_err(|flaw| reject(site, step, flaw))?;
            }
            if matches!(transfer.dst, Slot::Input(_)) {
                return Err(reject(target, step, Flaw::WritesInput));
            }
            let Some(value) = self.read(source) else {
                return Err(reject(source, step, self.why_unwritten(source, transfers)));
            };
            self.note_use(source, step);
            arrivals.push((target, transfer.action, value));
        }
        arrivals.sort_by_key(|&(target, ..)| target);
        let mut operands = Vec::new();
        for group in arrivals.chunk_by(|a, b| a.0 == b.0) {
            let target = group[0].0;
            operands.clear();
            operands.extend(group.iter().map(|&(.., value)| value));
            let value = self
                .surviving_value(target, group.iter().map(|&(_, action, _)| action))
                .and_then(|survivor| {
                    survivor.inspect(|_| self.note_use(target, step));
                    operands.extend(survivor);
                    self.combine(target.0, step, &mut operands)
                })
                .map_err(|flaw| reject(target, step, flaw))?;
            self.held.insert(target, (value, step as u32));
            Error::check_range("runs of ranks in sums", self.sums.run_count().max(1), limits::RANK_RUNS)?;
        }
        Ok(())
    }

    fn note_use(&mut self, site @ (rank, slot): Site, step: usize) {
        if step >= self.arrival && self.is_late.get(rank as usize) == Some(&false) {
            let (value, written) = self.held[&site];
            if matches!(slot, Slot::Input(_)) || (written as usize) < self.arrival {
                self.kept.push((value, slot));
            }
        }
    }

    fn shelves(&mut self) -> Vec<Shelf> {
        let mut shelves = vec![Shelf::default(); self.is_late.len()];
        self.kept.sort_unstable_by_key(|&(value, slot)| {
            (self.flow.values[value as usize].contributions == 1, value, slot)
        });
        self.kept.dedup();
        for uses in self.kept.chunk_by(|a, b| a.0 == b.0) {
            let (value, slots) = (uses[0].0, uses.iter().map(|&(_, slot)| slot).collect());
            let Value { rank, piece, contributions, .. } = self.flow.values[value as usize];
            let lowest = self.sums.lowest_rank(self.sum(value));
            shelves[rank as usize].0.push(Kept { chunk: piece.chunk, contributions, lowest, value, slots });
        }
        shelves
    }

    fn check_exists(&self, (rank, slot): Site, step: usize) -> Result<(), Flaw> {
        let Schedule { collective, chunks, scratch, .. } = *self.schedule;
        let rank = rank as usize;
        if rank >= collective.ranks() {
            return Err(Flaw::NoSuchRank);
        }
        if step < self.arrival && self.is_late[rank] {
            return Err(Flaw::Absent(self.arrival));
        }
        let slots = match slot {
            Slot::Input(_) => collective.input_blocks(rank) * chunks,
            Slot::Output(_) => collective.output_blocks(rank) * chunks,
            Slot::Scratch(_) => scratch,
        };
        if slot.index() < slots { Ok(()) } else { Err(Flaw::NoSuchSlot(slots)) }
    }

    /// Inputs become values when first read, so that memory follows the transfers, not the header.
    fn read(&mut self, site @ (rank, slot): Site) -> Option<ValueId> {
        if let Some(&(value, _)) = self.held.get(&site) {
            return Some(value);
        }
        let Slot::Input(index) = slot else { return None };
        let chunks = self.schedule.chunks as u32;
        let block_id = self.schedule.collective.input_block_id(rank as usize, (index / chunks) as usize);
        let piece = Piece { block_id: block_id as u32, chunk: index % chunks };
        let origin = self.schedule.collective.origin(rank as usize, (index / chunks) as usize);
        let value = self.push(rank, 0, piece, origin as SumId, &[]);
        self.flow.values[value as usize].input_block = Some(index / chunks);
        self.held.insert(site, (value, 0));
        Some(value)
    }

    /// Follows the transfers of this step that would fill an empty slot, looking for a cycle.
    fn why_unwritten(&self, start: Site, transfers: &[Transfer]) -> Flaw {
        let mut filled_from: FxHashMap<Site, Site> = transfers
            .iter()
            .map(|transfer| ((transfer.to, transfer.dst), (transfer.from, transfer.src)))
            .filter(|(_, source)| !matches!(source.1, Slot::Input(_)) && !self.held.contains_key(source))
            .collect();
        let mut path = vec![start];
        while let Some(next) = filled_from.remove(&path[path.len() - 1]) {
            path.push(next);
        }
        let last = path.pop();
        let mut cycle: Vec<_> =
            path.iter().skip_while(|&&site| Some(site) != last).map(|site| site.0 as usize).collect();
        cycle.sort_unstable();
        cycle.dedup();
        if cycle.len() > 1 { Flaw::Deadlock(cycle) } else { Flaw::Unwritten }
    }

    /// The old value of `target`, if these actions add to it rather than replace it.
    fn surviving_value(
        &self,
        target: Site,
        actions: impl Iterator<Item = Action>,
    ) -> Result<Option<ValueId>, Flaw> {
        let old = self.held.get(&target).map(|&(value, _)| value);
        let mut replacing = actions.filter(|&action| action != Action::Add);
        match (replacing.next(), replacing.next(), old) {
            (_, Some(_), _) => Err(Flaw::Race),
            (Some(Action::Copy), _, Some(_)) => Err(Flaw::Occupied),
            (Some(_), ..) => Ok(None),
            (None, _, None) => Err(Flaw::Unwritten),
            (None, _, old) => Ok(old),
        }
    }

    fn combine(&mut self, rank: u32, step: usize, operands: &mut [ValueId]) -> Result<ValueId, Flaw> {
        let first = &self.flow.values[operands[0] as usize];
        let piece = first.piece;
        if let [only] = *operands {
            let local = first.rank == rank;
            return Ok(if local { only } else { self.push(rank, step, piece, self.sum(only), operands) });
        }
        let kind = self.schedule.collective.kind();
        if !kind.combines() {
            return Err(Flaw::AddsWithoutOperator(kind));
        }
        // The last operand is the slot's old value, if it has one: that is what a reader expects there.
        let expected = self.flow.values[operands[operands.len() - 1] as usize].piece;
        operands.iter().try_for_each(|&operand| self.check_piece(operand, expected))?;
        operands.sort_unstable_by_key(|&operand| self.sums.lowest_rank(self.sum(operand)));
        let terms: smallvec::SmallVec<[SumId; 8]> =
            operands.iter().map(|&operand| self.sum(operand)).collect();
        let sum = self.sums.add(&terms).map_err(Flaw::AddedTwice)?;
        Ok(self.push(rank, step, piece, sum, operands))
    }

    fn check_piece(&self, value: ValueId, expected: Piece) -> Result<(), Flaw> {
        let found = self.flow.values[value as usize].piece;
        if found == expected {
            return Ok(());
        }
        let name =
            |piece: Piece| self.schedule.collective.describe(piece.block_id as usize, piece.chunk as usize);
        Err(Flaw::WrongData { expected: name(expected), found: name(found) })
    }

    fn sum(&self, value: ValueId) -> SumId {
        self.sum_of[value as usize]
    }

    fn push(&mut self, rank: u32, step: usize, piece: Piece, sum: SumId, operands: &[ValueId]) -> ValueId {
        let contributions = self.sums.runs(sum).iter().map(|run| run.end - run.start).sum();
        let start = self.flow.operands.len() as u32;
        self.flow.operands.extend(operands);
        self.flow.values.push(Value {
            rank,
            step: step as u32,
            piece,
            contributions,
            input_block: None,
            kept: None,
            chained: false,
            output_block: None,
            operands: start..self.flow.operands.len() as u32,
        });
        self.sum_of.push(sum);
        (self.flow.values.len() - 1) as ValueId
    }

    /// Marks the results in the flow, and says whether equal results have equal bits.
    fn check_outputs(&mut self) -> Result<bool, Error> {
        let Schedule { collective, chunks, .. } = *self.schedule;
        let mut order_of_result = FxHashMap::default();
        let mut same_bits = true;
        for rank in 0..collective.ranks() {
            for index in 0..collective.output_blocks(rank) * chunks {
                let site = (rank as u32, Slot::Output(index as u32));
                let Some(&(value, step)) = self.held.get(&site) else {
                    return Err(reject(site, self.schedule.steps.len() - 1, Flaw::NoResult));
                };
                let block = index / chunks;
                let block_id = collective.output_block_id(rank, block) as u32;
                let piece = Piece { block_id, chunk: (index % chunks) as u32 };
                let contributors = collective.contributors(rank, block);
                self.check_piece(value, piece)
                    .and_then(|()| self.check_contributors(value, contributors.clone()))
                    .map_err(|flaw| reject(site, step as usize, flaw))?;
                self.flow.values[value as usize].output_block = Some(block as u32);
                if contributors.len() > 1 {
                    let (sum, ranks) = (self.sum(value), hash(self.sums.runs(self.sum(value))));
                    same_bits &= *order_of_result.entry((piece, ranks)).or_insert(sum) == sum;
                }
            }
        }
        Ok(same_bits)
    }

    fn check_contributors(
        &self,
        value: ValueId,
        expected: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Result<(), Flaw> {
        let sum = self.sum(value);
        let ends = [expected.clone().next(), expected.clone().nth(expected.len() - 1)];
        if matches!(self.sums.runs(sum), [run] if run.len() == expected.len() && ends == [run.start, run.end - 1].map(|end| Some(end as usize)))
        {
            return Ok(());
        }
        let (present, expected): (Vec<_>, Vec<_>) = (self.sums.ranks(sum).collect(), expected.collect());
        match present.iter().find(|rank| expected.binary_search(rank).is_err()) {
            Some(&stranger) => Err(Flaw::Includes(stranger)),
            None if present == expected => Ok(()),
            None => Err(Flaw::Lacks(
                expected.into_iter().filter(|rank| present.binary_search(rank).is_err()).collect(),
            )),
        }
    }
}

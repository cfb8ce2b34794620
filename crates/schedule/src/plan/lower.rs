//! From the graph of values to one rank's tasks. Every rank makes the same decisions about every
//! value, which is how a reader knows where a writer puts it.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Access, Area, Fold, LANE_SLOTS, Milestone, Place, Plan, Shelf, Task};
use crate::Verified;
use crate::flow::{Flow, Value, ValueId};

/// The mark of a rank that has copied to its stage the inputs that are read from there.
const INPUTS_STAGED: u32 = 1;

fn mark_after(step: u32) -> u32 {
    step + 2
}

/// What lowering decides about one value.
#[derive(Default, Clone)]
pub(super) struct Fate {
    /// The values made from it that some output needs.
    readers: u32,
    /// Whether it is a sum to which more is added.
    pub partial: bool,
    /// Whether the rank that holds its operand writes it.
    pushed: bool,
    /// For an input of an in-place call, the result that takes its memory.
    pub replaced_by: Option<ValueId>,
    /// Who reads it where it is not in a caller's buffer.
    audience: Audience,
    /// Its slot in its rank's stage or, if `lane_to` is set, in the lane to that rank.
    slot: u32,
    lane_to: Option<u32>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Audience {
    #[default]
    Nobody,
    Only(u32),
    Several,
}

pub(super) struct Lowering<'a> {
    flow: &'a Flow,
    access: Access,
    fates: Vec<Fate>,
    /// For each rank, the mark from which its buffers and staged inputs may be used.
    ready_marks: Vec<u32>,
    stage_slots: Vec<u32>,
    /// The slots in use in the lane from one rank to another.
    lane_slots: FxHashMap<(u32, u32), u32>,
}

/// One rank's work in one step.
#[derive(Default)]
struct Round {
    /// Copies within the rank, which are done first because they need no peer.
    own_copies: Vec<Fold>,
    folds: Vec<Fold>,
    waits: BTreeMap<u32, u32>,
}

impl Plan {
    /// The plan of `rank`. All ranks must pass the same `access` and `in_place`; a plan that is
    /// made for in-place calls serves out-of-place ones too.
    pub fn lower(schedule: &Verified, rank: usize, access: Access, in_place: bool) -> Self {
        Self::of_flow(schedule, &schedule.flow, rank, access, in_place)
    }

    /// The same for the late [`Half`](super::Half) of an allreduce with an arrival.
    pub fn lower_late_half(schedule: &Verified, rank: usize, access: Access, in_place: bool) -> Self {
        let mut flow = schedule.flow.clone();
        for (index, kept) in schedule.shelves.iter().flat_map(|shelf| (0..).zip(&shelf.0)) {
            let value = &mut flow.values[kept.value as usize];
            (value.kept, value.input_block, value.operands) = (Some(index), Some(0), 0..0);
        }
        flow.join_chains();
        Self { shelf: schedule.shelf(rank), ..Self::of_flow(schedule, &flow, rank, access, in_place) }
    }

    /// The early half, which ends with the shelves filled. It writes no buffer, so it serves in-place calls too.
    pub fn lower_early_half(schedule: &Verified, rank: usize) -> Self {
        let mut flow = schedule.flow.clone();
        flow.values.iter_mut().for_each(|value| value.output_block = None);
        for (index, kept) in schedule.shelves.iter().flat_map(|shelf| (0..).zip(&shelf.0)) {
            let value = match flow.values[kept.value as usize].input_block {
                Some(_) => flow.push_copy(kept.value),
                None => &mut flow.values[kept.value as usize],
            };
            (value.kept, value.output_block) = (Some(index), Some(0));
        }
        Self {
            shelf: schedule.shelf(rank),
            ..Self::of_flow(schedule, &flow, rank, Access::ReadInputs, false)
        }
    }

    fn of_flow(schedule: &Verified, flow: &Flow, rank: usize, access: Access, in_place: bool) -> Self {
        let lowering = Lowering::new(schedule, flow, access, in_place);
        let lanes = &lowering.lane_slots;
        let mut written = lowering.stage_slots.clone();
        lanes.iter().for_each(|(&(from, _), slots)| written[from as usize] += slots);
        let ranks = 0..schedule.collective.ranks() as u32;
        Self {
            collective: schedule.collective,
            chunks: schedule.chunks,
            stage_slots: lowering.stage_slots.iter().copied().max().unwrap_or(0) as usize,
            lane_slots: lanes.values().copied().max().unwrap_or(0) as usize,
            written_slots: written.into_iter().max().unwrap_or(0) as usize,
            partners: ranks.filter(|&peer| lanes.contains_key(&(rank as u32, peer))).collect(),
            stages_partials: lowering.fates.iter().any(|fate| fate.partial),
            shelf: Shelf::default(),
            tasks: lowering.tasks(rank as u32),
        }
    }
}

impl<'a> Lowering<'a> {
    pub fn new(schedule: &Verified, flow: &'a Flow, access: Access, in_place: bool) -> Self {
        let ranks = schedule.collective.ranks();
        let mut lowering = Self {
            flow,
            access,
            fates: vec![Fate::default(); flow.values.len()],
            ready_marks: vec![0; ranks],
            stage_slots: vec![0; ranks],
            lane_slots: FxHashMap::default(),
        };
        lowering.count_readers();
        if in_place {
            lowering.find_replaced_inputs(schedule);
        }
        lowering.choose_pushes();
        lowering.find_audiences();
        lowering.assign_slots();
        lowering
    }

    pub fn value(&self, id: ValueId) -> &'a Value {
        &self.flow.values[id as usize]
    }

    pub fn fate(&self, id: ValueId) -> &Fate {
        &self.fates[id as usize]
    }

    pub fn ids(&self) -> std::ops::Range<ValueId> {
        0..self.flow.values.len() as ValueId
    }

    pub fn operands(&self, id: ValueId) -> &'a [ValueId] {
        self.flow.operands(self.value(id))
    }

    pub fn is_needed(&self, id: ValueId) -> bool {
        self.fate(id).readers > 0 || self.value(id).output_block.is_some()
    }

    fn count_readers(&mut self) {
        for id in self.ids().rev() {
            if self.is_needed(id) {
                let adds_more =
                    self.operands(id).len() > 1 || self.fate(id).partial || self.value(id).kept.is_some();
                for &operand in self.operands(id) {
                    let is_sum = self.value(operand).contributions > 1;
                    let fate = &mut self.fates[operand as usize];
                    fate.readers += 1;
                    fate.partial |= adds_more && is_sum;
                }
            }
        }
    }

    fn find_replaced_inputs(&mut self, schedule: &Verified) {
        let results: FxHashMap<_, _> = (self.ids().zip(&self.flow.values))
            .filter_map(|(id, value)| Some(((value.rank, value.output_block?, value.piece.chunk), id)))
            .collect();
        for (id, value) in self.ids().zip(&self.flow.values) {
            let alias = value
                .input_block
                .filter(|_| value.kept.is_none())
                .and_then(|block| schedule.collective.alias(value.rank as usize, block as usize));
            let result = alias.map(|block| results[&(value.rank, block as u32, value.piece.chunk)]);
            self.fates[id as usize].replaced_by = result.filter(|&result| result != id);
        }
    }

    /// A copy that ends in an output can be one more target of the fold that makes its operand.
    /// Pushes do not chain, so data still takes the route that the schedule gives it.
    fn choose_pushes(&mut self) {
        for id in self.ids() {
            let (value, &[operand]) = (self.value(id), self.operands(id)) else { continue };
            let allowed =
                self.access == Access::WriteFirst || self.access == Access::ReadWrite && value.step > 0;
            self.fates[id as usize].pushed = allowed
                && value.output_block.is_some()
                && !self.fate(id).partial
                && !self.fate(operand).pushed;
        }
    }

    /// The rank that makes a value, and the step in which it does.
    fn maker(&self, id: ValueId) -> (u32, u32) {
        let value = self.value(if self.fate(id).pushed { self.operands(id)[0] } else { id });
        (value.rank, value.step)
    }

    /// Where `reader` finds its operand `id` in a caller's buffer, if it may read it there.
    fn buffer_place(&self, id: ValueId, reader: ValueId) -> Option<Place> {
        let (value, fate) = (self.value(id), self.fate(id));
        let reachable = self.maker(reader).0 == value.rank
            || match self.access {
                Access::Staged | Access::Traded => false,
                _ if value.kept.is_some() => false,
                Access::ReadInputs => value.input_block.is_some(),
                _ => true,
            };
        if let Some(place) = self.input_place(id) {
            // A result that is made from an input by way of its only reader comes after that reader.
            let intact = fate.replaced_by.is_none_or(|result| {
                result == reader || fate.readers == 1 && self.value(result).piece == value.piece
            });
            return (intact && reachable).then_some(place);
        }

        self.output_place(id).filter(|_| reachable && !fate.partial)
    }

    pub fn input_place(&self, id: ValueId) -> Option<Place> {
        let value = self.value(id);
        let (area, index) =
            value.kept.map_or((Area::Input, value.input_block?), |index| (Area::Shelf, index));
        Some(Place { rank: value.rank, area, index, partial: value.contributions > 1 })
    }

    /// Where `viewer` finds a value that is in a stage or a lane.
    fn stage_place(&self, id: ValueId, viewer: u32) -> Option<Place> {
        let (holder, fate) = (self.value(id).rank, self.fate(id));
        let (rank, area) = match fate.lane_to {
            None => (holder, Area::Stage),
            Some(reader) if viewer == holder => (reader, Area::LaneTo),
            Some(_) => (holder, Area::LaneFrom),
        };
        (fate.audience != Audience::Nobody).then_some(Place {
            rank,
            area,
            index: fate.slot,
            partial: fate.partial,
        })
    }

    pub fn output_place(&self, id: ValueId) -> Option<Place> {
        let value = self.value(id);
        let (area, index) =
            value.kept.map_or((Area::Output, value.output_block?), |index| (Area::Shelf, index));
        Some(Place { rank: value.rank, area, index, partial: area == Area::Shelf && value.contributions > 1 })
    }

    fn find_audiences(&mut self) {
        for reader in self.ids() {
            for &id in self.operands(reader) {
                let fused = self.fate(reader).pushed && self.value(id).input_block.is_none();
                if self.is_needed(reader) && !fused && self.buffer_place(id, reader).is_none() {
                    let only = Audience::Only(self.maker(reader).0);
                    let audience = &mut self.fates[id as usize].audience;
                    *audience =
                        if [Audience::Nobody, only].contains(audience) { only } else { Audience::Several };
                }
            }
        }
    }

    fn assign_slots(&mut self) {
        let link = |value: &Value, fate: &Fate| match fate.audience {
            Audience::Only(reader) if reader != value.rank && self.access == Access::Traded => {
                Some((value.rank, reader))
            }
            _ => None,
        };
        let links: FxHashSet<_> =
            self.flow.values.iter().zip(&self.fates).filter_map(|(value, fate)| link(value, fate)).collect();
        for (value, fate) in
            self.flow.values.iter().zip(&mut self.fates).filter(|(_, fate)| fate.audience != Audience::Nobody)
        {
            let two_way = link(value, fate).filter(|&(from, to)| links.contains(&(to, from)));
            let slots = match two_way.map(|link| (link.1, self.lane_slots.entry(link).or_default())) {
                Some((reader, slots)) if (*slots as usize) < LANE_SLOTS => {
                    fate.lane_to = Some(reader);
                    slots
                }
                _ => &mut self.stage_slots[value.rank as usize],
            };
            fate.slot = *slots;
            *slots += 1;
            if value.input_block.is_some() {
                self.ready_marks[value.rank as usize] = INPUTS_STAGED;
            }
        }
    }

    fn source(&self, id: ValueId, reader: ValueId) -> Place {
        self.buffer_place(id, reader)
            .or(self.stage_place(id, self.maker(reader).0))
            .expect("a value that is read has a place")
    }

    fn ready(&self, rank: u32) -> Milestone {
        Milestone { rank, mark: self.ready_marks[rank as usize] }
    }

    fn available(&self, id: ValueId) -> Milestone {
        if self.value(id).input_block.is_some() {
            return self.ready(self.value(id).rank);
        }
        let (rank, step) = self.maker(id);
        Milestone { rank, mark: mark_after(step) }
    }

    /// Calls `visit` with every fold of every rank that writes an output or a computed value:
    /// the value that it makes, the fold, and what it waits for.
    fn for_each_fold(&self, mut visit: impl FnMut(&Value, Fold, &[Milestone])) {
        let mut pushes = FxHashMap::<ValueId, Vec<ValueId>>::default();
        for id in self.ids().filter(|&id| self.fate(id).pushed) {
            pushes.entry(self.operands(id)[0]).or_default().push(id);
        }
        let mut waits = Vec::new();
        for id in self.ids().filter(|&id| self.is_needed(id)) {
            let value = self.value(id);
            let pushed_to = pushes.get(&id).map_or(&[][..], Vec::as_slice);
            waits.clear();
            let mut targets: Vec<_> = self.output_place(id).into_iter().collect();
            let sources = if self.fate(id).pushed {
                continue;
            } else if let Some(own) = self.input_place(id) {
                vec![pushed_to.first().map_or(own, |&reader| self.source(id, reader))]
            } else {
                targets.extend(self.stage_place(id, value.rank));
                waits.extend(self.operands(id).iter().map(|&operand| self.available(operand)));
                self.operands(id).iter().map(|&operand| self.source(operand, id)).collect()
            };
            targets.extend(pushed_to.iter().filter_map(|&copy| self.output_place(copy)));
            waits.extend(pushed_to.iter().map(|&copy| self.ready(self.value(copy).rank)));
            if !targets.is_empty() {
                visit(
                    value,
                    Fold {
                        piece: value.piece,
                        sources,
                        targets,
                        contributions: value.contributions,
                        chained: value.chained,
                    },
                    &waits,
                );
            }
        }
    }

    fn tasks(&self, me: u32) -> Vec<Task> {
        let mut rounds = BTreeMap::<u32, Round>::new();
        let mut awaited_marks = std::collections::BTreeSet::new();
        // Peers that use this rank's buffers, and the mark at which they have finished with them.
        let mut visitors = BTreeMap::new();
        let raise = |marks: &mut BTreeMap<u32, u32>, Milestone { rank, mark }| {
            let highest = marks.entry(rank).or_insert(mark);
            *highest = mark.max(*highest);
        };

        self.for_each_fold(|value, fold, waits| {
            let done = Milestone { rank: value.rank, mark: mark_after(value.step) };
            let mut hosts = (fold.sources.iter().chain(&fold.targets))
                .filter(|place| place.area.is_buffer() && place.rank != value.rank);
            if value.rank != me {
                awaited_marks.extend(waits.iter().filter(|wait| wait.rank == me).map(|wait| wait.mark));
                if hosts.any(|place| place.rank == me) {
                    raise(&mut visitors, done);
                }
                return;
            }
            if hosts.next().is_some() {
                awaited_marks.insert(done.mark);
            }
            let round = rounds.entry(value.step).or_default();
            waits.iter().filter(|wait| wait.rank != me).for_each(|&wait| raise(&mut round.waits, wait));
            if waits.is_empty() { &mut round.own_copies } else { &mut round.folds }.push(fold);
        });

        let mut tasks: Vec<_> = self.stage_inputs(me).map(Task::Fold).collect();
        tasks.push(Task::Signal(self.ready(me).mark));
        let wait = |marks: BTreeMap<u32, u32>| {
            let milestones: Vec<_> = marks.into_iter().map(|(rank, mark)| Milestone { rank, mark }).collect();
            (!milestones.is_empty()).then_some(Task::Wait(milestones))
        };
        for (step, mut round) in rounds {
            // Each rank starts with its next neighbour, so that no memory is everybody's first stop.
            let peer = |fold: &Fold| {
                if fold.sources[0].rank != me { fold.sources[0].rank } else { fold.targets[0].rank }
            };
            round.folds.sort_by_key(|fold| peer(fold).wrapping_sub(me));
            tasks.extend(round.own_copies.into_iter().map(Task::Fold));
            tasks.extend(wait(round.waits));
            tasks.extend(round.folds.into_iter().map(Task::Fold));
            if awaited_marks.contains(&mark_after(step)) {
                tasks.push(Task::Signal(mark_after(step)));
            }
        }
        tasks.extend(wait(visitors));
        tasks
    }

    fn stage_inputs(&self, me: u32) -> impl Iterator<Item = Fold> {
        self.ids().filter(move |&id| self.value(id).rank == me).filter_map(move |id| {
            let value = self.value(id);
            let source = self.input_place(id)?;
            let targets = vec![self.stage_place(id, me)?];
            Some(Fold {
                piece: value.piece,
                sources: vec![source],
                targets,
                contributions: value.contributions,
                chained: value.chained,
            })
        })
    }
}

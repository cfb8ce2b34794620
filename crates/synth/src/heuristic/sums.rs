//! Schedules for sums that several ranks need.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tutti_schedule::{Algorithm, Move, Schedule};

use super::route::Timetable;
use super::{Pace, spread_steadily, too_long};
use crate::problem::{Cargo, mirror};
use crate::web::{Sum, weave};
use crate::{Model, Problem, Result, Solution};

impl Problem {
    /// An allreduce of one chunk by recursive doubling, where the topology has the links for it.
    pub(super) fn doubling(&self, chunks: usize) -> Option<Solution> {
        let schedule = Algorithm::RecursiveDoubling
            .generate(self.collective)
            .ok()
            .filter(|_| chunks == 1 && self.is_allreduce())?;
        self.solution(schedule, self.model).ok().filter(|solution| solution.rounds == solution.steps)
    }

    /// A scan in which each rank sends its result on to the next. That needs scratch on any rank in between.
    pub(super) fn chain(&self, chunks: usize) -> Result<(Schedule, Model)> {
        let (mut timetable, mut sums, mut moves) =
            (Timetable::new(self.forward(), Pace::Steady), Vec::new(), Vec::new());
        let ranks = self.collective.ranks() as u32;
        for item in 0..chunks as u32 {
            let (mut at, mut terms) = ((0, 0), Vec::new());
            for goal in 0..ranks {
                while let (from, _) = at
                    && from != goal
                {
                    at = timetable.hop(item, at, goal).ok_or_else(too_long)?;
                    let (to, step) = (at.0, at.1 as usize - 1);
                    let message = Sum {
                        item,
                        rank: from,
                        terms: std::mem::replace(&mut terms, vec![Some(sums.len())]),
                        sent: Some((step, to)),
                    };
                    sums.push(message);
                    moves.resize_with(moves.len().max(step + 1), Vec::new);
                    moves[step].push(Move { item, from, to, keeps: true });
                }
                terms.push(None);
                sums.push(Sum { item, rank: goal, terms: terms.clone(), sent: None });
            }
        }
        match (1..ranks).all(|rank| self.forward().distance(&[rank - 1], rank) == 1) {
            true => Ok((self.schedule(chunks, moves)?, self.model)),
            false => Ok((weave(self.collective, chunks, &sums), Model::Scratch)),
        }
    }

    /// Each chunk is summed on its way to one of the ranks that need it, and spread from there. Up to `most_owners` share that.
    pub(super) fn by_owners(&self, chunks: usize, most_owners: usize) -> Result<Option<Vec<Vec<Move>>>> {
        let (mut sums, mut results) = (Vec::new(), Vec::new());
        for block in self.blocks() {
            let (sources, sinks): (Arc<[u32]>, _) =
                (block.iter().map(|part| part.from[0]).collect(), &block[0].to);
            let mut owners: Vec<_> =
                sinks.iter().map(|&owner| Cargo { id: 0, from: [owner].into(), to: sinks.clone() }).collect();
            owners.retain(|owner| self.forward().reach(owner) < u16::MAX.into());
            if owners.is_empty() || block.iter().any(|part| part.to != *sinks || part.from.len() > 1) {
                return Ok(None);
            }
            owners.sort_by_cached_key(|owner| self.forward().reach(owner));
            for (id, owner) in (block[0].id * chunks as u32..).zip(
                owners
                    .iter()
                    .step_by((owners.len() / most_owners).max(1))
                    .take(most_owners)
                    .cycle()
                    .take(chunks),
            ) {
                sums.push(Cargo { id, from: owner.from.clone(), to: sources.clone() });
                results.push(Cargo { id, ..owner.clone() });
            }
        }
        let mut steps = mirror(spread_steadily(self.backward(), &sums)?, &sums);
        steps.extend(spread_steadily(self.forward(), &results)?);
        Ok(Some(steps))
    }

    /// An allreduce in which the most central rank owns all chunks, and each leaves as soon as it can. On
    /// a tree, sums then flow in while results flow out.
    pub(super) fn through_centre(&self, chunks: usize) -> Result<Option<Solution>> {
        let Some(in_turn) = self.by_owners(chunks, 1)? else { return Ok(None) };
        let (mut timetable, mut ready, mut steps) =
            (Timetable::new(self.forward(), Pace::Steady), FxHashMap::default(), Vec::new());
        let mut moves = in_turn.concat();
        moves.sort_by_key(|sent| sent.item);
        for sent @ Move { item, from, to, .. } in moves {
            let (_, end) = timetable
                .hop(item, (from, ready.get(&(item, from)).copied().unwrap_or(0)), to)
                .ok_or_else(too_long)?;
            ready.entry((item, to)).and_modify(|ready| *ready = end.max(*ready)).or_insert(end);
            steps.resize_with(steps.len().max(end as usize), Vec::new);
            steps[end as usize - 1].push(sent);
        }
        self.solution(self.schedule(chunks, steps)?, self.model).map(Some)
    }

    /// Every part travels on its own, and is summed where it ends.
    pub(super) fn unsummed(&self, chunks: usize) -> Result<Schedule> {
        let parts = Cargo::cut(&self.cargo, chunks);
        let apart: Vec<_> = (0..).zip(&parts).map(|(id, part)| Cargo { id, ..part.clone() }).collect();
        let (mut sums, mut got) = (Vec::new(), FxHashMap::default());
        for (step, moves) in spread_steadily(self.forward(), &apart)?.into_iter().enumerate() {
            for Move { item: part, from, to, .. } in moves {
                sums.push(Sum {
                    item: parts[part as usize].id,
                    rank: from,
                    terms: vec![got.get(&(part, from)).copied()],
                    sent: Some((step, to)),
                });
                got.insert((part, to), sums.len() - 1);
            }
        }
        let mut results = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (index, part) in (0..).zip(&parts) {
            part.to.iter().for_each(|&rank| {
                results.entry((part.id, rank)).or_default().push(got.get(&(index, rank)).copied())
            });
        }
        sums.extend(results.into_iter().map(|((item, rank), terms)| Sum { item, rank, terms, sent: None }));
        Ok(weave(self.collective, chunks, &sums))
    }
}

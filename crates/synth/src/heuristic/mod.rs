//! Schedules that are built rather than searched for. They bound the exact search from above, and
//! stand in for it on large topologies.

mod flood;
mod route;

use std::sync::Arc;

use fastrand::Rng;
use rustc_hash::FxHashMap;
use tutti_schedule::{Move, Schedule, limits};

use crate::problem::{Cargo, Form, Network, mirror};
use crate::web::{Sum, weave};
use crate::{Control, Error, Model, Problem, Ratio, Result, Solution};

/// Finer chunks are tried while the schedule has fewer transfers than this.
const REFINED_TRANSFERS: usize = 150_000;

/// The rounds that each step may take.
#[derive(Clone, Copy)]
pub(crate) enum Pace<'a> {
    /// One each, for as many steps as it takes.
    Steady,
    These(&'a [usize]),
}

impl Pace<'_> {
    fn rounds(self, step: usize) -> Option<usize> {
        match self {
            Self::Steady => (step < limits::STEPS).then_some(1),
            Self::These(rounds) => rounds.get(step).copied(),
        }
    }
}

/// Moves that bring all items where they are needed, unless the steps run out.
pub(crate) fn spread(
    network: &Network,
    items: &[Cargo],
    pace: Pace,
    rng: &mut Rng,
) -> Option<Vec<Vec<Move>>> {
    match items.iter().all(|cargo| cargo.from.len() + cargo.receivers().count() == network.ranks()) {
        true => flood::flood(network, items, pace, rng),
        false => route::route(network, items, pace, rng),
    }
}

fn spread_steadily(network: &Network, items: &[Cargo]) -> Result<Vec<Vec<Move>>> {
    let hops = items.iter().map(|cargo| cargo.receivers().count().max(network.reach(cargo))).sum::<usize>();
    Error::check_range("transfers", hops.max(1), limits::TRANSFERS)?;
    let too_long =
        || Error::Invalid(format!("the schedule takes more than the limit of {} steps", limits::STEPS));
    spread(network, items, Pace::Steady, &mut Rng::with_seed(0)).ok_or_else(too_long)
}

impl Problem {
    /// A schedule that comes close to the bandwidth bound, in seconds even for thousands of ranks. Unless
    /// the chunks are given, they are made finer while that pays and there is time.
    pub fn heuristic(&self, chunks: Option<usize>, control: &Control) -> Result<Solution> {
        let unit = if self.is_allreduce() { self.collective.ranks() } else { 1 };
        let mut best = self.construct(chunks.unwrap_or(unit))?;
        let (mut finer, mut transfers) = (best.chunks, best.schedule.transfer_count());
        let is_close = |best: &Solution| {
            best.rounds_per_chunk() <= self.bounds().rounds_per_chunk * Ratio::new(103, 100)
        };
        while chunks.is_none()
            && !is_close(&best)
            && transfers < REFINED_TRANSFERS
            && 2 * finer <= limits::CHUNKS
            && !control.is_over()
        {
            control.report(format_args!(
                "{} chunk(s) take {} rounds; trying {}",
                best.chunks,
                best.rounds,
                2 * finer
            ));
            (finer, transfers) = (2 * finer, 2 * transfers);
            let other = self.construct(finer)?;
            if other.rounds_per_chunk() * Ratio::new(101, 100) < best.rounds_per_chunk() {
                best = other;
            }
        }
        Ok(best)
    }

    /// A schedule with one round in each step. It needs scratch only if ranks need different sums of a
    /// block, or if that is allowed and takes fewer steps.
    pub(crate) fn construct(&self, chunks: usize) -> Result<Solution> {
        self.check_chunks(chunks)?;
        if self.form != Form::Sums {
            let moves = spread_steadily(self.network(), &Cargo::cut(&self.cargo, chunks))?;
            return self.solution(self.schedule(chunks, moves)?, self.model);
        }
        let by_owners =
            self.by_owners(chunks)?.map(|schedule| self.solution(schedule, self.model)).transpose()?;
        let is_small = self.cargo.len() * self.collective.ranks() * chunks < REFINED_TRANSFERS;
        if let Some(solution) = by_owners.clone().filter(|_| self.model == Model::Accumulator || !is_small) {
            return Ok(solution);
        }
        let unsummed = self.solution(self.unsummed(chunks)?, Model::Scratch)?;
        Ok(by_owners.filter(|solution| solution.steps <= unsummed.steps).unwrap_or(unsummed))
    }

    /// Each chunk is summed on its way to one of the ranks that need it, and spread from there.
    fn by_owners(&self, chunks: usize) -> Result<Option<Schedule>> {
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
            for (id, owner) in (block[0].id * chunks as u32..).zip(owners.iter().cycle().take(chunks)) {
                sums.push(Cargo { id, from: owner.from.clone(), to: sources.clone() });
                results.push(Cargo { id, ..owner.clone() });
            }
        }
        let mut steps = mirror(spread_steadily(self.backward(), &sums)?, &sums);
        steps.extend(spread_steadily(self.forward(), &results)?);
        self.schedule(chunks, steps).map(Some)
    }

    /// Every part travels on its own, and is summed where it ends.
    fn unsummed(&self, chunks: usize) -> Result<Schedule> {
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

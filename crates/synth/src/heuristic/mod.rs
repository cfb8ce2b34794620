//! Schedules that are built rather than searched for. They bound the exact search from above, and
//! stand in for it on large topologies.

mod flood;
mod route;
mod sums;

use fastrand::Rng;
use tutti_schedule::{Kind, Move, limits};

use crate::problem::{Cargo, Form, Network};
use crate::{Control, Error, Model, Problem, Ratio, Result, Solution};

/// Finer chunks are tried up to so many transfers.
const REFINED_TRANSFERS: usize = 300_000;
/// An allreduce has a chunk for each rank, or fewer where that would be more than this.
const ALLREDUCE_CHUNKS_ON_ALL_RANKS: usize = 1 << 21;
/// Sending the parts of sums one by one can save steps only in schedules that are smaller than this.
const UNSUMMED_TRANSFERS: usize = 4000;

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

/// Cuts each step of trees, which spread or sum, into steps of one round.
pub(crate) fn cut_into_rounds(network: &Network, steps: Vec<Vec<Move>>) -> Vec<Vec<Move>> {
    let cut = |moves: Vec<Move>| {
        let (mut timetable, mut first_arrivals) =
            (route::Timetable::new(network, Pace::Steady), rustc_hash::FxHashMap::default());
        let mut rounds = Vec::new();
        let mut timed: Vec<_> = moves
            .into_iter()
            .filter_map(|sent| Some((timetable.hop(sent.item, (sent.from, 0), sent.to)?.1 as usize, sent)))
            .collect();
        timed.sort_unstable();
        for (end, sent) in timed {
            rounds.resize_with(end, Vec::new);
            let follows = *first_arrivals.entry((sent.item, sent.to)).or_insert(end) < end;
            rounds[end - 1].push(Move { keeps: sent.keeps || follows, ..sent });
        }
        rounds
    };
    steps.into_iter().flat_map(cut).collect()
}

fn too_long() -> Error {
    Error::Invalid(format!("the schedule takes more than the limit of {} steps", limits::STEPS))
}

fn spread_steadily(network: &Network, items: &[Cargo]) -> Result<Vec<Vec<Move>>> {
    let hops = items.iter().map(|cargo| cargo.receivers().count().max(network.reach(cargo))).sum::<usize>();
    Error::check_range("transfers", hops.max(1), limits::TRANSFERS)?;
    spread(network, items, Pace::Steady, &mut Rng::with_seed(0)).ok_or_else(too_long)
}

impl Problem {
    /// A schedule that comes close to the bandwidth bound, in seconds even for thousands of ranks. Unless
    /// the chunks are given, they are made finer while that pays and there is time.
    pub fn heuristic(&self, chunks: Option<usize>, control: &Control) -> Result<Solution> {
        let ranks = self.collective.ranks();
        let unit = if self.is_allreduce() { ranks.min(ALLREDUCE_CHUNKS_ON_ALL_RANKS / ranks) } else { 1 };
        let mut best = self.construct(chunks.unwrap_or(unit))?;

        let is_close = |best: &Solution| {
            best.rounds_per_chunk() <= self.bounds().rounds_per_chunk * Ratio::new(103, 100)
        };
        let mut finer = 2;
        // Rounding can hide the gain of one or two doublings.
        while chunks.is_none() && finer <= 8 && !is_close(&best) && !control.is_over() {
            let (chunks, transfers) = (finer * best.chunks, finer * best.schedule.transfer_count());
            if chunks > limits::CHUNKS || transfers > REFINED_TRANSFERS {
                break;
            }
            control.report(format_args!(
                "{} chunk(s) take {} rounds; trying {chunks}",
                best.chunks, best.rounds
            ));
            let other = self.construct(chunks)?;
            let pays = other.rounds_per_chunk() * Ratio::new(101, 100) < best.rounds_per_chunk();
            (best, finer) = if pays { (other, 2) } else { (best, 2 * finer) };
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
        // Each rank sends its part, adds to its own, and gets the sum.
        let transfers = 3 * self.cargo.len() * chunks;
        Error::check_range("transfers", transfers, limits::TRANSFERS)?;
        let summing = match self.collective.kind() {
            Kind::Scan => Some(self.chain(chunks)?),
            _ => self
                .by_owners(chunks, chunks)?
                .map(|moves| self.schedule(chunks, moves))
                .transpose()?
                .map(|schedule| (schedule, self.model)),
        };
        let summing = summing.map(|(schedule, model)| self.solution(schedule, model)).transpose()?;
        let through_centre = if self.is_allreduce() && transfers <= REFINED_TRANSFERS {
            self.through_centre(chunks)?
        } else {
            None
        };
        let summing = summing
            .into_iter()
            .chain(self.doubling(chunks))
            .chain(through_centre)
            .min_by_key(|solution| solution.steps);
        let is_small = self.cargo.len() * self.collective.ranks() * chunks < UNSUMMED_TRANSFERS;
        match summing {
            Some(summing) if summing.model == Model::Accumulator || !is_small => Ok(summing),
            summing => {
                let unsummed = self.solution(self.unsummed(chunks)?, Model::Scratch)?;
                Ok(summing.filter(|summing| summing.steps <= unsummed.steps).unwrap_or(unsummed))
            }
        }
    }
}

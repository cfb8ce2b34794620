//! The schedules that no other beats in both steps and rounds for each chunk.

use std::collections::BTreeMap;

use tutti_schedule::Schedule;

use crate::exact::Search;
use crate::{Control, Problem, Ratio, Result, Solution, Verdict};

/// The trade-off between latency and bandwidth.
#[derive(Debug, Clone, Default)]
pub struct Front {
    /// From the fewest steps to the fewest rounds for each chunk.
    pub points: Vec<Solution>,
    /// Whether it is proven that no schedule with so few chunks is missing.
    pub is_complete: bool,
}

impl Front {
    /// The best rounds for each chunk within so many steps.
    fn best(&self, steps: usize) -> Option<Ratio> {
        self.points.iter().rfind(|point| point.steps <= steps).map(Solution::rounds_per_chunk)
    }

    fn add(&mut self, new: Solution, control: &Control) {
        if self.best(new.steps).is_none_or(|best| new.rounds_per_chunk() < best) {
            control.report(format_args!(
                "found {} with {} chunk(s), {} steps and {} rounds",
                new.schedule.collective.kind(),
                new.chunks,
                new.steps,
                new.rounds
            ));
            self.points
                .retain(|old| old.steps < new.steps || old.rounds_per_chunk() < new.rounds_per_chunk());
            self.points.insert(self.points.partition_point(|old| old.steps < new.steps), new);
        }
    }
}

/// The search for one number of chunks and steps, and the least rounds that have not been refuted.
type Searches<'a> = BTreeMap<(usize, usize), (Search<'a>, usize)>;

impl Problem {
    /// The front for up to so many chunks in a block. For an allreduce it also has every reduce_scatter and
    /// allgather of up to so many, one after the other.
    pub fn pareto(&self, most_chunks: usize, control: &Control) -> Result<Front> {
        self.check_chunks(most_chunks)?;
        let mut front = Front { points: Vec::new(), is_complete: true };
        if let Some([first, second]) = self.halves() {
            let (first, second) = (
                first.pareto(most_chunks, &control.share(4))?,
                second.pareto(most_chunks, &control.share(3))?,
            );
            for (first, second) in
                first.points.iter().flat_map(|first| second.points.iter().map(move |second| (first, second)))
            {
                front.add(
                    self.solution(
                        Schedule::compose_allreduce(&first.schedule, &second.schedule)?,
                        self.model,
                    )?,
                    control,
                );
            }
            front.is_complete = first.is_complete && second.is_complete;
        }
        let built = self.construct(1)?;
        let fallback = (built.model != self.model).then(|| built.clone());
        let most_steps = built.steps * most_chunks + 2 * self.collective.ranks();
        if fallback.is_none() {
            front.add(built, control);
        }
        let mut searches = Searches::new();
        for turn in 0.. {
            let (mut undecided, mut out_of_reach) = (0, 0);
            for steps in self.bounds().steps.max(1)..=most_steps {
                if control.is_over()
                    || front.best(steps).is_some_and(|best| best <= Ratio::new(steps, most_chunks))
                {
                    break;
                }
                for chunks in 1..=most_chunks {
                    match self.improve(&mut front, &mut searches, (chunks, steps), turn, control)? {
                        Some(Verdict::OutOfReach) => out_of_reach += 1,
                        Some(_) => undecided += 1,
                        None => {}
                    }
                }
            }
            if undecided == 0 || control.is_over() {
                front.is_complete &=
                    undecided + out_of_reach == 0 && !control.is_over() && !front.points.is_empty();
                break;
            }
            control.report(format_args!(
                "{undecided} question(s) are open after turn {} of the solver",
                turn + 1
            ));
        }
        front.points.extend(fallback.filter(|_| front.points.is_empty()));
        Ok(front)
    }

    /// Looks for the fewest rounds that would put these chunks and steps on the front. Returns the verdict if that stays open.
    fn improve<'a>(
        &'a self,
        front: &mut Front,
        searches: &mut Searches<'a>,
        key @ (chunks, steps): (usize, usize),
        turn: u32,
        control: &Control,
    ) -> Result<Option<Verdict>> {
        let least = steps.max(self.bounds().rounds(chunks));
        // With no point to beat yet, any schedule fits if each step may carry all that there is.
        let any = steps * self.most_rounds_in_a_step(chunks);
        let most = |front: &Front| {
            front.best(steps).map_or(any, |best| (best * chunks).ceil().to_integer().saturating_sub(1))
        };
        let (mut rounds, mut open) = (searches.get(&key).map_or(least, |&(_, least)| least), None);
        while rounds <= most(front) {
            if control.is_over() {
                return Ok(Some(Verdict::Undecided));
            }
            // A formula grows with the rounds that it allows, so a wide range is covered by several in turn.
            let covered = most(front).min(2 * rounds);
            let (search, least) =
                searches.entry(key).or_insert_with(|| (Search::new(self, chunks, steps, covered), least));
            if search.most_rounds < rounds {
                *search = Search::new(self, chunks, steps, covered);
            }
            match search.decide(rounds, turn, control)? {
                Verdict::Found(solution) => front.add(*solution, control),
                Verdict::Impossible(_) => (*least, open) = (rounds + 1, None),
                Verdict::OutOfReach if open.is_none() => return Ok(Some(Verdict::OutOfReach)),
                // Fewer rounds are the harder question, and refuting the most would settle all.
                _ if open.replace(Verdict::Undecided).is_some() => {
                    rounds = rounds.max(most(front).min(search.most_rounds).saturating_sub(1))
                }
                _ => {}
            }
            rounds += 1;
            if open.is_some() && rounds > search.most_rounds {
                break;
            }
        }
        if open.is_none() {
            searches.insert(key, (Search::new(self, chunks, steps, 0), rounds));
        }
        Ok(open)
    }
}

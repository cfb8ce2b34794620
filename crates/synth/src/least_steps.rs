//! The fewest steps, with one round in each.

use std::collections::BTreeMap;

use crate::exact::Search;
use crate::{Control, Problem, Refutation, Result, Solution, Verdict};

/// The best schedule that a search has found, and what it has proven.
#[derive(Debug, Clone)]
pub struct Best {
    /// The schedule. It needs scratch, even if that was not asked for, where none without was found.
    pub solution: Solution,
    /// No schedule in the problem's model has fewer steps.
    pub least_steps: usize,
    /// Why one step fewer is impossible.
    pub refutation: Option<Refutation>,
    /// No schedule in any model has fewer steps.
    pub least_steps_with_scratch: usize,
    keeps_to_model: bool,
}

impl Best {
    /// Whether the schedule meets the bound.
    pub fn is_proven(&self) -> bool {
        self.keeps_to_model && self.solution.steps <= self.least_steps
    }
}

impl Problem {
    /// Builds a schedule, and then narrows the gap between its steps and the bound from both sides.
    pub fn least_steps(&self, chunks: usize, control: &Control) -> Result<Best> {
        let (solution, bounds) = (self.construct(chunks)?, self.bounds());
        let counted = bounds.steps.max(bounds.rounds(chunks));
        let least_steps = (counted..solution.steps)
            .find(|&steps| bounds.refute(chunks, steps, steps).is_none())
            .unwrap_or(solution.steps);
        let refutation = least_steps.checked_sub(1).and_then(|fewer| bounds.refute(chunks, fewer, fewer));
        let keeps_to_model = solution.model == self.model;
        // Some collectives have no schedule with one accumulator, so that search needs an end of its own.
        let mut reached =
            if keeps_to_model { solution.steps } else { solution.steps + 2 * self.collective.ranks() };
        let mut best =
            Best { solution, least_steps, refutation, least_steps_with_scratch: least_steps, keeps_to_model };
        control.report(format_args!(
            "built a schedule of {} steps; the bound is {least_steps}",
            best.solution.steps
        ));

        let (mut searches, mut turn) = (BTreeMap::new(), 0);
        while best.least_steps < reached && !control.is_over() {
            let (gap, mut is_within_reach) = (best.least_steps..reached, false);
            searches.retain(|steps, _| gap.contains(steps));
            let mut probes = vec![gap.start, gap.start.midpoint(gap.end - 1), gap.end - 1];
            probes.dedup();
            for steps in probes {
                let search = searches.entry(steps).or_insert_with(|| Search::new(self, chunks, steps, steps));
                match search.decide(steps, turn, control)? {
                    Verdict::Found(solution) => {
                        control.report(format_args!("found {} steps", solution.steps));
                        (reached, best.solution, best.keeps_to_model) = (solution.steps, *solution, true);
                    }
                    Verdict::Impossible(refutation) => {
                        control.report(format_args!("{steps} steps are impossible"));
                        if !refutation.needs_one_accumulator {
                            best.least_steps_with_scratch = steps + 1;
                        }
                        (best.least_steps, best.refutation) = (steps + 1, Some(refutation));
                    }
                    verdict => is_within_reach |= matches!(verdict, Verdict::Undecided),
                }
                if gap != (best.least_steps..reached) {
                    break;
                }
            }
            match gap == (best.least_steps..reached) {
                true if !is_within_reach => break,
                true => turn += 1,
                false => continue,
            }
            control.report(format_args!(
                "between {} and {reached} steps after turn {turn} of the solver",
                gap.start
            ));
        }
        Ok(best)
    }
}

//! Decides whether a schedule has so many chunks, steps and rounds. The cheap ways come first: counting,
//! greedy tries, and flows. Then formulas under several symmetries, and one under none, take turns with the solver.

mod flows;
mod formula;
mod spread;
mod sums;
mod symmetry;

use fastrand::Rng;
use rustc_hash::FxHashSet;
use tutti_schedule::{Schedule, limits};

use crate::heuristic::{self, Pace};
use crate::problem::{Cargo, Form};
use crate::{Control, Error, Model, Problem, Refutation, Result, Verdict};
use formula::Formula;
use spread::Spread;
use sums::Sums;
use symmetry::Group;

/// About the most clauses in a formula, which then takes about a gigabyte.
const MAX_CLAUSES: usize = 12_000_000;
/// A larger formula is not kept between turns, because many may be waiting.
const KEPT_CLAUSES: usize = 600_000;
/// The conflicts of a formula's first turn. They double with each.
const FIRST_TURN: i32 = 500;
/// About how many moves all greedy tries for one question may make.
const GREEDY_MOVES: usize = 5000;

enum Encoding {
    Spread(Spread),
    Sums(Sums),
}

struct Attempt {
    group: Group,
    formula: Option<(Formula, Encoding)>,
    /// How many of the search's refuted sharings the formula has been told.
    told: usize,
    /// It has no solution with fewer rounds.
    least_rounds: usize,
}

/// The questions about one number of chunks and steps, with any rounds up to a limit.
pub(crate) struct Search<'a> {
    problem: &'a Problem,
    chunks: usize,
    steps: usize,
    pub most_rounds: usize,
    /// The rounds for which the cheap ways have been tried, and the sharings that they have refuted.
    screened: FxHashSet<usize>,
    refuted: Vec<Vec<usize>>,
    /// The last has no symmetry.
    attempts: Vec<Attempt>,
    halves: Vec<Search<'a>>,
    in_few_steps: Option<Box<Search<'a>>>,
}

impl Problem {
    /// Looks for a schedule with so many chunks in a block, and at most so many steps and rounds.
    pub fn instance(&self, chunks: usize, steps: usize, rounds: usize, control: &Control) -> Result<Verdict> {
        self.check_chunks(chunks)?;
        Error::check_range("steps", steps, limits::STEPS)?;
        Error::check_range("rounds", rounds, limits::TRANSFERS)?;
        if rounds < steps {
            return Err(Error::Invalid(format!(
                "each step takes a round at least, so {steps} steps cannot have {rounds} rounds"
            )));
        }
        let rounds = rounds.min(steps.saturating_mul(self.most_rounds_in_a_step(chunks)));
        let mut search = Search::new(self, chunks, steps, rounds);
        for turn in 0.. {
            match search.decide(rounds, turn, control)? {
                Verdict::Undecided if !control.is_over() => {
                    control.report(format_args!("undecided after turn {} of the solver", turn + 1))
                }
                verdict => return Ok(verdict),
            }
        }
        Ok(Verdict::Undecided)
    }

    /// So many rounds carry all that any step could send.
    pub(crate) fn most_rounds_in_a_step(&self, chunks: usize) -> usize {
        let links_together =
            self.forward().wiring.switches().iter().map(|switch| switch.from.len() * switch.to.len()).max();
        self.cargo.len().max(1) * chunks * links_together.unwrap_or(1)
    }

    /// The same by the formulas alone, so that tests can hold them against brute force.
    #[doc(hidden)]
    pub fn instance_by_solver(&self, chunks: usize, steps: usize, rounds: usize) -> Result<Verdict> {
        Search::new(self, chunks, steps, rounds + 1).solve(rounds, 12, &Control::default())
    }
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem, chunks: usize, steps: usize, most_rounds: usize) -> Self {
        let (screened, refuted, attempts, halves, in_few_steps) = Default::default();
        Self { problem, chunks, steps, most_rounds, screened, refuted, attempts, halves, in_few_steps }
    }

    /// Works on one question, for longer in each `turn`.
    pub fn decide(&mut self, rounds: usize, turn: u32, control: &Control) -> Result<Verdict> {
        if let Some(refutation) = self.problem.bounds().refute(self.chunks, self.steps, rounds) {
            return Ok(Verdict::Impossible(refutation));
        }
        if self.screened.insert(rounds)
            && let Some(verdict) = self.screen(rounds)?
        {
            self.screened.remove(&rounds);
            return Ok(verdict);
        }
        let in_halves = self.try_halves(rounds, turn, control)?;
        if let Verdict::Found(_) = in_halves {
            return Ok(in_halves);
        }
        if let Some(schedule) = self.try_few_steps(rounds, turn, control)? {
            return self.found(schedule);
        }
        Ok(match self.solve(rounds, turn, control)? {
            Verdict::OutOfReach => in_halves,
            verdict => verdict,
        })
    }

    fn found(&self, schedule: Schedule) -> Result<Verdict> {
        Ok(Verdict::Found(self.problem.solution(schedule, self.problem.model)?.into()))
    }

    fn screen(&mut self, rounds: usize) -> Result<Option<Verdict>> {
        let Self { problem, chunks, steps, .. } = *self;
        if problem.form == Form::Sums {
            let built = problem.construct(chunks)?;
            let fits = built.model == problem.model && built.steps <= steps && built.rounds <= rounds;
            return Ok(fits.then(|| Verdict::Found(built.into())));
        }
        let (network, items, mut rng) =
            (problem.network(), Cargo::cut(&problem.cargo, chunks), Rng::with_seed(0));
        let all_in = |step: usize| {
            (0..steps).map(|other| if other == step { rounds + 1 - steps } else { 1 }).collect()
        };
        let mut likely: Vec<Vec<_>> =
            vec![(0..steps).map(|step| (rounds + step) / steps).collect(), all_in(0), all_in(steps - 1)];
        likely.dedup();
        let moves_in_a_try = items.iter().map(|cargo| cargo.to.len()).sum::<usize>().max(steps);
        let mut try_greedily = |sharings: &[Vec<usize>]| {
            let tries = sharings.iter().cycle().take((GREEDY_MOVES / moves_in_a_try).clamp(likely.len(), 32));
            let moves = tries
                .into_iter()
                .find_map(|sharing| heuristic::spread(network, &items, Pace::These(sharing), &mut rng));
            moves.map(|moves| problem.schedule(chunks, moves)).transpose()
        };
        if let Some(schedule) = try_greedily(&likely)? {
            return self.found(schedule).map(Some);
        }
        let Some(mut sharings) = flows::sharings(network, steps, rounds) else { return Ok(None) };
        let mut starved = None;
        let refuted = sharings.extract_if(.., |sharing| {
            flows::starved_rank(network, &problem.cargo, chunks, sharing)
                .inspect(|&rank| starved = Some(rank))
                .is_some()
        });

        self.refuted.extend(refuted);
        if let (Some(rank), true) = (starved, sharings.is_empty()) {
            let verb = if problem.form == Form::Mirror { "send" } else { "get" };
            let reason = format!(
                "however the steps share the rounds, some rank, such as rank {rank}, cannot {verb} all its chunks in time"
            );
            return Ok(Some(Verdict::Impossible(Refutation::in_any_model(reason))));
        }
        try_greedily(&sharings)?.map(|schedule| self.found(schedule)).transpose()
    }

    /// An allreduce as a reduce_scatter and an allgather that share the steps and rounds evenly.
    fn try_halves(&mut self, rounds: usize, turn: u32, control: &Control) -> Result<Verdict> {
        let ranks = self.problem.collective.ranks();
        let divides = self.chunks.is_multiple_of(ranks) && self.steps > 1;
        let Some(problems) = divides.then(|| self.problem.halves()).flatten() else {
            return Ok(Verdict::OutOfReach);
        };
        let mut found = Vec::new();
        for (half, problem) in problems.iter().enumerate() {
            if self.halves.len() == half {
                self.halves.push(Search::new(
                    problem,
                    self.chunks / ranks,
                    (self.steps + half) / 2,
                    (self.most_rounds + half) / 2,
                ));
            }
            match self.halves[half].decide((rounds + half) / 2, turn, control)? {
                Verdict::Found(solution) => found.push(solution.schedule),
                Verdict::Undecided => return Ok(Verdict::Undecided),
                _ => return Ok(Verdict::OutOfReach),
            }
        }
        self.found(Schedule::compose_allreduce(&found[0], &found[1])?)
    }

    /// With one round in each of many steps, a schedule of few long steps is the smaller question, and can be cut up.
    fn try_few_steps(&mut self, rounds: usize, turn: u32, control: &Control) -> Result<Option<Schedule>> {
        let Self { problem, chunks, steps, .. } = *self;
        let few = problem.bounds().steps + 1;
        if turn == 0 || problem.form == Form::Sums || rounds > steps || steps <= few {
            return Ok(None);
        }
        let search = self.in_few_steps.get_or_insert_with(|| Search::new(problem, chunks, few, steps).into());
        let Verdict::Found(solution) = search.decide(rounds, turn - 1, control)? else { return Ok(None) };
        let moves = heuristic::cut_into_rounds(problem.forward(), solution.schedule.moves());
        (moves.len() <= steps).then(|| Schedule::from_moves(problem.collective, chunks, moves)).transpose()
    }

    fn clauses(&self, symmetries: usize) -> usize {
        let Self { problem, chunks, steps, most_rounds, .. } = *self;
        let (wiring, rounds) = (&problem.forward().wiring, most_rounds + 1 - steps);
        let widest =
            (0..wiring.resources()).map(|resource| wiring.width(resource) as usize).max().unwrap_or(1)
                * rounds;
        let product = |factors: &[usize]| factors.iter().copied().fold(1, usize::saturating_mul);
        let choices = product(&[problem.cargo.len(), chunks, steps, wiring.links().len() + wiring.nodes()]);
        let each = match (problem.form, problem.model) {
            (Form::Sums, Model::Accumulator) => 8 * symmetries,
            (Form::Sums, Model::Scratch) => product(&[
                4 * steps,
                wiring.links().len().div_ceil(wiring.nodes()),
                widest.min(wiring.nodes()).pow(2),
            ]),
            _ => 8 + 2 * widest.min(problem.cargo.len() * chunks),
        };
        (product(&[choices, each]) / symmetries).saturating_add(product(&[steps, rounds, rounds]))
    }

    fn encode(&self, group: &Group, control: &Control) -> Option<(Formula, Encoding)> {
        let (&Self { problem, chunks, steps, most_rounds, .. }, mut formula) = (self, Formula::new());
        let encoding = match problem.form {
            Form::Sums => Encoding::Sums(Sums::new(
                &mut formula,
                problem,
                [chunks, steps, most_rounds + 1 - steps],
                group,
                control,
            )?),
            _ => Encoding::Spread(Spread::new(
                &mut formula,
                problem.network(),
                &Cargo::cut(&problem.cargo, chunks),
                steps,
                group,
                control,
            )?),
        };
        formula.limit_loads(&problem.network().wiring, steps, most_rounds - steps, control)?;
        Some((formula, encoding))
    }

    fn solve(&mut self, rounds: usize, turn: u32, control: &Control) -> Result<Verdict> {
        let Self { problem, chunks, steps, .. } = *self;
        if self.attempts.is_empty() {
            let mut groups = match problem.form {
                Form::Sums if problem.is_allreduce() && problem.model == Model::Accumulator => {
                    symmetry::groups(problem.network(), &problem.cargo, false)
                }
                Form::Sums => Vec::new(),
                _ => symmetry::groups(problem.network(), &Cargo::cut(&problem.cargo, chunks), true),
            };
            groups.push(vec![symmetry::identity(problem.collective.ranks())]);
            groups.retain(|group| self.clauses(group.len()) <= MAX_CLAUSES);
            self.attempts = groups
                .into_iter()
                .map(|group| Attempt { group, formula: None, told: 0, least_rounds: 0 })
                .collect();
        }
        // Each turn lets one more symmetric formula in.
        let (mut places, mut verdict) = (2 + turn, Verdict::OutOfReach);
        for index in 0..self.attempts.len() {
            let is_complete = self.attempts[index].group.len() == 1;
            if !is_complete && (places == 0 || rounds < self.attempts[index].least_rounds) {
                continue;
            }
            if self.attempts[index].formula.is_none() {
                self.attempts[index].formula = self.encode(&self.attempts[index].group, control);
            }
            let Attempt { group, formula: Some((formula, encoding)), told, least_rounds } =
                &mut self.attempts[index]
            else {
                return Ok(Verdict::Undecided);
            };
            self.refuted[std::mem::replace(told, self.refuted.len())..]
                .iter()
                .for_each(|sharing| formula.exceed(sharing));
            let conflicts = FIRST_TURN << (turn.min(20) + u32::from(is_complete && turn > 0));
            match (formula.solve(rounds - steps, conflicts, control), &encoding) {
                (Some(true), Encoding::Spread(spread)) => {
                    let moves = spread.moves(formula, problem.network(), steps, group);
                    return self.found(problem.schedule(chunks, moves)?);
                }
                (Some(true), Encoding::Sums(sums)) => {
                    let schedule = sums.schedule(formula, problem, chunks, steps)?;
                    return self.found(schedule);
                }
                (Some(false), _) if is_complete => {
                    let needs_one_accumulator =
                        problem.form == Form::Sums && problem.model == Model::Accumulator;
                    return Ok(Verdict::Impossible(Refutation {
                        reason: "the solver has ruled out every schedule".into(),
                        needs_one_accumulator,
                    }));
                }
                (Some(false), _) => *least_rounds = rounds + 1,
                (None, _) => (places, verdict) = (places.saturating_sub(1), Verdict::Undecided),
            }
            if self.clauses(self.attempts[index].group.len()) > KEPT_CLAUSES {
                (self.attempts[index].formula, self.attempts[index].told) = (None, 0);
            }
        }
        Ok(verdict)
    }
}

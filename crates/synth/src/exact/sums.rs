//! The formula for sums that several ranks need. It is a graph of values, each of which is the sum of a
//! choice among earlier ones, with a literal for each part that says whether the value has it.
//!
//! With one accumulator, a rank has a value after each step, and chooses among its own and its neighbours'
//! before the step. With scratch, each message is a value, and chooses among all that its sender has got.

use rustc_hash::FxHashMap;
use tutti_schedule::topology::Link;
use tutti_schedule::{Move, Schedule};

use super::formula::{FALSE, Formula, Literal, TRUE};
use super::symmetry::Group;
use crate::problem::Cargo;
use crate::web::{Sum, weave};
use crate::{Control, Model, Problem, Result};

struct Value {
    item: u32,
    rank: u32,
    role: Role,
    /// Earlier values, each with whether it is chosen.
    choices: Vec<(usize, Literal)>,
    parts: Vec<Literal>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Input,
    /// An accumulator after this step.
    After(usize),
    /// In this step, to this rank.
    Message(usize, u32),
    Result,
}

#[derive(Default)]
pub(super) struct Sums {
    values: Vec<Value>,
    results: Vec<usize>,
}

/// One chunk of one block, while it is being encoded.
struct Item<'a> {
    formula: &'a mut Formula,
    sums: &'a mut Sums,
    problem: &'a Problem,
    id: u32,
    parts: &'a [Cargo],
    steps: usize,
}

impl Item<'_> {
    fn push(&mut self, rank: u32, role: Role, choices: Vec<(usize, Literal)>, parts: Vec<Literal>) -> usize {
        self.sums.values.push(Value { item: self.id, rank, role, choices, parts });
        self.sums.values.len() - 1
    }

    fn input(&mut self, rank: u32) -> usize {
        let parts =
            self.parts.iter().map(|part| if part.from.contains(&rank) { TRUE } else { FALSE }).collect();
        self.push(rank, Role::Input, Vec::new(), parts)
    }

    fn is_needed_on(&self, rank: u32) -> bool {
        self.parts.iter().any(|part| part.to.contains(&rank))
    }

    /// A value that is on the rank `at` after so many steps. It has no part that could not reach a rank that needs it.
    fn sum(
        &mut self,
        rank: u32,
        role: Role,
        choices: Vec<(usize, Literal)>,
        (at, after): (u32, usize),
    ) -> usize {
        let is_result = role == Role::Result || matches!(role, Role::After(_)) && after == self.steps;
        let mut parts = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            let terms = choices
                .iter()
                .map(|&(value, chosen)| self.formula.and(chosen, self.sums.values[value].parts[index]));
            let terms: Vec<_> = terms.filter(|&term| term != FALSE).collect();
            let is_useful =
                part.to.iter().any(|&to| after + self.problem.forward().distance(&[at], to) <= self.steps);
            parts.push(match is_useful {
                true if is_result => TRUE,
                true if !terms.is_empty() => self.formula.variable(),
                _ => FALSE,
            });
            self.formula.one_of(parts[index], &terms);
        }
        self.push(rank, role, choices, parts)
    }

    /// `chosen` gives the literal with which, in a step, a rank takes another's value or keeps its own.
    fn accumulate(&mut self, mut chosen: impl FnMut(&mut Formula, usize, u32, u32) -> Literal) {
        let wiring = &self.problem.forward().wiring;
        let mut held: Vec<_> = (0..wiring.nodes() as u32).map(|rank| self.input(rank)).collect();
        for step in 0..self.steps {
            let next = |rank: u32| {
                let mut choices = vec![(held[rank as usize], chosen(self.formula, step, rank, rank))];
                for &link in wiring.links_to(rank as usize) {
                    let from = wiring.links()[link as usize].from;
                    choices.push((held[from as usize], chosen(self.formula, step, from, rank)));
                    self.formula.load(wiring, link as usize, step, choices[choices.len() - 1].1);
                }
                self.sum(rank, Role::After(step), choices, (rank, step + 1))
            };
            held = (0..wiring.nodes() as u32).map(next).collect();
        }
        let results: Vec<_> =
            (0..).zip(held).filter(|&(rank, _)| self.is_needed_on(rank)).map(|(_, value)| value).collect();
        self.sums.results.extend(results);
    }

    fn pass_messages(&mut self, most_rounds: usize) {
        let wiring = &self.problem.forward().wiring;
        let mut known: Vec<_> = (0..wiring.nodes() as u32).map(|rank| vec![self.input(rank)]).collect();
        let choose = |formula: &mut Formula, among: &[usize]| {
            among.iter().map(|&value| (value, formula.variable())).collect::<Vec<_>>()
        };
        for step in 0..self.steps {
            let before = known.clone();
            for (link, &Link { from, to, width }) in wiring.links().iter().enumerate() {
                // More messages than parts, or than values to sum, say nothing new.
                let within_reach = self
                    .parts
                    .iter()
                    .filter(|part| self.problem.forward().distance(&part.from, from) <= step)
                    .count();
                let mut one_before = TRUE;
                for _ in 0..(width as usize * most_rounds).min(within_reach).min(before[from as usize].len())
                {
                    let (choices, used) =
                        (choose(self.formula, &before[from as usize]), self.formula.variable());
                    choices.iter().for_each(|&(_, chosen)| self.formula.clause([-chosen, used]));
                    self.formula.clause([-used, std::mem::replace(&mut one_before, used)]);
                    self.formula.load(wiring, link, step, used);
                    known[to as usize].push(self.sum(from, Role::Message(step, to), choices, (to, step + 1)));
                }
            }
        }
        for (rank, known) in (0..).zip(&known) {
            if self.is_needed_on(rank) {
                let choices = choose(self.formula, known);
                let result = self.sum(rank, Role::Result, choices, (rank, self.steps));
                self.sums.results.push(result);
            }
        }
    }
}

impl Sums {
    /// With one accumulator, all ranks of an orbit of the group make the same choices. `None` if the search is over first.
    pub fn new(
        formula: &mut Formula,
        problem: &Problem,
        [chunks, steps, most_rounds]: [usize; 3],
        group: &Group,
        control: &Control,
    ) -> Option<Self> {
        let mut sums = Self::default();
        for (parts, chunk) in
            problem.blocks().flat_map(|parts| (0..chunks as u32).map(move |chunk| (parts, chunk)))
        {
            let mut item = Item {
                formula,
                sums: &mut sums,
                problem,
                id: parts[0].id * chunks as u32 + chunk,
                parts,
                steps,
            };
            let mut choices = FxHashMap::default();
            match problem.model {
                Model::Scratch => item.pass_messages(most_rounds),
                Model::Accumulator => item.accumulate(|formula, step, from, to| {
                    let first_alike =
                        group.iter().map(|member| (member[from as usize], member[to as usize])).min();
                    *choices.entry((step, first_alike)).or_insert_with(|| formula.variable())
                }),
            }
            (!control.is_over()).then_some(())?;
        }
        Some(sums)
    }

    pub fn schedule(
        &self,
        formula: &Formula,
        problem: &Problem,
        chunks: usize,
        steps: usize,
    ) -> Result<Schedule> {
        let has_any = |value: usize| self.values[value].parts.iter().any(|&part| formula.holds(part));
        let terms = |value: &Value| {
            value
                .choices
                .iter()
                .filter(|&&(term, chosen)| formula.holds(chosen) && has_any(term))
                .map(|&(term, _)| term)
                .collect::<Vec<_>>()
        };
        if problem.model == Model::Scratch {
            let sum = |value: &Value| Sum {
                item: value.item,
                rank: value.rank,
                terms: terms(value)
                    .into_iter()
                    .map(|term| Some(term).filter(|&term| self.values[term].role != Role::Input))
                    .collect(),
                sent: match value.role {
                    Role::Message(step, to) => Some((step, to)),
                    // Nothing has it as a term, so it is left out.
                    Role::Input => Some((0, value.rank)),
                    _ => None,
                },
            };
            return Ok(weave(problem.collective, chunks, &self.values.iter().map(sum).collect::<Vec<_>>()));
        }
        let (mut moves, mut is_needed) = (vec![Vec::new(); steps], vec![false; self.values.len()]);
        self.results.iter().for_each(|&result| is_needed[result] = true);
        for (id, value @ &Value { item, rank: to, role, .. }) in self.values.iter().enumerate().rev() {
            if let (Role::After(step), true) = (role, is_needed[id]) {
                let terms = terms(value);
                terms.iter().for_each(|&term| is_needed[term] = true);
                let senders = terms.iter().map(|&term| self.values[term].rank);
                let keeps = senders.clone().any(|from| from == to);
                moves[step].extend(senders.filter(|&from| from != to).map(|from| Move {
                    item,
                    from,
                    to,
                    keeps,
                }));
            }
        }
        problem.schedule(chunks, moves)
    }
}

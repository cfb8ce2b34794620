//! Clauses for the solver, and the rounds that all encodings share.

use rustc_hash::{FxHashMap, FxHashSet};
use tutti_schedule::topology::Wiring;

use crate::Control;

pub(super) type Literal = i32;

pub(super) const TRUE: Literal = 1;
pub(super) const FALSE: Literal = -TRUE;

pub(super) struct Formula {
    solver: cadical::Solver<Control>,
    variables: Literal,
    /// By resource and step, the literals that each put a chunk on it.
    loads: FxHashMap<(usize, usize), Vec<Literal>>,
    /// For each step, and for all together: literal k says that there are more than k rounds beyond one a step.
    extra_rounds: Vec<Vec<Literal>>,
    all_extra_rounds: Vec<Literal>,
}

impl Formula {
    pub fn new() -> Self {
        let mut solver = cadical::Solver::new();
        solver.add_clause([TRUE]);
        Self {
            solver,
            variables: TRUE,
            loads: FxHashMap::default(),
            extra_rounds: Vec::new(),
            all_extra_rounds: Vec::new(),
        }
    }

    pub fn variable(&mut self) -> Literal {
        self.variables += 1;
        self.variables
    }

    pub fn clause(&mut self, literals: impl IntoIterator<Item = Literal> + Clone) {
        if !literals.clone().into_iter().any(|literal| literal == TRUE) {
            self.solver.add_clause(literals.into_iter().filter(|&literal| literal != FALSE));
        }
    }

    pub fn and(&mut self, a: Literal, b: Literal) -> Literal {
        match (a, b) {
            (FALSE, _) | (_, FALSE) => FALSE,
            (TRUE, other) | (other, TRUE) => other,
            _ => {
                let both = self.variable();
                [[-both, a, FALSE], [-both, b, FALSE], [both, -a, -b]]
                    .into_iter()
                    .for_each(|clause| self.clause(clause));
                both
            }
        }
    }

    /// Makes `sum` true exactly if one of the terms is, and forbids that two are.
    pub fn one_of(&mut self, sum: Literal, terms: &[Literal]) {
        self.clause(terms.iter().copied().chain([-sum]));
        terms.iter().for_each(|&term| self.clause([-term, sum]));
        if terms.len() > 8 {
            let two = self.count(terms, 2)[1];
            return self.clause([-two]);
        }
        for (index, &a) in terms.iter().enumerate() {
            terms[..index].iter().for_each(|&b| self.clause([-a, -b]));
        }
    }

    /// A totalizer: output k is true if more than k of the literals are. It has at most `most` outputs.
    fn count(&mut self, literals: &[Literal], most: usize) -> Vec<Literal> {
        if literals.len() < 2 {
            return literals.to_vec();
        }
        let (left, right) = literals.split_at(literals.len() / 2);
        let halves = [self.count(left, most), self.count(right, most)];
        self.add(&halves[0], &halves[1], most)
    }

    fn add(&mut self, left: &[Literal], right: &[Literal], most: usize) -> Vec<Literal> {
        let sum: Vec<_> = (0..most.min(left.len() + right.len())).map(|_| self.variable()).collect();
        for (i, &a) in [TRUE].iter().chain(left).enumerate() {
            for (j, &b) in
                [TRUE].iter().chain(right).enumerate().filter(|&(j, _)| (1..=sum.len()).contains(&(i + j)))
            {
                self.clause([-a, -b, sum[i + j - 1]]);
            }
        }
        sum
    }

    /// Makes one row of literals no greater than another, read as binary numbers.
    pub fn order(&mut self, lesser: &[Literal], greater: &[Literal]) {
        let mut equal = TRUE;
        for (&a, &b) in lesser.iter().zip(greater).filter(|(a, b)| a != b) {
            let still_equal = self.variable();
            [[-equal, -a, b], [-equal, -a, still_equal], [-equal, b, still_equal]]
                .into_iter()
                .for_each(|clause| self.clause(clause));
            equal = still_equal;
        }
    }

    /// Notes that `used` puts a chunk on a link in a step.
    pub fn load(&mut self, wiring: &Wiring, link: usize, step: usize, used: Literal) {
        wiring
            .resources_of(link)
            .for_each(|resource| self.loads.entry((resource, step)).or_default().push(used));
    }

    /// Holds all loads to the widths, with up to `extra` rounds beyond one a step. It gives up if the search is over.
    pub fn limit_loads(
        &mut self,
        wiring: &Wiring,
        steps: usize,
        extra: usize,
        control: &Control,
    ) -> Option<()> {
        for _ in 0..steps {
            let more: Vec<_> = (0..extra).map(|_| self.variable()).collect();
            more.windows(2).for_each(|pair| self.clause([-pair[1], pair[0]]));
            let so_far = std::mem::take(&mut self.all_extra_rounds);
            self.all_extra_rounds = self.add(&so_far, &more, extra + 1);
            self.extra_rounds.push(more);
            (!control.is_over()).then_some(())?;
        }
        let mut seen = FxHashSet::default();
        for ((resource, step), mut literals) in std::mem::take(&mut self.loads) {
            let width = wiring.width(resource) as usize;
            literals.sort_unstable();
            // Under a symmetry, many resources have the very same load.
            if literals.len() > width && seen.insert((step, width, literals.clone())) {
                let more_than = self.count(&literals, width * (1 + extra) + 1);
                for (rounds, &too_many) in more_than.iter().step_by(width).skip(1).enumerate() {
                    self.clause([-too_many, self.extra_rounds[step].get(rounds).copied().unwrap_or(FALSE)]);
                }
            }
            (!control.is_over()).then_some(())?;
        }
        Some(())
    }

    /// Notes that some step must have more rounds than these.
    pub fn exceed(&mut self, rounds: &[usize]) {
        let more: Vec<_> = self
            .extra_rounds
            .iter()
            .zip(rounds)
            .filter_map(|(extra, rounds)| extra.get(rounds - 1).copied())
            .collect();
        self.clause(more);
    }

    /// Searches for so many conflicts. What it learns serves later calls, also with other `extra` rounds.
    pub fn solve(&mut self, extra: usize, conflicts: i32, control: &Control) -> Option<bool> {
        self.solver.set_callbacks(Some(control.clone()));
        self.solver.set_limit("conflicts", conflicts).ok()?;
        self.solver.solve_with(self.all_extra_rounds.get(extra).map(|&too_many| -too_many))
    }

    pub fn holds(&self, literal: Literal) -> bool {
        self.solver.value(literal) == Some(true)
    }
}

//! Tries every set of sends in every step, on tiny random topologies and collectives.

use std::cell::Cell;
use std::collections::BTreeSet;

use fastrand::Rng;
use tutti_schedule::topology::{Link, Switch};
use tutti_schedule::{Collective, Kind, Part, Topology};
use tutti_synth::{Control, Model, Problem, Verdict};

use crate::is_possible;

/// For each item and rank, the sets of parts that it can send, as a set of bits.
type State = Vec<Vec<u16>>;

struct Case {
    links: Vec<Link>,
    switches: Vec<Switch>,
    /// The parts of each item.
    items: Vec<Vec<Part>>,
    ranks: usize,
    model: Model,
    /// A case that takes more tries is left out.
    tries_left: Cell<usize>,
}

fn members(sets: u16) -> impl Iterator<Item = u16> + Clone {
    (0..16).filter(move |set| sets >> set & 1 == 1)
}

/// Every disjoint sum of some of these values, with the empty one.
fn sums(values: impl Iterator<Item = u16>) -> u16 {
    values.fold(1, |sums, value| {
        members(sums).filter(|sum| sum & value == 0).fold(sums, |sums, sum| sums | 1 << (sum | value))
    })
}

impl Case {
    fn parts_of(&self, item: usize, side: impl Fn(&Part) -> bool) -> u16 {
        (0..).zip(&self.items[item]).filter(|(_, part)| side(part)).map(|(index, _)| 1 << index).sum()
    }

    fn is_done(&self, state: &State) -> bool {
        (0..self.items.len()).all(|item| {
            (0..self.ranks).all(|rank| {
                let wanted = self.parts_of(item, |part| part.to.contains(&rank));
                wanted == 0 || state[item][rank] >> wanted & 1 == 1
            })
        })
    }

    fn fits(&self, sends: &[(usize, Link, u16)], rounds: usize) -> bool {
        let load = |test: &dyn Fn(&Link) -> bool| sends.iter().filter(|(_, link, _)| test(link)).count();
        self.links.iter().all(|link| load(&|other| other == link) <= link.width as usize * rounds)
            && self.switches.iter().all(|switch| {
                load(&|link| switch.from.contains(&link.from) && switch.to.contains(&link.to))
                    <= switch.width as usize * rounds
            })
    }

    /// Adds the states that these sends, with any of the `others`, lead to.
    fn step(
        &self,
        state: &State,
        sends: &mut Vec<(usize, Link, u16)>,
        others: &[(usize, Link, u16)],
        rounds: usize,
        next: &mut BTreeSet<State>,
    ) {
        if self.tries_left.replace(self.tries_left.get().saturating_sub(1)) == 0 {
            return;
        }
        if let [send, others @ ..] = others {
            self.step(state, sends, others, rounds, next);
            sends.push(*send);
            if self.fits(sends, rounds) {
                self.step(state, sends, others, rounds, next);
            }
            sends.pop();
            return;
        }
        let mut outcomes = vec![state.clone()];
        for (item, rank) in
            sends.iter().map(|&(item, link, _)| (item, link.to as usize)).collect::<BTreeSet<_>>()
        {
            let arrivals =
                sends.iter().filter(|send| (send.0, send.1.to as usize) == (item, rank)).map(|send| send.2);
            let possible = sums(members(state[item][rank]).chain(arrivals));
            let choices: Vec<_> = if self.model == Model::Scratch {
                vec![possible]
            } else {
                members(possible & !1).map(|sum| 1 << sum).collect()
            };
            let with = |outcome: &State, choice: u16| {
                let mut outcome = outcome.clone();
                outcome[item][rank] = choice;
                outcome
            };
            outcomes = outcomes
                .iter()
                .flat_map(|outcome| choices.iter().map(|&choice| with(outcome, choice)))
                .collect();
        }
        next.extend(outcomes);
    }

    fn is_possible(&self, states: BTreeSet<State>, steps: usize, rounds: usize) -> bool {
        if steps == 0 || states.iter().any(|state| self.is_done(state)) {
            return states.iter().any(|state| self.is_done(state));
        }
        (if steps == 1 { rounds } else { 1 }..=rounds + 1 - steps).any(|now| {
            let mut next = BTreeSet::new();
            for state in &states {
                let useful = |&(item, link, value): &(usize, Link, u16)| {
                    state[item][link.to as usize] >> value & 1 == 0
                };
                let sends = (0..self.items.len()).flat_map(|item| {
                    self.links.iter().flat_map(move |&link| {
                        members(state[item][link.from as usize] & !1).map(move |value| (item, link, value))
                    })
                });
                self.step(state, &mut Vec::new(), &sends.filter(useful).collect::<Vec<_>>(), now, &mut next);
            }
            self.is_possible(next, steps - 1, rounds - now)
        })
    }

    fn start(&self) -> State {
        let own = |item| {
            (0..self.ranks).map(|rank| 1 << self.parts_of(item, |part| part.from.contains(&rank))).collect()
        };
        (0..self.items.len()).map(own).collect()
    }
}

fn random_collective(ranks: usize, rng: &mut Rng) -> Collective {
    let kinds = [
        Kind::Allreduce,
        Kind::Allreduce,
        Kind::Allreduce,
        Kind::Scan,
        Kind::Reduce,
        Kind::Broadcast,
        Kind::Gather,
        Kind::Allgather,
    ];
    if let Some(&kind) = kinds.get(rng.usize(..12)) {
        return Collective::rooted(kind, ranks, rng.usize(..ranks)).unwrap();
    }
    loop {
        let mut some = |share| (0..ranks).filter(|_| rng.f32() < share).collect::<Vec<_>>();
        let parts =
            (0..3).map(|_| Part { block: some(0.2).len().min(1), from: some(0.3), to: some(0.5) }).collect();
        if let Ok(collective) = Collective::custom(ranks, parts) {
            return collective;
        }
    }
}

#[test]
fn every_verdict_is_that_of_brute_force() {
    let (mut rng, mut verdicts) = (Rng::with_seed(5), [0; 2]);
    while verdicts.iter().any(|&count| count < 200) {
        let ranks = rng.usize(2..5);
        let mut pairs: Vec<_> =
            (0..ranks).flat_map(|a| (0..ranks).filter(move |&b| a != b).map(move |b| (a, b))).collect();
        rng.shuffle(&mut pairs);
        let (is_ring, width) = (rng.usize(..4) == 0, |rng: &mut Rng| 1 + u32::from(rng.usize(..5) == 0));
        let links: Vec<_> = match is_ring {
            true => (0..ranks).map(|rank| Link::new(rank, (rank + 1) % ranks, 1)).collect(),
            false => pairs
                .into_iter()
                .take(rng.usize(ranks..7))
                .map(|(a, b)| Link::new(a, b, width(&mut rng)))
                .collect(),
        };
        let mut side = || (0..ranks as u32).filter(|_| rng.bool()).collect();
        let switches: Vec<_> =
            (0..2).map(|_| Switch { from: side(), to: side(), width: 1 }).filter(|_| !is_ring).collect();
        let (collective, model) =
            (random_collective(ranks, &mut rng), [Model::Accumulator, Model::Scratch][rng.usize(..2)]);
        let topology = Topology::new("random", ranks, links.clone(), switches.clone()).unwrap();
        let Ok(problem) = Problem::new(&topology, collective, model) else { continue };

        let blocks: Vec<_> =
            collective.parts().chunk_by(|a, b| a.block == b.block).map(<[_]>::to_vec).collect();
        let chunks = if blocks.len() * ranks <= 3 || collective.kind() == Kind::Broadcast {
            rng.usize(1..3)
        } else {
            1
        };
        let items = blocks.iter().flat_map(|block| vec![block.clone(); chunks]).collect();
        let case = Case { links, switches, items, ranks, model, tries_left: 15_000.into() };
        let least = problem.bounds().steps.max(1);
        let (steps, extra) = (rng.usize(least..=(least + 1).min(3).max(least)), rng.usize(..2));
        let expected = case.is_possible([case.start()].into(), steps, steps + extra);
        if case.tries_left.get() == 0 {
            continue;
        }
        let about = format!(
            "{chunks} x {:?} in {steps} steps and {extra} more rounds, {model}, on {:?} with {:?}",
            collective.parts(),
            case.links,
            case.switches
        );
        assert_eq!(is_possible(&problem, [chunks, steps, steps + extra]), expected, "{about}");
        let by_solver = problem.instance_by_solver(chunks, steps, steps + extra).unwrap();
        assert!(
            matches!((by_solver, expected), (Verdict::Found(_), true) | (Verdict::Impossible(_), false)),
            "{about}"
        );
        verdicts[usize::from(expected)] += 1;

        let best = problem.least_steps(chunks, &Control::new(std::time::Duration::from_millis(20))).unwrap();
        assert!(extra > 0 || !best.is_proven() || (best.solution.steps <= steps) == expected, "{about}");
    }
}

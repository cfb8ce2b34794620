//! The formula for items that are only moved: who has which after each step, and which link brings it.
//!
//! Under a group of symmetries only one item of each orbit has variables. Each of its sends stands for one under every member.

use std::collections::BTreeMap;

use tutti_schedule::Move;
use tutti_schedule::topology::Link;

use super::formula::{FALSE, Formula, Literal, TRUE};
use super::symmetry::{Class, Group, class_under};
use crate::Control;
use crate::problem::{Cargo, Network};

struct Orbit {
    /// The item under each member of the group.
    items: Vec<u32>,
    /// Step, link and variable.
    sends: Vec<(usize, usize, Literal)>,
}

pub(super) struct Spread {
    orbits: Vec<Orbit>,
}

/// The sends of one item.
fn encode(
    formula: &mut Formula,
    network: &Network,
    cargo: &Cargo,
    steps: usize,
) -> Vec<(usize, usize, Literal)> {
    let (wiring, receivers) = (&network.wiring, cargo.receivers().collect::<Vec<_>>());
    // A rank that does not need the item may get it only while it can still pass it on.
    let last_arrival = |rank: usize| {
        steps.saturating_sub(
            receivers.iter().map(|&to| network.distances[rank][to as usize].into()).min().unwrap_or(steps),
        )
    };
    let mut has = vec![Vec::with_capacity(steps + 1); network.ranks()];
    for (rank, has) in has.iter_mut().enumerate() {
        let (first, last) = (network.distance(&cargo.from, rank as u32), last_arrival(rank));
        for after in 0..=steps {
            has.push(match after {
                _ if first == 0 || after == steps && last == steps => TRUE,
                _ if after < first => FALSE,
                _ if after > last => has[after - 1],
                _ => formula.variable(),
            });
        }
    }
    let (mut sends, mut passed_on) = (Vec::new(), vec![Vec::new(); network.ranks()]);
    for (step, rank) in (0..steps).flat_map(|step| (0..network.ranks()).map(move |rank| (step, rank))) {
        let [before, after] = [has[rank][step], has[rank][step + 1]];
        if before == after {
            continue;
        }
        let mut ways = vec![before];
        for &link in wiring.links_to(rank) {
            let from = wiring.links()[link as usize].from as usize;
            if has[from][step] != FALSE {
                let send = formula.variable();
                formula.clause([-send, has[from][step]]);
                ways.push(send);
                passed_on[from].push(send);
                sends.push((step, link as usize, send));
            }
        }
        formula.one_of(after, &ways);
    }
    for (has, passed_on) in has.iter().zip(passed_on).filter(|(has, _)| has[steps] != TRUE) {
        formula.clause(passed_on.into_iter().chain([-has[steps]]));
    }
    sends
}

impl Spread {
    /// `None` if the search is over first.
    pub fn new(
        formula: &mut Formula,
        network: &Network,
        items: &[Cargo],
        steps: usize,
        group: &Group,
        control: &Control,
    ) -> Option<Self> {
        let (wiring, mut unplaced) = (&network.wiring, BTreeMap::<Class, Vec<&Cargo>>::new());
        items.iter().for_each(|cargo| {
            unplaced.entry((cargo.from.to_vec(), cargo.to.to_vec())).or_default().push(cargo)
        });
        let mut orbits = Vec::<Orbit>::new();
        for class in unplaced.keys().cloned().collect::<Vec<_>>() {
            let mut twin: Option<Vec<_>> = None;
            while let Some(&cargo) = unplaced[&class].last().filter(|_| !control.is_over()) {
                let take = |member: &Vec<u32>| {
                    Some(unplaced.get_mut(&class_under(member, (&class.0, &class.1)))?.pop()?.id)
                };
                let orbit = Orbit {
                    items: group.iter().map(take).collect::<Option<_>>()?,
                    sends: encode(formula, network, cargo, steps),
                };
                for (member, &(step, link, send)) in
                    group.iter().flat_map(|member| orbit.sends.iter().map(move |send| (member, send)))
                {
                    let Link { from, to, .. } = wiring.links()[link];
                    formula.load(
                        wiring,
                        wiring.find(member[from as usize] as usize, member[to as usize] as usize)?,
                        step,
                        send,
                    );
                }
                // Items of one class can swap their ways, so only one order of them needs to be looked at.
                let row: Vec<_> = orbit.sends.iter().map(|&(.., send)| send).take(64).collect();
                twin.inspect(|twin| formula.order(&row, twin));
                twin = Some(row);
                orbits.push(orbit);
            }
        }
        (!control.is_over()).then_some(Self { orbits })
    }

    pub fn moves(&self, formula: &Formula, network: &Network, steps: usize, group: &Group) -> Vec<Vec<Move>> {
        let mut moves = vec![Vec::new(); steps];
        for orbit in &self.orbits {
            for &(step, link, _) in orbit.sends.iter().filter(|&&(.., send)| formula.holds(send)) {
                let Link { from, to, .. } = network.wiring.links()[link];
                let under = |(member, &item): (&Vec<u32>, &u32)| Move {
                    item,
                    from: member[from as usize],
                    to: member[to as usize],
                    keeps: false,
                };
                moves[step].extend(group.iter().zip(&orbit.items).map(under));
            }
        }
        moves
    }
}

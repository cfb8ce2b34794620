//! Brings items to the few ranks that need them. The farthest go first, each along shortest paths,
//! and every hop takes the first step in which its link has room.

use fastrand::Rng;
use rustc_hash::FxHashMap;
use tutti_schedule::Move;

use super::Pace;
use crate::problem::{Cargo, Network};

pub(super) struct Timetable<'a> {
    network: &'a Network,
    pace: Pace<'a>,
    /// By resource and step: its load and, once it is full, a later step to look at instead.
    bookings: FxHashMap<(u32, u32), (u32, Option<u32>)>,
    /// By a link's first and last switch, a step before which they never both have room.
    first_common: FxHashMap<(u32, u32), u32>,
    totals: Vec<u32>,
    steps: Vec<Vec<Move>>,
}

impl<'a> Timetable<'a> {
    pub fn new(network: &'a Network, pace: Pace<'a>) -> Self {
        let (bookings, first_common, steps) = Default::default();
        Self { network, pace, bookings, first_common, totals: vec![0; network.wiring.links().len()], steps }
    }
    fn first_free(&mut self, resource: u32, from: u32) -> u32 {
        let mut free = from;
        while let Some(&(_, Some(later))) = self.bookings.get(&(resource, free)) {
            free = later;
        }
        let mut passed = from;
        while passed < free {
            passed = self.bookings.entry((resource, passed)).or_default().1.replace(free).unwrap_or(free);
        }
        free
    }

    /// The first step from `ready` on in which a link and its switches all have room.
    fn departure(&mut self, link: usize, mut ready: u32) -> u32 {
        let wiring = &self.network.wiring;
        if let [first, .., last] = *wiring.switches_of(link) {
            let known = self.first_common.get(&(first, last)).copied().unwrap_or(0);
            let common = self.all_free(
                [first, last].map(|switch| wiring.links().len() + switch as usize).into_iter(),
                known,
            );
            self.first_common.insert((first, last), common);
            ready = ready.max(common);
        }
        self.all_free(wiring.resources_of(link), ready)
    }

    fn all_free(&mut self, resources: impl Iterator<Item = usize> + Clone, mut ready: u32) -> u32 {
        loop {
            match resources.clone().fold(ready, |step, resource| self.first_free(resource as u32, step)) {
                step if step == ready => return step,
                step => ready = step,
            }
        }
    }

    /// Takes an item one hop closer to `goal`, and returns where it then is and from which step on.
    pub fn hop(&mut self, item: u32, (from, ready): (u32, u32), goal: u32) -> Option<(u32, u32)> {
        let Network { wiring, distances } = self.network;
        let distance = |rank: u32| distances[rank as usize][goal as usize];
        let links = wiring
            .find(from as usize, goal as usize)
            .map_or(wiring.links_from(from as usize), |link| link..link + 1);
        let closer = links.filter(|&link| distance(wiring.links()[link].to) < distance(from));
        let rate = |link| (self.departure(link, ready), self.totals[link] / wiring.width(link), link);
        let (step, _, link) = closer.map(rate).min()?;
        let rounds = self.pace.rounds(step as usize)?;
        for resource in wiring.resources_of(link) {
            let (load, later) = self.bookings.entry((resource as u32, step)).or_default();
            *load += 1;
            *later = (*load as usize >= (wiring.width(resource) as usize).saturating_mul(rounds))
                .then_some(step + 1);
        }
        self.totals[link] += 1;
        self.steps.resize_with(self.steps.len().max(step as usize + 1), Vec::new);
        let to = wiring.links()[link].to;
        self.steps[step as usize].push(Move { item, from, to, keeps: false });
        Some((to, step + 1))
    }
}

pub(super) fn route(network: &Network, items: &[Cargo], pace: Pace, rng: &mut Rng) -> Option<Vec<Vec<Move>>> {
    let (ranks, mut timetable) = (network.ranks() as u32, Timetable::new(network, pace));
    let mut order: Vec<_> = items.iter().collect();
    rng.shuffle(&mut order);
    // Items that go equally far round the ranks never meet at a switch.
    order.sort_by_cached_key(|cargo| {
        (usize::MAX - network.reach(cargo), (cargo.to[0] + ranks - cargo.from[0]) % ranks)
    });
    for cargo in order {
        let mut holders: Vec<_> = cargo.from.iter().map(|&rank| (rank, 0)).collect();
        let mut goals: Vec<_> = cargo.receivers().collect();
        goals.sort_by_cached_key(|&goal| network.distance(&cargo.from, goal));
        for goal in goals {
            // Starting from the nearest, the way meets no other holder.
            let mut at =
                *holders.iter().min_by_key(|&&(rank, ready)| (network.distance(&[rank], goal), ready))?;
            while at.0 != goal {
                at = timetable.hop(cargo.id, at, goal)?;
                holders.push(at);
            }
        }
    }
    Some(timetable.steps)
}

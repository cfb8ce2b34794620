//! Brings every item to every rank. In each step it matches free links with items that their receivers
//! lack, as TACOS does (Won et al., 2024), and prefers the rarest of the sender's oldest.
//!
//! A switch in front of a group of ranks first carries what is new to the whole group.

use fastrand::Rng;
use fixedbitset::FixedBitSet;
use tutti_schedule::Move;
use tutti_schedule::topology::{Link, Wiring};

use super::Pace;
use crate::problem::{Cargo, Network};

/// How many items a link chooses among.
const CHOICES: usize = 24;

/// The items that a rank or a group has or is being sent.
#[derive(Clone, Default)]
struct Stock {
    items: FixedBitSet,
    lacking: usize,
}

impl Stock {
    fn add(&mut self, item: usize) {
        self.lacking -= usize::from(!self.items.put(item));
    }
}

/// The links into a rank that have the same first switch, or none.
struct Bundle {
    rank: usize,
    switch: Option<usize>,
    links: Vec<u32>,
    /// The stock of the ranks behind the switch, if they are several.
    group: Option<usize>,
}

struct Flood<'a> {
    wiring: &'a Wiring,
    /// Those of the ranks, and then those of the groups.
    stocks: Vec<Stock>,
    groups_of: Vec<Vec<usize>>,
    /// For each rank, what it had before this step, oldest first.
    held: Vec<Vec<u32>>,
    holders: Vec<u32>,
    /// For each link, how many of its sender's items are no longer new to the receiver, and to the receiver's group.
    passed: Vec<[u32; 2]>,
    /// For each resource, the step in which it was last used, and how often.
    loads: Vec<(u32, u32)>,
    step: usize,
    rounds: usize,
}

fn bundles(wiring: &Wiring, stocks: &mut Vec<Stock>, groups_of: &mut [Vec<usize>]) -> Vec<Bundle> {
    let (mut bundles, mut group_of_switch) = (Vec::new(), vec![None; wiring.switches().len()]);
    for rank in 0..wiring.nodes() {
        let first_switch =
            |link: &u32| wiring.switches_of(*link as usize).first().map(|&switch| switch as usize);
        let mut links = wiring.links_to(rank).to_vec();
        links.sort_by_key(first_switch);
        for links in links.chunk_by(|a, b| first_switch(a) == first_switch(b)) {
            let switch = first_switch(&links[0]);
            let group = switch.filter(|&switch| wiring.switches()[switch].to.len() > 1).map(|switch| {
                *group_of_switch[switch].get_or_insert_with(|| {
                    wiring.switches()[switch]
                        .to
                        .iter()
                        .for_each(|&member| groups_of[member as usize].push(stocks.len()));
                    stocks.push(stocks[0].clone());
                    stocks.len() - 1
                })
            });
            bundles.push(Bundle { rank, switch, links: links.to_vec(), group });
        }
    }
    bundles
}

impl Flood<'_> {
    fn is_free(&self, resource: usize) -> bool {
        let (step, load) = self.loads[resource];
        step as usize != self.step
            || (load as usize) < (self.wiring.width(resource) as usize).saturating_mul(self.rounds)
    }

    fn promise(&mut self, item: usize, rank: usize) {
        self.holders[item] += 1;
        self.groups_of[rank].iter().chain([&rank]).for_each(|&stock| self.stocks[stock].add(item));
    }

    /// The item for a link, among those that are not in a stock.
    fn choose(&mut self, link: usize, stock: usize) -> Option<usize> {
        let Link { from, to, .. } = self.wiring.links()[link];
        let (held, known) = (&self.held[from as usize], &self.stocks[stock].items);
        if self.stocks[from as usize].items.is_subset(known) {
            return None;
        }
        let passed = &mut self.passed[link][usize::from(stock != to as usize)];
        *passed += held[*passed as usize..].iter().take_while(|&&item| known[item as usize]).count() as u32;
        let new = held[*passed as usize..].iter().map(|&item| item as usize).filter(|&item| !known[item]);
        new.take(CHOICES).min_by_key(|&item| self.holders[item])
    }

    /// Sends at most one item over each link of a bundle, or over a switch one in all, so that its ranks take turns.
    fn serve(&mut self, bundle: &Bundle, stock: usize, moves: &mut Vec<Move>) -> bool {
        let (wiring, before) = (self.wiring, moves.len());
        // Switch ports meet in turn, so that each mostly finds its first choice free.
        let port = bundle.switch.map_or(1, |switch| wiring.switches()[switch].to.len());
        let turn = 1 + self.step % (wiring.nodes() / port).saturating_sub(1).max(1);
        let first = bundle.links.partition_point(|&link| {
            (wiring.links()[link as usize].from as usize) < (bundle.rank + turn * port) % wiring.nodes()
        });
        for &link in bundle.links[first..].iter().chain(&bundle.links[..first]) {
            let is_done = bundle
                .switch
                .is_some_and(|switch| moves.len() > before || !self.is_free(wiring.links().len() + switch));
            if is_done || self.stocks[stock].lacking == 0 {
                break;
            }
            let resources = wiring.resources_of(link as usize);
            if resources.clone().all(|resource| self.is_free(resource))
                && let Some(item) = self.choose(link as usize, stock)
            {
                for resource in resources {
                    let (step, load) = self.loads[resource];
                    self.loads[resource] =
                        (self.step as u32, if step as usize == self.step { load + 1 } else { 1 });
                }
                self.promise(item, bundle.rank);
                moves.push(Move {
                    item: item as u32,
                    from: wiring.links()[link as usize].from,
                    to: bundle.rank as u32,
                    keeps: false,
                });
            }
        }
        moves.len() > before
    }
}

pub(super) fn flood(network: &Network, items: &[Cargo], pace: Pace, rng: &mut Rng) -> Option<Vec<Vec<Move>>> {
    let (wiring, ranks) = (&network.wiring, network.ranks());
    let mut stocks =
        vec![Stock { items: FixedBitSet::with_capacity(items.len()), lacking: items.len() }; ranks];
    let mut groups_of = vec![Vec::new(); ranks];
    let mut bundles = bundles(wiring, &mut stocks, &mut groups_of);
    let (held, holders) = (vec![Vec::new(); ranks], vec![0; items.len()]);
    let (passed, loads) = (vec![[0; 2]; wiring.links().len()], vec![(0, 0); wiring.resources()]);
    let mut flood = Flood { wiring, stocks, groups_of, held, holders, passed, loads, step: 0, rounds: 0 };
    for (item, cargo) in items.iter().enumerate() {
        for &rank in cargo.from.iter() {
            flood.promise(item, rank as usize);
            flood.held[rank as usize].push(item as u32);
        }
    }

    let mut steps = Vec::new();
    while flood.stocks[..ranks].iter().any(|stock| stock.lacking > 0) {
        (flood.step, flood.rounds) = (steps.len(), pace.rounds(steps.len())?);
        rng.shuffle(&mut bundles);
        let mut moves = Vec::new();
        let for_groups = |bundle: &Bundle| bundle.group;
        let within_groups = |bundle: &Bundle| bundle.group.is_none().then_some(bundle.rank);
        let with_what_is_left = |bundle: &Bundle| bundle.group.map(|_| bundle.rank);
        for stock_of in [for_groups, within_groups, with_what_is_left] {
            let mut busy: Vec<_> =
                bundles.iter().filter_map(|bundle| Some((bundle, stock_of(bundle)?))).collect();
            while !busy.is_empty() {
                busy.retain(|&(bundle, stock)| flood.serve(bundle, stock, &mut moves));
            }
        }
        for sent in &mut moves {
            flood.held[sent.to as usize].push(sent.item);
            sent.item = items[sent.item as usize].id;
        }
        steps.push(moves);
    }
    Some(steps)
}

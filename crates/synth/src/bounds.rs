//! What counting shows, before any search.

use rustc_hash::{FxHashMap, FxHashSet};
use tutti_schedule::list_ranks;
use tutti_schedule::topology::Wiring;

use crate::problem::{Cargo, Form, Network};
use crate::{Problem, Ratio, Refutation};

/// Every cut is tried up to so many ranks.
const ALL_CUTS_UP_TO: usize = 10;
/// About how many links and parts are looked at, over all cuts.
const CUT_BUDGET: usize = 60_000_000;

/// What no schedule can beat.
#[derive(Debug, Clone)]
pub struct Bounds {
    /// The steps: the longest way that some data has to go.
    pub steps: usize,
    /// The rounds for each chunk in a block: the bandwidth bound.
    pub rounds_per_chunk: Ratio,
    /// What sets the bandwidth bound, in words.
    pub bottleneck: String,
    /// The most chunks that a rank sends in a round.
    fan: usize,
    /// The greatest factor by which the holders of something must grow.
    growth: Ratio,
}

/// The most chunks that these links carry in a round. Each is counted under its first switch, or under its last.
fn capacity(wiring: &Wiring, links: impl Iterator<Item = usize>) -> usize {
    let (mut unswitched, mut switched) = (0, [FxHashMap::<u32, usize>::default(), FxHashMap::default()]);
    for link in links {
        let (width, switches) = (wiring.width(link) as usize, wiring.switches_of(link));
        unswitched += if switches.is_empty() { width } else { 0 };
        switched
            .iter_mut()
            .zip(switches.first().into_iter().chain(switches.last()))
            .for_each(|(sums, &switch)| *sums.entry(switch).or_default() += width);
    }
    let limited = |sums: FxHashMap<u32, usize>| {
        sums.into_iter()
            .map(|(switch, sum)| sum.min(wiring.switches()[switch as usize].width as usize))
            .sum::<usize>()
    };
    unswitched + switched.map(limited).into_iter().min().unwrap_or(0)
}

/// Sets of ranks that may be a bottleneck, the likeliest first.
fn cuts(network: &Network) -> Vec<Vec<u32>> {
    let (n, wiring) = (network.ranks() as u32, &network.wiring);
    let those = |test: &dyn Fn(usize) -> bool| (0..n).filter(|&rank| test(rank as usize)).collect::<Vec<_>>();
    if network.ranks() <= ALL_CUTS_UP_TO {
        let mut sets: Vec<_> = (1..(1u32 << n) - 1).map(|set| those(&|rank| set >> rank & 1 == 1)).collect();
        sets.retain(|set| set.len() <= n as usize / 2);
        sets.sort_by_key(Vec::len);
        return sets;
    }
    let groups = wiring
        .switches()
        .iter()
        .flat_map(|switch| [&switch.from, &switch.to])
        .filter(|side| side.len() <= n as usize / 2);
    let links = wiring.links().iter().step_by(wiring.links().len() / 64 + 1);
    let nearer_one_end = links.map(|link| {
        those(&|rank| network.distances[link.from as usize][rank] < network.distances[link.to as usize][rank])
    });
    let prefixes = (1..=n).step_by(n as usize / 32 + 1).map(|len| (0..len).collect());
    let mut seen = FxHashSet::default();
    let sets = [vec![0], (0..n / 2).collect()]
        .into_iter()
        .chain(groups.cloned())
        .chain((0..n).map(|rank| vec![rank]));
    sets.chain(nearer_one_end).chain(prefixes).filter(|set| seen.insert(set.clone())).collect()
}

/// The groups of ranks that have switches of their own, if there are such: for each rank, its group.
fn groups(wiring: &Wiring) -> Option<Vec<u32>> {
    let widest_switch = |rank| {
        wiring
            .links_to(rank)
            .iter()
            .filter_map(|&link| wiring.switches_of(link as usize).first())
            .max_by_key(|&&switch| wiring.switches()[switch as usize].to.len())
    };
    (0..wiring.nodes()).map(|rank| widest_switch(rank).copied()).collect()
}

impl Bounds {
    pub(crate) fn new(problem: &Problem) -> Self {
        let (network, cargo) = (problem.network(), &problem.cargo);
        let wiring = &network.wiring;
        let holders =
            |cargo: &Cargo| Ratio::new(cargo.from.len() + cargo.receivers().count(), cargo.from.len());
        let mut bounds = Self {
            steps: cargo.iter().map(|cargo| network.reach(cargo)).max().unwrap_or(0),
            rounds_per_chunk: Ratio::ZERO,
            bottleneck: "nothing has to move".into(),
            fan: (0..network.ranks())
                .map(|rank| capacity(wiring, wiring.links_from(rank)))
                .max()
                .unwrap_or(0),
            growth: cargo.iter().map(holders).max().unwrap_or(Ratio::ONE),
        };
        let mut budget = CUT_BUDGET;
        for set in cuts(network) {
            let looked_at =
                cargo.len() + set.iter().map(|&rank| wiring.links_from(rank as usize).len()).sum::<usize>();
            let Some(left) = budget.checked_sub(looked_at) else { continue };
            budget = left;
            bounds.try_cut(problem, &set);
        }

        let hops = |block: &[Cargo]| {
            block.iter().map(|cargo| cargo.receivers().count().max(network.reach(cargo))).max().unwrap_or(0)
        };
        bounds.raise(problem.blocks().map(hops).sum(), capacity(wiring, 0..wiring.links().len()), || {
            "cross a link".into()
        });
        // However they are arranged, k groups need 2(k - 1) messages until each has heard from all.
        for group_of in [Some((0..network.ranks() as u32).collect()), groups(wiring)]
            .into_iter()
            .flatten()
            .filter(|_| problem.is_allreduce())
        {
            let count = group_of.iter().collect::<FxHashSet<_>>().len();
            let between = (0..wiring.links().len()).filter(|&link| {
                group_of[wiring.links()[link].from as usize] != group_of[wiring.links()[link].to as usize]
            });
            let what = if count == network.ranks() { "ranks" } else { "groups of ranks" };
            bounds.raise(2 * (count - 1), capacity(wiring, between), || {
                format!("pass among the {count} {what}")
            });
        }
        bounds
    }

    fn try_cut(&mut self, problem: &Problem, set: &[u32]) {
        let wiring = &problem.network().wiring;
        let mut is_inside = vec![false; wiring.nodes()];
        set.iter().for_each(|&rank| is_inside[rank as usize] = true);
        let inside = |rank: &u32| is_inside[*rank as usize];
        let leaves = |cargo: &Cargo| cargo.from.iter().all(inside) && !cargo.to.iter().all(inside);
        let enters = |cargo: &Cargo| {
            !cargo.from.iter().any(inside)
                && if set.len() < cargo.to.len() {
                    set.iter().any(|rank| cargo.to.binary_search(rank).is_ok())
                } else {
                    cargo.to.iter().any(inside)
                }
        };
        let out = set
            .iter()
            .flat_map(|&rank| wiring.links_from(rank as usize))
            .filter(|&link| !inside(&wiring.links()[link].to));
        let back = set
            .iter()
            .flat_map(|&rank| wiring.links_to(rank as usize))
            .map(|&link| link as usize)
            .filter(|&link| !inside(&wiring.links()[link].from));
        let mut verbs = ["leave", "enter"];
        verbs.rotate_left(usize::from(problem.form == Form::Mirror));
        let ranks = || list_ranks(&set.iter().map(|&rank| rank as usize).collect::<Vec<_>>());
        self.raise(
            problem.blocks().filter(|block| block.iter().any(leaves)).count(),
            capacity(wiring, out),
            || format!("{} {}", verbs[0], ranks()),
        );
        self.raise(
            problem.blocks().filter(|block| block.iter().any(enters)).count(),
            capacity(wiring, back),
            || format!("{} {}", verbs[1], ranks()),
        );
    }

    fn raise(&mut self, blocks: usize, width: usize, what: impl FnOnce() -> String) {
        if width > 0 && Ratio::new(blocks, width) > self.rounds_per_chunk {
            self.rounds_per_chunk = Ratio::new(blocks, width);
            self.bottleneck = format!("{blocks} block(s) must {}, over a width of {width}", what());
        }
    }

    /// The least rounds for blocks of so many chunks.
    pub fn rounds(&self, chunks: usize) -> usize {
        (self.rounds_per_chunk * chunks).ceil().to_integer()
    }

    pub(crate) fn refute(&self, chunks: usize, steps: usize, rounds: usize) -> Option<Refutation> {
        // The holders grow fastest if the steps share the rounds evenly.
        let factors = (0..steps.min(64)).map(|step| 1 + self.fan.saturating_mul((rounds + step) / steps));
        let holders = factors.fold(1, usize::saturating_mul);
        Some(Refutation::in_any_model(if steps < self.steps {
            format!("some data has {} hops to go", self.steps)
        } else if rounds < self.rounds(chunks) {
            format!("{}, which takes {} rounds", self.bottleneck, self.rounds(chunks))
        } else if holders < self.growth.ceil().to_integer() {
            format!(
                "a rank sends at most {} chunk(s) a round, so one rank's data reaches at most {holders} ranks",
                self.fan
            )
        } else {
            return None;
        }))
    }
}

//! Puts pairs of ranks in rounds, so that no host's link serves two at a time.

use itertools::{Itertools, iproduct};
use tutti_ccl::schedule::Hosts;

use super::Pair;

/// Runs lists of pairs side by side.
fn side_by_side(lists: Vec<Vec<Pair>>) -> impl Iterator<Item = Vec<Pair>> {
    let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest).map(move |step| lists.iter().filter_map(|list| list.get(step).copied()).collect())
}

/// Every two ranks, once. Hosts `a` and `b` meet on the day `a + b`, on which a host that would meet itself measures its own ranks.
pub(super) fn all_pairs(hosts: &Hosts) -> Vec<Vec<Pair>> {
    let (count, ranks) = (hosts.count(), |host| hosts.ranks_of(host).iter().copied());
    let meeting = |a: usize, b: usize| match a.cmp(&b) {
        std::cmp::Ordering::Less => iproduct!(ranks(a), ranks(b)).collect(),
        std::cmp::Ordering::Equal => ranks(a).array_combinations().map(|[a, b]| (a, b)).collect(),
        std::cmp::Ordering::Greater => Vec::new(),
    };
    (0..count)
        .flat_map(|day| side_by_side((0..count).map(|a| meeting(a, (day + count - a) % count)).collect()))
        .collect()
}

/// Any pairs.
pub(super) fn pack(pairs: Vec<Pair>, hosts: &Hosts) -> Vec<Vec<Pair>> {
    let (mut rounds, mut free_from) = (Vec::<Vec<Pair>>::new(), vec![0; hosts.count()]);
    let ranks = (0..hosts.count()).map(|host| hosts.ranks_of(host).len()).sum::<usize>();
    // In this order, neighbours in the list seldom share a rank.
    for (from, to) in pairs.into_iter().sorted_by_key(|(from, to)| (from + to) % ranks) {
        let (a, b) = (hosts.host_of(from), hosts.host_of(to));
        let round = free_from[a].max(free_from[b]);
        rounds.resize(rounds.len().max(round + 1), Vec::new());
        rounds[round].push((from, to));
        (free_from[a], free_from[b]) = (round + 1, round + 1);
    }
    rounds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_comes_once_and_no_host_twice_in_a_round() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (ranks, most_hosts) = (rng.usize(2..20), rng.usize(1..12));
            let hosts = Hosts::new((0..ranks).map(|_| rng.usize(..most_hosts)));
            let every = (0..ranks).array_combinations().map(|[a, b]| (a, b)).collect_vec();
            for rounds in [all_pairs(&hosts), pack(every.clone(), &hosts)] {
                assert_eq!(
                    rounds.iter().flatten().map(|&(a, b)| (a.min(b), a.max(b))).sorted().collect_vec(),
                    every
                );
                assert!(rounds.iter().all(|round| {
                    round
                        .iter()
                        .flat_map(|&(a, b)| [hosts.host_of(a), hosts.host_of(b)].into_iter().dedup())
                        .all_unique()
                }));
            }
        }
        assert_eq!(all_pairs(&Hosts::new(0..64)).len(), 64);
    }
}

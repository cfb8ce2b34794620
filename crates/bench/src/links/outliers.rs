//! Finds the pairs that are far behind their like, and what they have in common.

use std::collections::BTreeSet;

use itertools::{Itertools, iproduct};
use tutti_ccl::schedule::{Hosts, list_ranks};

use super::{Cells, Pair};
use crate::print::figure;
use crate::samples::{median, quantiles};

const MOST_SINGLE_PAIRS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Metric {
    Latency,
    Bandwidth,
}

fn measured(cells: &Cells) -> impl Iterator<Item = (Pair, f64)> {
    iproduct!(0..cells.len(), 0..cells.len()).filter_map(|(from, to)| Some(((from, to), cells[from][to]?)))
}

fn is_local(hosts: &Hosts, (from, to): Pair) -> bool {
    hosts.host_of(from) == hosts.host_of(to)
}

impl Metric {
    /// Between hosts, and within one. It is the better quartile, since one bad host of four spoils half of the pairs.
    fn typical(self, cells: &Cells, hosts: &Hosts) -> [f64; 2] {
        [false, true].map(|local| {
            let values =
                measured(cells).filter(|&(pair, _)| is_local(hosts, pair) == local).map(|(_, value)| value);
            quantiles(values, [if self == Self::Latency { 0.25 } else { 0.75 }])[0]
        })
    }

    pub fn outliers(self, cells: &Cells, hosts: &Hosts) -> Vec<Pair> {
        let typical = self.typical(cells, hosts);
        let stands_out =
            |&(pair, value): &(Pair, f64)| match (self, typical[usize::from(is_local(hosts, pair))]) {
                (Self::Latency, typical) => value > 3.0 * typical + 1.0,
                (Self::Bandwidth, typical) => value < typical * 2.0 / 3.0,
            };
        measured(cells).filter(stands_out).map(|(pair, _)| pair).collect()
    }

    /// Blames hosts, then ranks, and then the pairs that are left. `names` has each rank's host.
    pub fn explain(self, cells: &Cells, hosts: &Hosts, outliers: &[Pair], names: &[String]) -> Vec<String> {
        let (typical, mut unexplained) =
            (self.typical(cells, hosts), outliers.iter().copied().collect::<BTreeSet<_>>());
        let (problem, unit) =
            if self == Self::Latency { ("High latency", "us") } else { ("Low bandwidth", "GB/s") };
        let sentence = |place: String, pairs: &[Pair]| {
            let found = figure(median(pairs.iter().filter_map(|&(from, to)| cells[from][to])));
            format!(
                "{problem} {place}: {found} {unit}, where {} is typical.",
                figure(typical[usize::from(is_local(hosts, pairs[0]))])
            )
        };
        let name = |ranks: &[usize]| {
            names.get(ranks[0]).map_or(list_ranks(ranks), |host| format!("{} on {host}", list_ranks(ranks)))
        };
        let whole_hosts = (0..hosts.count()).map(|host| (hosts.ranks_of(host).to_vec(), false));
        let mut findings = Vec::new();
        for (ranks, local) in whole_hosts
            .chain(iproduct!([false, true], 0..cells.len()).map(|(local, rank)| (vec![rank], local)))
        {
            let others = (0..cells.len())
                .filter(|other| !ranks.contains(other) && is_local(hosts, (ranks[0], *other)) == local)
                .collect_vec();
            let ways: [Vec<Pair>; 2] = [
                iproduct!(ranks.clone(), others.clone()).collect(),
                iproduct!(others.clone(), ranks.clone()).collect(),
            ];
            // With one partner, either end may be at fault.
            let partners = if local {
                others.len()
            } else {
                others.iter().map(|&other| hosts.host_of(other)).unique().count()
            };
            let is_bad = |pairs: &Vec<Pair>| {
                partners > 1 && pairs.iter().all(|pair| outliers.binary_search(pair).is_ok())
            };
            let bad = ways.iter().filter(|pairs| is_bad(pairs)).flatten().copied().collect_vec();
            if bad.iter().filter(|pair| unexplained.remove(pair)).count() > 0 {
                let way = match ways.each_ref().map(is_bad) {
                    [true, true] => "to and from",
                    [true, _] => "from",
                    _ => "to",
                };
                let whom = if local { "its whole host" } else { "every other host" };
                findings.push(sentence(format!("{way} {}, with {whom}", name(&ranks)), &bad));
            }
        }
        unexplained.retain(|(from, to)| self == Self::Bandwidth || from < to);
        let single = |&(from, to): &Pair| {
            sentence(format!("from {} to {}", name(&[from]), name(&[to])), &[(from, to)])
        };
        findings.extend(unexplained.iter().take(MOST_SINGLE_PAIRS).map(single));
        let more = unexplained.len().saturating_sub(MOST_SINGLE_PAIRS);
        findings.extend((more > 0).then(|| format!("{problem} in {more} more pairs.")));
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four hosts of two ranks, which are ten times as fast with each other.
    fn findings(is_slow: impl Fn(usize, usize) -> bool) -> Vec<String> {
        let hosts = Hosts::new((0..8).map(|rank| rank / 2));
        let rate = |from: usize, to: usize| {
            if is_slow(from, to) {
                5.0
            } else if from / 2 == to / 2 {
                100.0
            } else {
                10.0
            }
        };
        let cells =
            (0..8).map(|from| (0..8).map(|to| (from != to).then(|| rate(from, to))).collect()).collect();
        let names = (0..8).map(|rank| format!("h{}", rank / 2)).collect_vec();
        Metric::Bandwidth.explain(&cells, &hosts, &Metric::Bandwidth.outliers(&cells, &hosts), &names)
    }

    #[test]
    fn blame_goes_to_the_least_that_explains_the_outliers() {
        let said = |place: &str| [format!("Low bandwidth {place}: 5.00 GB/s, where 10.0 is typical.")];
        assert!(findings(|_, _| false).is_empty());
        assert_eq!(
            findings(|from, to| (from / 2 == 1) != (to / 2 == 1)),
            said("to and from ranks 2, 3 on h1, with every other host")
        );
        assert_eq!(findings(|from, to| to == 5 && from != 4), said("to rank 5 on h2, with every other host"));
        assert_eq!(findings(|from, to| (from, to) == (0, 7)), said("from rank 0 on h0 to rank 7 on h3"));
    }
}

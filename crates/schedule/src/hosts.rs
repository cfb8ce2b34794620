//! Which ranks share a host.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Collective, Error};

/// The hosts of a group's ranks, numbered in the order of their first ranks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hosts {
    host_of: Vec<usize>,
    members: Vec<Vec<usize>>,
}

impl Hosts {
    /// From a label for each rank. Ranks with equal labels share a host.
    pub fn new<L: Hash + Eq>(labels: impl IntoIterator<Item = L>) -> Self {
        let (mut numbers, mut hosts) =
            (FxHashMap::default(), Self { host_of: Vec::new(), members: Vec::new() });
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert(hosts.members.len());
            hosts.members.resize_with(numbers.len(), Vec::new);
            hosts.members[host].push(rank);
            hosts.host_of.push(host);
        }
        hosts
    }

    /// The number of hosts.
    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The host of a rank.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The ranks of a host, ascending.
    pub fn ranks_of(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The number of ranks on the fullest host.
    pub fn most_ranks(&self) -> usize {
        self.members.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The number of hosts that have none of these ranks.
    pub fn early_hosts(&self, late: &[usize]) -> usize {
        self.count() - late.iter().map(|&rank| self.host_of(rank)).collect::<FxHashSet<_>>().len()
    }

    pub(crate) fn fewest_ranks(&self) -> usize {
        self.members.iter().map(Vec::len).min().unwrap_or(0)
    }

    /// The same collective with hosts in the place of ranks.
    pub(crate) fn collective(&self, among_ranks: Collective) -> Result<Collective, Error> {
        if among_ranks.ranks() != self.host_of.len() {
            return Err(Error::Invalid(format!(
                "the hosts have {} ranks, not those of {among_ranks}",
                self.host_of.len()
            )));
        }
        Collective::rooted(among_ranks.kind(), self.count(), self.host_of(among_ranks.root()))
    }
}

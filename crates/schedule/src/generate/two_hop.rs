//! A two-shot allreduce in which only early ranks own chunks. After the arrival, every link carries
//! at most one buffer in each direction, which is the least possible.
//!
//! It adds in the order of the direct algorithms, whoever is late: an owner keeps apart the sums of
//! the largest subtrees that have no late rank, and joins them with the late ranks' data from the leaves up.
//! Among hosts, one with any late rank is late, and each chunk has a rail as in a [hierarchy](super::hierarchy).

use std::ops::Range;

use super::builder::{Builder, input, output, scratch};
use crate::{Action, Hosts, Slot};

struct Chunk<'a> {
    hosts: &'a Hosts,
    is_late: &'a [bool],
    index: usize,
    rail: usize,
    owner: usize,
    /// The steps in which the early, and the late, hosts send to the owner.
    hops: [usize; 2],
}

impl Chunk<'_> {
    fn handler(&self, host: usize) -> usize {
        self.hosts.ranks_of(host)[self.rail]
    }

    /// Sums a host's inputs, and sends the sum to a slot of the owner.
    fn contribute(&self, b: &mut Builder, host: usize, action: Action, dst: Slot) {
        let (hop, ranks) = (self.hops[usize::from(self.is_late[host])], self.hosts.ranks_of(host));
        let mut src = input(self.index);
        if ranks.len() > 1 {
            for (&rank, action) in ranks.iter().zip(opening_then_adding()) {
                b.link(rank, self.handler(host), |link| link.send(hop - 1, action, src, scratch(self.index)));
            }
            src = scratch(self.index);
        }
        b.link(self.handler(host), self.owner, |link| link.send(hop, action, src, dst));
    }

    /// Sums a subtree of hosts at the owner, and returns its slot and the step that completes it.
    fn sum(&self, b: &mut Builder, hosts: Range<usize>) -> (Slot, usize) {
        let late = self.is_late[hosts.start];
        if self.is_late[hosts.clone()].iter().all(|&other| other == late) {
            let slot = scratch(b.chunks + hosts.start);
            hosts
                .zip(opening_then_adding())
                .for_each(|(host, action)| self.contribute(b, host, action, slot));
            return (slot, self.hops[usize::from(late)]);
        }
        let middle = hosts.start + hosts.len().next_power_of_two() / 2;
        let mut halves = [hosts.start..middle, middle..hosts.end];
        let is_lone_and_late = |half: &Range<usize>| half.len() == 1 && self.is_late[half.start];
        halves.sort_by_key(is_lone_and_late);
        let [first, second] = halves;
        let (slot, ready) = self.sum(b, first);
        if is_lone_and_late(&second) && ready < self.hops[1] {
            self.contribute(b, second.start, Action::Add, slot);
            return (slot, self.hops[1]);
        }
        let (other, other_ready) = self.sum(b, second);
        let step = ready.max(other_ready) + 1;
        b.link(self.owner, self.owner, |own| own.send(step, Action::Add, other, slot));
        (slot, step)
    }

    fn hand_out(&self, b: &mut Builder, step: usize, total: Slot) {
        let result = output(self.index);
        for host in 0..self.hosts.count() {
            let handler = self.handler(host);
            b.link(self.owner, handler, |link| link.send(step, Action::Copy, total, result));
            for &rank in self.hosts.ranks_of(host).iter().filter(|&&rank| rank != handler) {
                b.link(handler, rank, |link| link.send(step + 1, Action::Copy, result, result));
            }
        }
    }
}

fn opening_then_adding() -> impl Iterator<Item = Action> {
    std::iter::once(Action::Copy).chain(std::iter::repeat(Action::Add))
}

pub(super) fn two_hop(b: &mut Builder) {
    among(b, &Hosts::new(0..b.ranks()), 1);
}

/// Some host must be early, unless there is only one.
pub(super) fn among(b: &mut Builder, hosts: &Hosts, rails: usize) {
    let mut is_late = vec![false; hosts.count()];
    b.late.iter().for_each(|&rank| is_late[hosts.host_of(rank)] = hosts.count() > 1);
    b.late = (0..b.ranks()).filter(|&rank| is_late[hosts.host_of(rank)]).collect();
    let owners: Vec<_> = (0..hosts.count()).filter(|&host| !is_late[host]).collect();
    let collecting = usize::from(hosts.most_ranks() > 1);
    b.chunks = owners.len() * rails;
    b.arrival = Some(collecting + 1);
    for index in 0..b.chunks {
        let (rail, hops) = (index % rails, [collecting, 2 * collecting + 1]);
        let owner = hosts.ranks_of(owners[index / rails])[rail];
        let chunk = Chunk { hosts, is_late: &is_late, index, rail, owner, hops };
        let (total, step) = chunk.sum(b, 0..hosts.count());
        chunk.hand_out(b, step + 1, total);
    }
}

//! Turns a schedule among hosts into one among their ranks.
//!
//! Each of its chunks becomes one for each *rail*, and on every host one rank handles a rail. It
//! collects its host's contributions just before they are needed, does the host's transfers, and
//! hands a result out as soon as it is final. Where blocks belong to ranks, rail r carries the block
//! of each host's r-th rank.
//!
//! This relies on what all built-in algorithms of these collectives do: they keep a chunk at its own
//! index, and their copies within a rank only move it there.

use super::builder::{Builder, input, output, scratch};
use crate::{Action, Hosts, Kind, Schedule, Slot};

struct Lift<'a> {
    hosts: &'a Hosts,
    rails: usize,
    kind: Kind,
}

impl Lift<'_> {
    /// The chunk, or the host whose blocks, a slot of `host` stands for.
    fn index(&self, host: u32, slot: Slot) -> usize {
        match (self.kind, slot) {
            (Kind::Allgather, Slot::Input(_)) | (Kind::ReduceScatter, Slot::Output(_)) => host as usize,
            _ => slot.index(),
        }
    }

    /// The rails of an index, each with its chunk or block among ranks.
    fn parts(&self, index: usize) -> impl Iterator<Item = (usize, usize)> {
        let blocks = self.kind.has_block_per_rank().then(|| self.hosts.ranks_of(index));
        let rails = 0..blocks.map_or(self.rails, <[_]>::len);
        rails.map(move |rail| (rail, blocks.map_or(index * self.rails + rail, |blocks| blocks[rail])))
    }

    fn handler(&self, host: usize, rail: usize) -> usize {
        let ranks = self.hosts.ranks_of(host);
        ranks[rail % ranks.len()]
    }

    fn collect(&self, b: &mut Builder, step: usize, host: usize, index: usize) {
        let collective = b.collective;
        for (rail, part) in self.parts(index) {
            let holds = |&&rank: &&usize| {
                if self.kind == Kind::Allgather { rank == part } else { collective.input_blocks(rank) > 0 }
            };
            let src = input(if self.kind == Kind::Allgather { 0 } else { part });
            for (order, &rank) in self.hosts.ranks_of(host).iter().filter(holds).enumerate() {
                let action = if order == 0 { Action::Copy } else { Action::Add };
                b.link(rank, self.handler(host, rail), |link| link.send(step, action, src, scratch(part)));
            }
        }
    }

    fn hand_out(&self, b: &mut Builder, step: usize, host: usize, index: usize) {
        let collective = b.collective;
        for (rail, part) in self.parts(index) {
            let wants = |&&rank: &&usize| {
                if self.kind == Kind::ReduceScatter {
                    rank == part
                } else {
                    collective.output_blocks(rank) > 0
                }
            };
            let dst = output(if self.kind == Kind::ReduceScatter { 0 } else { part });
            for &rank in self.hosts.ranks_of(host).iter().filter(wants) {
                b.link(self.handler(host, rail), rank, |link| {
                    link.send(step, Action::Copy, scratch(part), dst)
                });
            }
        }
    }
}

/// `inner` is the whole schedule among hosts or, for one rank's part, the part of its host.
pub(super) fn lift(b: &mut Builder, inner: &Schedule, hosts: &Hosts, rails: usize) {
    let lift = Lift { hosts, rails, kind: b.kind() };
    if !lift.kind.has_block_per_rank() {
        b.chunks = inner.chunks * rails;
    }
    let wanted = b.only.map_or(0..hosts.count(), |rank| hosts.host_of(rank)..hosts.host_of(rank) + 1);
    let indices = if lift.kind.has_block_per_rank() { hosts.count() } else { inner.chunks };

    // For each wanted host and index, the first step of `inner` that uses it and the last that writes it.
    let mut lives = vec![(None, None); wanted.len() * indices];
    let life = |host: usize, index: usize| (host - wanted.start) * indices + index;
    inner.visit(|step, _, transfer| {
        let index = lift.index(transfer.from, transfer.src);
        for (host, writes) in [(transfer.from as usize, false), (transfer.to as usize, true)] {
            if transfer.from != transfer.to && wanted.contains(&host) {
                let (first_use, last_write) = &mut lives[life(host, index)];
                first_use.get_or_insert(step);
                *last_write = writes.then_some(step).or(*last_write);
            }
        }
    });

    // Step s of `inner` becomes step s + 1.
    let steps = inner.steps.len() + 2;
    let (mut collections, mut results) = (vec![Vec::new(); steps], vec![Vec::new(); steps]);
    for host in wanted.clone() {
        let slots = |blocks: usize| 0..blocks * inner.chunks;
        let collected = |index| lives[life(host, index)].0.unwrap_or(0);
        for index in
            slots(inner.collective.input_blocks(host)).map(|slot| lift.index(host as u32, input(slot)))
        {
            collections[collected(index)].push((host, index));
        }
        for index in
            slots(inner.collective.output_blocks(host)).map(|slot| lift.index(host as u32, output(slot)))
        {
            results[lives[life(host, index)].1.map_or(collected(index), |step| step + 1) + 1]
                .push((host, index));
        }
    }
    for step in 0..steps {
        collections[step].iter().for_each(|&(host, index)| lift.collect(b, step, host, index));
        let transfers = step
            .checked_sub(1)
            .and_then(|step| inner.steps.get(step))
            .into_iter()
            .flat_map(|step| &step.transfers);
        for transfer in transfers.filter(|transfer| transfer.from != transfer.to) {
            let action = if transfer.action == Action::Add { Action::Add } else { Action::Overwrite };
            for (rail, part) in lift.parts(lift.index(transfer.from, transfer.src)) {
                let [from, to] = [transfer.from, transfer.to].map(|host| lift.handler(host as usize, rail));
                b.link(from, to, |link| link.send(step, action, scratch(part), scratch(part)));
            }
        }
        results[step].iter().for_each(|&(host, index)| lift.hand_out(b, step, host, index));
    }
}

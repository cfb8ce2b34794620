//! Holds a [`Ballot`] over the links that will carry the call's data.
//!
//! The first rank of each host votes for it, once all of the host's ranks have told it that they are
//! there, and passes the decisions on to them. Nothing here ever waits to send to a late rank.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_schedule::Hosts;

use super::ballot::Ballot;
use crate::Result;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::relay::{Cargo, Courier, Turn};
use crate::transport::Progress;

/// Who votes.
#[derive(Clone)]
pub(crate) struct Electorate {
    /// Ranks that are late together. On one host, each rank is its own.
    pub hosts: Arc<Hosts>,
    /// The fewest hosts that start without the others.
    pub quorum: usize,
}

/// A stream of words to and from one peer.
#[derive(Default, Clone)]
struct Line {
    sent: usize,
    unflushed: bool,
    landing: u64,
}

impl Line {
    /// Sends what is left of `words`, as far as that goes without waiting.
    fn send(&mut self, courier: &mut Courier, group: &Group, peer: usize, words: &[u64]) -> Result<bool> {
        let envelope = courier.envelope(Cargo { bytes: size_of::<u64>(), contributions: 1, lowest: 0 });
        let transport = courier.router.to(group, peer);
        while let Some(word) = words.get(self.sent)
            // SAFETY: a transport copies so small a payload in the one call that accepts it.
            && unsafe { transport.send(group, peer, &envelope, std::ptr::from_ref(word).cast()) }? == Progress::Done
        {
            (self.sent, self.unflushed) = (self.sent + 1, true);
        }
        self.unflushed = self.unflushed && transport.flush(group, peer)? != Progress::Done;
        Ok(self.has_sent(words))
    }

    fn has_sent(&self, words: &[u64]) -> bool {
        self.sent == words.len() && !self.unflushed
    }

    fn receive(&mut self, courier: &mut Courier, group: &Group, peer: usize) -> Result<Option<u64>> {
        let Some(cargo) = courier.peek(group, peer)? else { return Ok(None) };
        cargo.check(size_of::<u64>())?;
        // SAFETY: the landing has room for the message, and stays in place during the call.
        let progress =
            unsafe { courier.router.to(group, peer).receive(group, peer, (&raw mut self.landing).cast()) }?;
        Ok((progress == Progress::Done).then_some(self.landing))
    }
}

#[derive(Default)]
pub(crate) struct Poll {
    ballot: Ballot,
    /// By rank.
    lines: Vec<Line>,
    decisions: Vec<u64>,
}

impl Poll {
    /// Begins a call. The rank that votes for a host returns when all of the host's ranks are there.
    pub fn open(&mut self, courier: &mut Courier, mailbox: &Mailbox, electorate: &Electorate) -> Result<()> {
        let (group, Electorate { hosts, quorum }) = (&mailbox.group, electorate);
        self.ballot.open(hosts.host_of(group.rank), hosts.count(), *quorum);
        self.decisions.clear();
        self.lines.clear();
        self.lines.resize(group.size(), Line::default());
        let (voter, others) = own_host(group, hosts);
        if voter != group.rank {
            return tell(courier, mailbox, voter, &mut self.lines[voter], &[0]);
        }
        others.iter().try_for_each(|&rank| listen(courier, mailbox, rank, &mut self.lines[rank]).map(drop))
    }

    /// Agrees on the hosts that are missing now, as a set of bits. A rank votes when all are there, or
    /// when it has heard of no new arrival for `grace`.
    pub fn missing(
        &mut self,
        courier: &mut Courier,
        mailbox: &Mailbox,
        hosts: &Hosts,
        grace: Duration,
    ) -> Result<u64> {
        let (group, everybody) = (&mailbox.group, self.ballot.everybody());
        let (voter, others) = own_host(group, hosts);
        if voter != group.rank {
            return listen(courier, mailbox, voter, &mut self.lines[voter]);
        }
        self.ballot.next_round();
        // Those who were missing before have had their grace.
        let (mut known, mut news) = (self.ballot.present(), self.decisions.is_empty().then(Instant::now));
        let mut decided = None;
        courier.drive(mailbox, |courier| {
            let mut moved = self.exchange(courier, group, hosts)?;
            if std::mem::replace(&mut known, self.ballot.present()) != known {
                news = Some(Instant::now());
            }
            if self.ballot.may_vote() {
                match news.map(|news| news.elapsed()) {
                    Some(quiet) if quiet < grace && known != everybody => return Ok(Turn::Lingers(quiet)),
                    _ => self.ballot.vote(),
                }
                moved = true;
            }
            decided = decided.or_else(|| self.ballot.count());
            // Data follows the votes on the links among the early hosts.
            let awaited = decided.map_or(self.ballot.awaited(), |early| self.owed(group, hosts, early));
            Ok(match awaited {
                None if decided.is_some() => Turn::Done,
                Some(host) if !moved && !self.ballot.may_vote() => Turn::Awaits(hosts.ranks_of(host)[0]),
                _ => Turn::Moved,
            })
        })?;
        self.decisions.push(everybody & !decided.unwrap_or(everybody));
        others
            .iter()
            .try_for_each(|&rank| tell(courier, mailbox, rank, &mut self.lines[rank], &self.decisions))?;
        Ok(self.decisions[self.decisions.len() - 1])
    }

    /// Waits for the late hosts, and leaves no vote on any link.
    pub fn close(&mut self, courier: &mut Courier, mailbox: &Mailbox, hosts: &Hosts) -> Result<()> {
        let group = &mailbox.group;
        if own_host(group, hosts).0 != group.rank {
            return Ok(());
        }
        courier.drive(mailbox, |courier| {
            let moved = self.exchange(courier, group, hosts)?;
            Ok(match self.ballot.awaited().or_else(|| self.owed(group, hosts, u64::MAX)) {
                None => Turn::Done,
                Some(_) if moved => Turn::Moved,
                Some(host) => Turn::Awaits(hosts.ranks_of(host)[0]),
            })
        })
    }

    /// Sends and reads what it can, and says whether it has read anything.
    fn exchange(&mut self, courier: &mut Courier, group: &Group, hosts: &Hosts) -> Result<bool> {
        let mut heard = false;
        for (host, peer) in other_voters(group, hosts) {
            self.lines[peer].send(courier, group, peer, self.ballot.said())?;
            while self.ballot.wants(host)
                && let Some(set) = self.lines[peer].receive(courier, group, peer)?
            {
                self.ballot.hear(host, set);
                heard = true;
            }
        }
        Ok(heard)
    }

    /// One of these hosts that has not been sent all of this one's votes.
    fn owed(&self, group: &Group, hosts: &Hosts, among: u64) -> Option<usize> {
        let is_owed = |&(host, peer): &(usize, usize)| {
            among >> host & 1 == 1 && !self.lines[peer].has_sent(self.ballot.said())
        };
        other_voters(group, hosts).find(is_owed).map(|(host, _)| host)
    }
}

/// The rank that votes for this host, and its other ranks.
fn own_host<'a>(group: &Group, hosts: &'a Hosts) -> (usize, &'a [usize]) {
    let ranks = hosts.ranks_of(hosts.host_of(group.rank));
    (ranks[0], &ranks[1..])
}

/// The other hosts, from the next one on, each with the rank that votes for it.
fn other_voters(group: &Group, hosts: &Hosts) -> impl Iterator<Item = (usize, usize)> {
    let own = hosts.host_of(group.rank);
    (own + 1..hosts.count()).chain(0..own).map(|host| (host, hosts.ranks_of(host)[0]))
}

fn tell(courier: &mut Courier, mailbox: &Mailbox, peer: usize, line: &mut Line, words: &[u64]) -> Result<()> {
    courier.drive(mailbox, |courier| {
        Ok(if line.send(courier, &mailbox.group, peer, words)? { Turn::Done } else { Turn::Awaits(peer) })
    })
}

fn listen(courier: &mut Courier, mailbox: &Mailbox, peer: usize, line: &mut Line) -> Result<u64> {
    courier.drive(mailbox, |courier| {
        Ok(line.receive(courier, &mailbox.group, peer)?.map_or(Turn::Awaits(peer), |_| Turn::Done))
    })?;
    Ok(line.landing)
}

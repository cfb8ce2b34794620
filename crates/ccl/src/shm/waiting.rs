//! How a rank waits in a group on one host: it spins, then yields, then sleeps, and between naps it looks for dead peers,
//! for the deadline, and for a send that only it can unblock.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::call::Call;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::protocol::bell::Bell;
use crate::protocol::frames::{Board, Frame, Header, Signature};
use crate::{Error, Result, interrupt};

const SPINS: u32 = 300;
/// Waking a sleeper takes tens of microseconds, which should stay small beside the wait.
pub(crate) const YIELDING: Duration = Duration::from_millis(2);
/// How often a sleeper looks around. It bounds the time to notice a death.
pub(crate) const NAP: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Patience {
    spins: u32,
    resting_since: Option<Instant>,
}

/// The rank that a resting rank waits for.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Awaited {
    pub rank: usize,
    /// Whether it waits for that rank to take a message.
    pub to_receive: bool,
}

impl Awaited {
    fn encode(self) -> u32 {
        (self.rank as u32 + 1) << 1 | u32::from(self.to_receive)
    }

    fn decode(word: u32) -> Option<Self> {
        Some(Self { rank: (word >> 1).checked_sub(1)? as usize, to_receive: word & 1 == 1 })
    }
}

fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Patience {
    #[inline]
    pub fn spin(&mut self, group: &Group) -> bool {
        let spinning = self.spins < SPINS && !group.abilities().crowded;
        if spinning {
            self.spins += 1;
            std::hint::spin_loop();
        }
        spinning
    }

    /// Yields or naps once. After a nap it returns how long this wait has been resting.
    pub fn rest(&mut self, group: &Group, bell: &Bell, ready: impl FnOnce() -> bool) -> Option<Duration> {
        let since = *self.resting_since.get_or_insert_with(Instant::now);
        if since.elapsed() < YIELDING {
            std::thread::yield_now();
            return None;
        }
        group.status(group.rank).heartbeat.store(monotonic_nanos(), Ordering::Relaxed);
        bell.sleep(NAP.min(group.settings.timeout), ready);
        Some(since.elapsed())
    }
}

impl Mailbox {
    /// Runs `rest` while telling the others whom this rank waits for. If the waits form a cycle
    /// that ends in a send to this rank, takes that message into memory instead.
    pub fn rest_or_unblock<R: Default>(&self, awaited: Awaited, rest: impl FnOnce() -> R) -> Result<R> {
        let group = &self.group;
        let awaits = |rank: usize| &group.status(rank).awaits;
        group.status(group.rank).last_awaited.store(awaited.rank as u32, Ordering::Relaxed);
        awaits(group.rank).store(awaited.encode(), Ordering::SeqCst);
        let chain = std::iter::successors(Some((group.rank, awaited)), |(_, link)| {
            Some((link.rank, Awaited::decode(awaits(link.rank).load(Ordering::SeqCst))?))
        });
        let closing = chain.take(group.size()).find(|(_, link)| link.rank == group.rank);
        let outcome = match closing {
            Some((sender, link)) if link.to_receive => {
                awaits(group.rank).store(0, Ordering::Relaxed);
                self.keep_next_from(sender).map(|kept| kept.map_or_else(rest, |_| R::default()))
            }
            _ => Ok(rest()),
        };
        awaits(group.rank).store(0, Ordering::Relaxed);
        outcome
    }

    /// Whether a rank is itself in a long wait, rather than busy or frozen.
    fn is_napping(&self, rank: usize) -> bool {
        let quiet_for =
            monotonic_nanos().saturating_sub(self.group.status(rank).heartbeat.load(Ordering::Relaxed));
        u128::from(quiet_for) <= 4 * NAP.as_nanos()
    }

    /// The rank at the end of the chain of waits that begins with `awaited`.
    pub fn holding_up(&self, awaited: usize) -> usize {
        let next =
            |&rank: &usize| Some(self.group.status(rank).last_awaited.load(Ordering::Relaxed) as usize);
        let mut chain = std::iter::successors(Some(awaited), next).take(self.group.size());
        chain.find(|&rank| !self.is_napping(rank)).unwrap_or(awaited)
    }

    /// The ranks that hold up `frame`: those that have not begun it, or else those that are stuck
    /// in it without waiting for anyone, as a frozen process is.
    fn stragglers(&self, frame: u64, awaited: usize) -> Vec<usize> {
        let group = &self.group;
        let peers = || (0..group.size()).filter(|&rank| rank != group.rank);
        let silent = |&rank: &usize| {
            group.status(rank).finished.load(Ordering::Relaxed) < frame && !self.is_napping(rank)
        };
        let absent: Vec<_> =
            peers().filter(|&rank| !group.layout.header(rank, frame).has_opened(frame)).collect();
        let absent_and_silent = absent.iter().copied().filter(silent).collect();
        let candidates = [absent_and_silent, peers().filter(silent).collect(), absent];
        candidates.into_iter().find(|ranks| !ranks.is_empty()).unwrap_or_else(|| vec![awaited])
    }
}

impl Mailbox {
    /// Rests in a frame for a message on a channel. A peer that has made another call would never send it.
    pub fn rest_for_relay(
        &self,
        patience: &mut Patience,
        frame: &Frame,
        rank: usize,
        changed: impl FnMut() -> bool,
    ) -> Result<()> {
        for peer in 0..self.group.size() {
            let header = self.header(peer, frame.number);
            if header.has_opened(frame.number) && header.signature() != frame.signature {
                return Err(self.mismatch(frame, peer, header.signature()));
            }
        }
        self.rest_in_frame(patience, frame, (rank, &self.group.layout.desk(self.group.seat).mail), changed)
    }

    fn rest_in_frame(
        &self,
        patience: &mut Patience,
        frame: &Frame,
        (rank, bell): (usize, &Bell),
        mut changed: impl FnMut() -> bool,
    ) -> Result<()> {
        let group = &self.group;
        group.check(frame.number)?;
        let mut ready = || changed() || group.layout.notice().alarm.covers(frame.number);
        let awaited = Awaited { rank, to_receive: false };
        let Some(waited) = self.rest_or_unblock(awaited, || patience.rest(group, bell, &mut ready))? else {
            return Ok(());
        };
        if ready() {
            return Ok(());
        }
        interrupt::check()?;
        // A failure in a later frame lets this one finish, but not at any price.
        if waited > 4 * NAP {
            group.check(u64::MAX)?;
        }
        for peer in 0..group.size() {
            let unfinished = || group.status(peer).finished.load(Ordering::Acquire) < frame.number;
            // Asked again afterwards, because the peer may finish and leave in between.
            if unfinished()
                && let Some(loss) = group.loss_of(peer)
                && unfinished()
            {
                return Err(loss);
            }
        }
        if waited < group.settings.timeout {
            return Ok(());
        }
        Err(Error::Timeout {
            rank: group.rank,
            missing: self.stragglers(frame.number, rank),
            waited: group.settings.timeout,
            during: Call::during(frame.sequence, frame.signature),
        })
    }
}

impl Board for Mailbox {
    type Error = Error;
    type Patience = Patience;

    #[inline]
    fn header(&self, rank: usize, frame: u64) -> &Header {
        self.group.layout.header(rank, frame)
    }

    #[inline]
    fn bell(&self, rank: usize) -> &Bell {
        &self.group.layout.desk(rank).frames
    }

    #[inline]
    fn spin(&self, patience: &mut Patience) -> bool {
        patience.spin(&self.group)
    }

    #[cold]
    fn rest(
        &self,
        patience: &mut Patience,
        frame: &Frame,
        rank: usize,
        changed: impl Fn() -> bool,
    ) -> Result<()> {
        let is_late = !frame.continues && !self.header(rank, frame.number).has_opened(frame.number);
        self.rest_in_frame(patience, frame, (rank, self.bell(rank)), changed)?;
        if let Some(since) = patience.resting_since.filter(|_| is_late) {
            self.group.tally.note(frame, rank, since.elapsed());
        }
        Ok(())
    }

    #[cold]
    fn mismatch(&self, frame: &Frame, rank: usize, theirs: Signature) -> Error {
        Call::mismatch(frame.sequence, [(self.group.rank, frame.signature), (rank, theirs)])
    }
}

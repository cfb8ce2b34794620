//! How a rank of a team waits. As a wait drags on, the rank asks the awaited peer's node how that
//! peer stands. That finds calls that disagree without ever meeting, peers that have left, cycles
//! of blocked sends, and at the deadline the rank that everybody is really waiting for.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, poll};

use super::Team;
use super::node::{News, Post};
use super::service::{Request, means_gone};
use super::team::Standing;
use crate::call::Call;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::protocol::frames::Frame;
use crate::shm::{Awaited, NAP, YIELDING};
use crate::transport::Wakers;
use crate::{Error, Result, interrupt};

/// A stall this long is not data in flight, so news of a death or of a later call's failure ends it.
const SETTLED: Duration = Duration::from_millis(300);
/// What a peer has sent before it left may still be retransmitted for this long.
const LINGERING: Duration = Duration::from_secs(3);
const PROBE_TIME: Duration = Duration::from_millis(500);
/// Sends that were blocked are taken until this much has made room for them.
const KEEP_BYTES: usize = 8 << 20;

pub(crate) struct Wait<'a> {
    pub awaited: Awaited,
    /// The collective call, if it is one.
    pub call: Option<Frame>,
    pub during: &'a dyn Fn() -> String,
}

/// A wait since its last progress.
#[derive(Default)]
pub(crate) struct Vigil<'a> {
    since: Option<Instant>,
    last_probe: Duration,
    /// When a probe first found the awaited peer gone.
    gone_since: Option<Arc<OnceLock<Instant>>>,
    /// Set while peers are told whom this rank waits for.
    announced_in: Option<&'a Team>,
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        self.announced_in.inspect(|team| team.bulletin.set_awaited(None));
    }
}

impl<'a> Vigil<'a> {
    /// Yields or sleeps once. After the first moments it returns how long the wait has been.
    pub fn sleep(&mut self, group: &Group, wakers: impl FnOnce() -> Wakers) -> Option<Duration> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < if group.abilities().crowded { YIELDING / 40 } else { YIELDING } {
            std::thread::yield_now();
            return None;
        }
        let Wakers { sockets, must_poll } = wakers();
        let limit = if must_poll { (waited / 8).min(NAP / 10) } else { waited.max(NAP / 10).min(NAP) };
        // SAFETY: a transport closes its sockets only when it is dropped, and the caller is using it.
        let mut sockets: Vec<_> = sockets
            .iter()
            .map(|&(fd, events)| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, events))
            .collect();
        _ = poll(&mut sockets, limit.try_into().ok().as_ref());
        Some(waited)
    }

    /// Lets some time pass, and returns an error if the wait is in vain.
    pub fn rest(&mut self, mailbox: &'a Mailbox, wait: Wait, wakers: impl FnOnce() -> Wakers) -> Result<()> {
        let (group, Wait { awaited, call, during }) = (&mailbox.group, wait);
        let team = Team::of(group);
        group.check(call.map_or(u64::MAX, |call| call.number))?;
        let Some(waited) = self.sleep(group, wakers) else { return Ok(()) };
        self.announced_in.insert(team).bulletin.set_awaited(Some(awaited));
        if let Some(sender) = team.bulletin.take_request_to_keep() {
            let mut kept = 0;
            while let Some(bytes) =
                (kept < KEEP_BYTES).then(|| mailbox.keep_next_from(sender)).transpose()?.flatten()
            {
                kept += bytes + 64;
            }
            if kept > 0 {
                *self = Self::default();
                return Ok(());
            }
        }
        if waited >= NAP {
            interrupt::check()?;
        }
        if waited >= SETTLED {
            group.check(u64::MAX)?;
            team.death().map_or(Ok(()), Err)?;
        }

        let gone_since = self.gone_since.get_or_insert_default();
        if gone_since.get().is_some_and(|since| since.elapsed() >= LINGERING) {
            return Err(Error::PeerLeft { rank: awaited.rank });
        }

        // The longer the wait, the likelier that the network is slow.
        let patience = (waited / 4).clamp(PROBE_TIME, 10 * PROBE_TIME);
        let probe = || Probe {
            patience,
            post: team.node.post.clone(),
            team: team.id,
            ranks: team.ranks.clone(),
            rank: group.rank,
            awaited,
        };
        let first_probe = if awaited.to_receive { YIELDING } else { SETTLED / 2 };
        if waited >= first_probe.max((self.last_probe * 2).min(self.last_probe + Duration::from_secs(1))) {
            self.last_probe = waited;
            team.node.runner.handle.spawn(probe().look(call, group.next_frame(), gone_since.clone()));
        }
        if waited < group.settings.timeout {
            return Ok(());
        }
        let probe = probe();
        let (missing, _) = team.node.runner.wait_for(async move { Ok(probe.follow().await) })?;
        // Told while this rank still shows as waiting, or it would look like the end of another's chain.
        Err(group.fail(Error::Timeout {
            rank: group.rank,
            missing: vec![missing],
            waited: group.settings.timeout,
            during: during(),
        }))
    }
}

struct Probe {
    patience: Duration,
    post: Arc<Post>,
    team: u64,
    ranks: Arc<[(u32, u32)]>,
    rank: usize,
    awaited: Awaited,
}

impl Probe {
    async fn ask<T: serde::de::DeserializeOwned>(&self, rank: usize, request: Request) -> std::io::Result<T> {
        let answer =
            tokio::time::timeout(self.patience, self.post.ask(self.ranks[rank].0 as usize, &request)).await;
        Ok(answer??.1)
    }

    async fn standing_of(&self, rank: usize) -> std::io::Result<Standing> {
        self.ask(rank, Request::Standing { team: self.team }).await
    }

    /// Follows the chain of waits. Returns the rank at its end, which is late or silent, or else the
    /// awaited one and whether the chain leads back here.
    async fn follow(&self) -> (usize, bool) {
        let mut seen = std::collections::BTreeSet::from([self.rank]);
        let mut rank = self.awaited.rank;
        while seen.insert(rank) {
            let standing = self.standing_of(rank).await.unwrap_or_default();
            if let Some((frame, error)) = standing.failure {
                self.post.spread(News::Failed { team: self.team, frame, error });
            }
            match standing.awaited {
                Some(next) => rank = next.rank,
                None => return (rank, false),
            }
        }
        (self.awaited.rank, rank == self.rank)
    }

    async fn look(self, call: Option<Frame>, frame: u64, gone_since: Arc<OnceLock<Instant>>) {
        let (peer, team) = (self.awaited.rank, self.team);
        let gone = || {
            gone_since.get_or_init(Instant::now);
            None
        };
        let finding = match self.standing_of(peer).await {
            Err(error) => means_gone(&error).then(gone).flatten(),
            Ok(Standing { failure: Some(failure), .. }) => Some(failure),
            Ok(Standing { left: true, finished, .. }) if call.is_some() && finished < frame => {
                Some((frame, Error::PeerLeft { rank: peer }))
            }
            Ok(Standing { left: true, .. }) => gone(),
            Ok(Standing { call: theirs, .. }) => call.zip(theirs).and_then(|(mine, theirs)| {
                let differ = mine.number == theirs.number && mine.signature != theirs.signature;
                differ.then(|| {
                    (
                        frame,
                        Call::mismatch(
                            mine.sequence,
                            [(self.rank, mine.signature), (peer, theirs.signature)],
                        ),
                    )
                })
            }),
        };
        match finding {
            Some((frame, error)) => self.post.spread(News::Failed { team, frame, error }),
            None if call.is_none() && self.awaited.to_receive && self.follow().await.1 => {
                _ = self.ask::<()>(peer, Request::Keep { team, sender: self.rank }).await;
            }
            None => {}
        }
    }
}

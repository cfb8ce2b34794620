//! One rank's membership of a group: who the others are, whether they live, and how the group fails.
//!
//! The ranks on this host share memory, in which each has a *seat*. In a group on one host, a
//! rank's seat is its rank. A group on several also has a [`Team`].

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tutti_vendor::mpi::Mpi;

use crate::fork::Birthplace;
use crate::late::Tally;
use crate::net::Team;
use crate::shm::{Extent, Heap, Layout, Status, Visitor};
use crate::{Error, Result, Settings};

/// A rank on this host.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Member {
    pub rank: usize,
    /// The number as which its process has signed in to the job's memory; `None` for a thread of this process.
    pub signed_in_as: Option<usize>,
    pub pid: i32,
}

/// What the ranks of a host find out together at the job's start.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Abilities {
    /// Whether every rank may and can read the ordinary memory of all others.
    pub single_copy: bool,
    /// Whether ranks must share cores, so that spinning would keep a peer from running.
    pub crowded: bool,
}

pub(crate) struct Group {
    pub rank: usize,
    size: usize,
    pub seat: usize,
    /// By seat, and so in the order of their ranks.
    pub members: Vec<Member>,
    pub layout: Layout,
    pub team: Option<Team>,
    pub settings: Settings,
    pub birthplace: Birthplace,
    /// Whether all members are threads of this process.
    pub one_process: bool,
    pub heap: Arc<Heap>,
    pub tally: Tally,
    abilities: OnceLock<Abilities>,
    failure: OnceLock<Error>,
}

impl Group {
    /// Joins a group whose shared memory on this host is `extent`.
    pub fn join(
        heap: Arc<Heap>,
        extent: Extent,
        rank: usize,
        members: Vec<Member>,
        team: Option<Team>,
        settings: Settings,
    ) -> Result<Self> {
        Ok(Self {
            rank,
            size: team.as_ref().map_or(members.len(), Team::size),
            seat: members.partition_point(|member| member.rank < rank),
            layout: Layout::new(heap.memory.map(extent)?, members.len()),
            team,
            settings,
            birthplace: Birthplace::here(),
            one_process: members.iter().all(|member| member.signed_in_as.is_none()),
            members,
            heap,
            tally: Tally::default(),
            abilities: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// `None` for a rank on another host.
    #[inline]
    pub fn seat_of(&self, rank: usize) -> Option<usize> {
        if self.team.is_none() {
            Some(rank)
        } else {
            self.members.binary_search_by_key(&rank, |member| member.rank).ok()
        }
    }

    /// Until the ranks have compared notes, the cautious answers.
    #[inline]
    pub fn abilities(&self) -> Abilities {
        self.abilities.get().copied().unwrap_or(Abilities { single_copy: false, crowded: true })
    }

    pub fn learn(&self, abilities: Abilities) {
        _ = self.abilities.set(abilities);
    }

    #[inline]
    pub fn status(&self, seat: usize) -> &Status {
        &self.layout.desk(seat).status
    }

    /// The frame after the last that this rank has finished. Across hosts, a call is one frame.
    #[inline]
    pub fn next_frame(&self) -> u64 {
        self.status(self.seat).finished.load(Ordering::Relaxed) + 1
    }

    /// Whether a member's process is gone.
    pub fn has_ended(&self, seat: usize) -> bool {
        self.members[seat].signed_in_as.is_some_and(|id| self.heap.memory.process_of(id).is_none())
    }

    /// The error for a member that will never do anything again.
    pub fn loss_of(&self, seat: usize) -> Option<Error> {
        let (rank, dead) = (self.members[seat].rank, self.has_ended(seat));
        match self.status(seat).left.load(Ordering::Acquire) {
            0 => dead.then_some(Error::PeerDied { rank }),
            _ => Some(Error::PeerLeft { rank }),
        }
    }

    /// Whether a rank has failed in `frame` or before. `u64::MAX` asks for any failure.
    #[inline]
    pub fn has_failed_by(&self, frame: u64) -> bool {
        self.layout.notice().alarm.covers(frame)
            || self.team.as_ref().is_some_and(|team| team.has_failed_by(frame))
    }

    /// Refuses work in `frame` if the group has failed by then.
    #[inline]
    pub fn check(&self, frame: u64) -> Result<()> {
        self.birthplace.check()?;
        if self.has_failed_by(frame) { Err(self.first_failure()) } else { Ok(()) }
    }

    /// Prints a line of the debug log, on the group's first rank.
    pub fn log(&self, line: impl FnOnce() -> String) {
        if self.settings.log && self.rank == 0 {
            _ = std::io::Write::write_all(&mut std::io::stderr(), format!("tutti: {}\n", line()).as_bytes());
        }
    }

    /// Refuses to start a thread where the transport does not allow one.
    pub fn check_threads(&self) -> Result<()> {
        self.team.as_ref().map_or(Ok(()), Team::check_threads)
    }

    /// Whether this rank has met, or been told of, a failure.
    pub fn has_failed_here(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Fails the group for all ranks, and returns the error that this rank should report: the first
    /// that any rank has met.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if !self.birthplace.is_here() {
            return Error::Forked;
        }
        let first = self.failure.get_or_init(|| {
            let mut told = error.clone().seen_from_afar(self.rank);
            if let Error::Aborted { reason, .. } = &mut told {
                reason.truncate(reason.floor_char_boundary(1024));
            }
            let first = self.share(self.team.as_ref().and_then(Team::failure).unwrap_or(told.clone()));
            self.team.iter().for_each(|team| team.fail(self.next_frame(), &first));
            if matches!(first, Error::PeerDied { .. } | Error::Unreachable { .. } | Error::Timeout { .. }) {
                Mpi::expect_no_orderly_end();
            }
            // A rank's own wrong argument is the more useful news to it.
            if first == told || matches!(error, Error::Invalid(_)) { error } else { first }
        });
        self.layout.notice().alarm.raise(self.next_frame());
        for desk in (0..self.members.len()).map(|seat| self.layout.desk(seat)) {
            desk.frames.ring();
            desk.mail.ring();
        }
        first.clone()
    }

    #[cold]
    fn first_failure(&self) -> Error {
        self.fail(self.team.as_ref().and_then(Team::failure).unwrap_or_else(|| self.read_report()))
    }

    /// Tells this host of `error`, unless another rank has told of one first. Returns the first.
    fn share(&self, error: Error) -> Error {
        // SAFETY: only this rank writes its report, at most once, and nobody reads it before the exchange below.
        let report = unsafe { &mut *self.layout.desk(self.seat).report.get() };
        let room = report.len() - 1;
        _ = serde_json::to_writer(&mut report[..room], &error);
        let reporter = &self.layout.notice().reporter;
        match reporter.compare_exchange(0, self.seat as u32 + 1, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => error,
            Err(_) => self.read_report(),
        }
    }

    fn read_report(&self) -> Error {
        let seat = self.layout.notice().reporter.load(Ordering::Acquire) as usize - 1;
        // SAFETY: the reporter finished writing before it named itself, and never writes again.
        let report = unsafe { &*self.layout.desk(seat).report.get() };
        let text = report.split(|&byte| byte == 0).next().unwrap_or_default();
        serde_json::from_slice(text)
            .unwrap_or_else(|_| Error::Aborted { rank: self.members[seat].rank, reason: "unknown".into() })
    }

    /// After a failure, makes sure that no member goes on using what this rank has lent. `written` is
    /// the part of that which they may write.
    #[cold]
    pub fn take_back(&self, visitor: Visitor, written: Option<(*mut u8, usize)>) {
        let began = Instant::now();
        let visiting =
            |seat| self.status(seat).visits[visitor as usize].is_under_way() && self.loss_of(seat).is_none();
        // A thread always comes back to see the alarm, but a process may be frozen. Such a reader
        // will distrust what it has read, and such a writer is left with pages that no longer matter.
        while (0..self.members.len()).any(visiting) {
            let overdue = !self.one_process && began.elapsed() > Duration::from_millis(100);
            if overdue && written.is_none_or(|(start, bytes)| self.heap.withdraw(start, bytes)) {
                return;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// A transfer also fails when its peer has died or failed, and that is the news to give. It may
    /// come a moment later: a dying process loses its memory before its locks.
    #[cold]
    pub fn explain(&self, peer: usize, symptom: Error) -> Error {
        for _ in 0..250 {
            let death = || self.team.as_ref().and_then(Team::death);
            if let Some(cause) =
                self.check(u64::MAX).err().or_else(death).or_else(|| self.loss_of(self.seat_of(peer)?))
            {
                return cause;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        symptom
    }

    /// Tells the peers that this rank will do no more. It must have no visit under way.
    pub fn leave(&self) {
        self.status(self.seat).left.store(1, Ordering::Release);
        self.team.iter().for_each(Team::leave);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.birthplace.is_here() {
            return std::mem::forget(self.team.take());
        }
        self.leave();
        if self.layout.notice().departed.fetch_add(1, Ordering::AcqRel) as usize + 1 == self.members.len() {
            self.heap.memory.release(self.layout.mapping().extent);
        }
    }
}

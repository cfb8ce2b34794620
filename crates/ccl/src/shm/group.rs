//! One rank's membership of a group: who the others are, whether they live, and how the group fails.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::buffer::{Heap, SharedBuffer};
use super::layout::{Layout, Status, Visitor};
use super::memory::{Extent, JobMemory};
use crate::fork::Birthplace;
use crate::{Element, Error, Result, Settings};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Member {
    /// The rank as which its process has signed in to the job; `None` for a thread of this process.
    pub signed_in_as: Option<usize>,
    pub pid: i32,
}

/// What the ranks of a job find out together at its start.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Abilities {
    /// Whether every rank may and can read the ordinary memory of all others.
    pub single_copy: bool,
    /// Whether ranks must share cores, so that spinning would keep a peer from running.
    pub crowded: bool,
}

pub(crate) struct Group {
    pub rank: usize,
    pub members: Vec<Member>,
    pub layout: Layout,
    pub settings: Settings,
    pub birthplace: Birthplace,
    /// Whether all ranks are threads of this process.
    pub one_process: bool,
    pub(super) heap: Arc<Heap>,
    abilities: OnceLock<Abilities>,
    failure: OnceLock<Error>,
}

impl Group {
    /// Joins the first group of a job, whose shared memory is `extent`.
    pub fn first(
        memory: Arc<JobMemory>,
        extent: Extent,
        rank: usize,
        members: Vec<Member>,
        settings: Settings,
    ) -> Result<Self> {
        Self::join(Heap::new(memory), extent, rank, members, settings)
    }

    /// Joins the group that `ranks` of this one form, in that order.
    pub fn subgroup(&self, extent: Extent, rank: usize, ranks: &[usize]) -> Result<Self> {
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        let group = Self::join(self.heap.clone(), extent, rank, members, self.settings.clone())?;
        group.learn(self.abilities());
        Ok(group)
    }

    fn join(
        heap: Arc<Heap>,
        extent: Extent,
        rank: usize,
        members: Vec<Member>,
        settings: Settings,
    ) -> Result<Self> {
        Ok(Self {
            rank,
            layout: Layout::new(heap.memory.map(extent)?, members.len()),
            settings,
            birthplace: Birthplace::here(),
            one_process: members.iter().all(|member| member.signed_in_as.is_none()),
            members,
            heap,
            abilities: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn memory(&self) -> &JobMemory {
        &self.heap.memory
    }

    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.birthplace.check()?;
        SharedBuffer::zeroed(&self.heap, len)
    }

    /// Describes buffers for peers that will use them in place.
    pub fn loans<const N: usize>(&self, buffers: [*mut u8; N]) -> [super::Loan; N] {
        let shared = self.heap.locate(buffers);
        std::array::from_fn(|index| super::Loan::new(buffers[index], shared[index]))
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
    pub fn status(&self, rank: usize) -> &Status {
        &self.layout.desk(rank).status
    }

    /// The error for `rank` if it will never do anything again.
    pub fn loss_of(&self, rank: usize) -> Option<Error> {
        let dead = self.members[rank].signed_in_as.is_some_and(|id| self.memory().process_of(id).is_none());
        match self.status(rank).left.load(Ordering::Acquire) {
            0 => dead.then_some(Error::PeerDied { rank }),
            _ => Some(Error::PeerLeft { rank }),
        }
    }

    /// Refuses work in `frame` if the group has failed by then. `u64::MAX` asks for any failure.
    #[inline]
    pub fn check(&self, frame: u64) -> Result<()> {
        self.birthplace.check()?;
        if self.layout.notice().alarm.covers(frame) { Err(self.first_failure()) } else { Ok(()) }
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
            let own_fault = matches!(error, Error::Invalid(_));
            if self.report(&error) || own_fault { error } else { self.read_report() }
        });
        self.layout.notice().alarm.raise(self.status(self.rank).finished.load(Ordering::Relaxed) + 1);
        for desk in (0..self.size()).map(|rank| self.layout.desk(rank)) {
            desk.frames.ring();
            desk.mail.ring();
        }
        first.clone()
    }

    #[cold]
    fn first_failure(&self) -> Error {
        self.fail(self.read_report())
    }

    /// Tells the group of `error`, unless another rank has told of one first.
    fn report(&self, error: &Error) -> bool {
        let report = self.layout.desk(self.rank).report.get();
        // SAFETY: only this rank writes its report, at most once, and nobody reads it before the exchange below.
        let report = unsafe { &mut *report };
        let mut error = error.clone().seen_from_afar(self.rank);
        if let Error::Aborted { reason, .. } = &mut error {
            reason.truncate(reason.floor_char_boundary(report.len() / 8));
        }
        let room = report.len() - 1;
        _ = serde_json::to_writer(&mut report[..room], &error);
        let reporter = &self.layout.notice().reporter;
        reporter.compare_exchange(0, self.rank as u32 + 1, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    fn read_report(&self) -> Error {
        let rank = self.layout.notice().reporter.load(Ordering::Acquire) as usize - 1;
        // SAFETY: the reporter finished writing before it named itself, and never writes again.
        let report = unsafe { &*self.layout.desk(rank).report.get() };
        let text = report.split(|&byte| byte == 0).next().unwrap_or_default();
        serde_json::from_slice(text).unwrap_or_else(|_| Error::Aborted { rank, reason: "unknown".into() })
    }

    /// After a failure, makes sure that no peer goes on using what this rank has lent. `written` is
    /// the part of that which peers may write.
    #[cold]
    pub fn take_back(&self, visitor: Visitor, written: (*mut u8, usize)) {
        let began = Instant::now();
        let visiting =
            |rank| self.status(rank).visits[visitor as usize].is_under_way() && self.loss_of(rank).is_none();
        // A thread always comes back to see the alarm, but a process may be frozen. Such a reader
        // will distrust what it has read, and such a writer is left with pages that no longer matter.
        while (0..self.size()).any(visiting) {
            if !self.one_process && began.elapsed() > Duration::from_millis(100) {
                return self.heap.withdraw(written.0, written.1);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// A read of a peer's memory also fails when the peer has died, and that is the news to give.
    #[cold]
    pub fn explain_failed_read(&self, rank: usize, error: Error) -> Error {
        // A dying process loses its memory before its locks.
        (0..50)
            .find_map(|_| {
                self.loss_of(rank).or_else(|| {
                    std::thread::sleep(Duration::from_millis(10));
                    None
                })
            })
            .unwrap_or(error)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.birthplace.is_here() {
            return;
        }
        self.status(self.rank).left.store(1, Ordering::Release);
        if self.layout.notice().departed.fetch_add(1, Ordering::AcqRel) as usize + 1 == self.size() {
            self.memory().release(self.layout.mapping().extent);
        }
    }
}

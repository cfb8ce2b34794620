//! Ties one launch into the streams of all the ranks that it runs. No kernel waits for this.
//!
//! Within a context, the launcher orders the streams with events. Another process, or a stream in
//! another graph, writes to the board when it arrives, and waits at a gate there.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use cudarc::driver::{CudaEvent, CudaStream, sys};
use tutti_ccl::offload::Offload;

use super::Seating;
use crate::board::{Board, Word};
use crate::{Result, driver};

/// Held by launchers while they use other threads' streams and buffers.
static LAUNCHING: RwLock<()> = RwLock::new(());

/// For a rank that leaves a call with an error, once the communicator has failed. After this, its
/// stream already waits for any launch that uses its buffers.
pub(super) fn outwait_launchers() {
    drop(LAUNCHING.write());
}

pub(super) struct Ties {
    pub stream: Arc<CudaStream>,
    pub board: Arc<Board>,
    pub seating: Seating,
    pub rank: usize,
    event: CudaEvent,
}

impl Ties {
    pub fn new(stream: Arc<CudaStream>, board: Arc<Board>, seating: Seating, rank: usize) -> Result<Self> {
        Ok(Self { event: stream.context().new_event(None)?, stream, board, seating, rank })
    }

    /// It may be used from the same context, while its rank is in the call.
    fn stream_of(&self, rank: usize) -> sys::CUstream {
        std::ptr::with_exposed_provenance_mut(self.seating.places[rank].stream as usize)
    }

    /// Keeps the other ranks of this context in their call, unless the communicator has failed.
    fn hold_ranks(comm: Offload) -> Result<RwLockReadGuard<'static, ()>> {
        let launching = LAUNCHING.read().unwrap_or_else(PoisonError::into_inner);
        Ok(comm.0.check().map(|()| launching)?)
    }

    /// Runs `enqueue` on this rank's stream after all that is in the streams of `ranks`, and before all
    /// that they get next. Those ranks must stay in their call until this has returned.
    pub fn between_events(
        &self,
        comm: Offload,
        ranks: impl Iterator<Item = usize> + Clone,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _launching = Self::hold_ranks(comm)?;
        self.tie_by_events(ranks, enqueue)
    }

    fn tie_by_events(
        &self,
        ranks: impl Iterator<Item = usize> + Clone,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (own, event) = (self.stream.cu_stream(), self.event.cu_event());
        let mut others = ranks.map(|rank| self.stream_of(rank)).filter(|&stream| stream != own).peekable();
        // SAFETY: the streams are of this context and their ranks are in the call. A wait takes the
        // event as it is at that moment, so one serves for all.
        unsafe {
            for stream in others.clone() {
                sys::cuEventRecord(event, stream).result()?;
                sys::cuStreamWaitEvent(own, event, 0).result()?;
            }
            let enqueued = enqueue();
            if others.peek().is_some() {
                sys::cuEventRecord(event, own).result()?;
            }
            others.try_for_each(|stream| sys::cuStreamWaitEvent(stream, event, 0).result())?;
            enqueued
        }
    }

    fn arrive(&self, rank: usize) -> Result<()> {
        let ops = [Word::Waiting, Word::Arrived].map(|word| self.board.write(rank, word, 1));
        self.board.enqueue(self.stream_of(rank), ops)
    }

    fn wait_at_gate(&self, rank: usize) -> Result<()> {
        let resets = [Word::Released, Word::Waiting].map(|word| self.board.write(rank, word, 0));
        self.board.enqueue(
            self.stream_of(rank),
            [self.board.wait(rank, Word::Released, 1)].into_iter().chain(resets),
        )
    }

    /// The launcher's part. It tends all streams of its context, which so stay in its cache.
    fn lead(&self, comm: Offload, enqueue: impl FnOnce(bool, bool) -> Result<()>) -> Result<()> {
        let (Self { board, seating, rank: me, .. }, own) = (self, self.stream.cu_stream());
        let (_launching, capture) = (Self::hold_ranks(comm)?, driver::capture_of(own)?);
        let (mates, mut gated) = (seating.mates.iter().copied(), Vec::new());
        for mate in mates.clone().filter(|mate| mate != me) {
            if !seating.share_context(*me, mate) || driver::capture_of(self.stream_of(mate))? != capture {
                gated.push(mate);
            }
        }
        // Streams of a context may share a queue, so none waits at a gate before all have said that they arrive.
        let mut near = gated.iter().copied().filter(|&mate| seating.share_context(*me, mate));
        near.clone().try_for_each(|mate| self.arrive(mate))?;
        self.tie_by_events(mates.filter(|mate| !gated.contains(mate)), || {
            if gated.is_empty() {
                return enqueue(capture != 0, false);
            }
            let waiting = |value| [board.write(*me, Word::Waiting, value)].into_iter();
            let arrival = |&mate| [board.wait(mate, Word::Arrived, 1), board.write(mate, Word::Arrived, 0)];
            board.enqueue(own, waiting(1).chain(gated.iter().flat_map(arrival)))?;
            enqueue(capture != 0, true)?;
            board.enqueue(
                own,
                waiting(0).chain(gated.iter().map(|&mate| board.write(mate, Word::Released, 1))),
            )
        })?;
        near.try_for_each(|mate| self.wait_at_gate(mate))
    }

    /// All ranks call this, and the launcher of each GPU runs `enqueue`, which is told whether its stream is
    /// being captured and whether any rank waits at a gate.
    pub fn around(
        &self,
        comm: Offload,
        launcher: usize,
        enqueue: impl FnOnce(bool, bool) -> Result<()>,
    ) -> Result<()> {
        let is_far = !self.seating.share_context(launcher, self.rank);
        if is_far {
            self.arrive(self.rank)?;
        } else if self.rank == launcher {
            self.lead(comm, enqueue)?;
        }
        let met = if self.seating.shares_launches { comm.barrier() } else { Ok(()) };
        if is_far {
            self.wait_at_gate(self.rank)?;
        }
        Ok(met?)
    }
}

//! Ties one launch into the streams of all the ranks that it runs. No kernel waits for this.
//!
//! Within a context, the launcher orders the streams with events. Another process, or a stream in
//! another graph, writes to the board when it arrives, and waits at a gate there.

use std::sync::{Arc, PoisonError, RwLock};

use cudarc::driver::{CudaEvent, CudaStream, sys};
use tutti_ccl::offload::{Attendance, Offload};

use super::{Note, Seating};
use crate::Result;
use crate::board::{Board, Word};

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

    /// Whether a launcher can order a rank's stream with events.
    pub fn by_events(&self, launcher: usize, rank: usize, all: &[Attendance]) -> bool {
        let places = &self.seating.places;
        places[launcher].shares_context(&places[rank])
            && Note::of(&all[launcher]).capture == Note::of(&all[rank]).capture
    }

    /// Runs `enqueue` on this rank's stream after all that is in the streams of `ranks`, and before all
    /// that they get next. Those ranks must stay in their call until this has returned.
    pub fn between_events(
        &self,
        comm: Offload,
        ranks: impl Iterator<Item = usize> + Clone,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (own, event) = (self.stream.cu_stream(), self.event.cu_event());
        let streams = ranks
            .map(|rank| std::ptr::with_exposed_provenance_mut(self.seating.places[rank].stream as usize));
        let mut others = streams.filter(|&stream| stream != own).peekable();
        let _launching = LAUNCHING.read().unwrap_or_else(PoisonError::into_inner);
        comm.0.check()?;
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

    /// All ranks call this, and the launcher of each GPU runs `enqueue`, which is told whether any rank waits at a gate.
    pub fn around(
        &self,
        comm: Offload,
        launcher: usize,
        all: &[Attendance],
        enqueue: impl FnOnce(bool) -> Result<()>,
    ) -> Result<()> {
        let Self { stream, board, seating, rank, .. } = self;
        let (me, mates) = (*rank, seating.mates.iter().copied());
        let mut gated = mates.clone().filter(|&mate| !self.by_events(launcher, mate, all));
        let is_gated = gated.clone().any(|mate| mate == me);
        let waiting = |value| [board.write(me, Word::Waiting, value)].into_iter();
        if is_gated {
            board.enqueue(stream, waiting(1).chain([board.write(me, Word::Arrived, 1)]))?;
        } else if me == launcher {
            self.between_events(comm, mates.filter(|&mate| self.by_events(me, mate, all)), || {
                if gated.clone().next().is_none() {
                    return enqueue(false);
                }
                let arrivals = gated.clone().flat_map(|mate| {
                    [board.wait(mate, Word::Arrived, 1), board.write(mate, Word::Arrived, 0)]
                });
                board.enqueue(stream, waiting(1).chain(arrivals))?;
                enqueue(true)?;
                board.enqueue(
                    stream,
                    waiting(0).chain(gated.by_ref().map(|mate| board.write(mate, Word::Released, 1))),
                )
            })?;
        }
        // Streams of a context may share a queue, so none waits at a gate before all have said that they arrive.
        let met = if seating.shares_launches { comm.barrier() } else { Ok(()) };
        if is_gated {
            board.enqueue(
                stream,
                [board.wait(me, Word::Released, 1), board.write(me, Word::Released, 0)]
                    .into_iter()
                    .chain(waiting(0)),
            )?;
        }
        Ok(met?)
    }
}

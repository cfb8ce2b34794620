//! How ranks keep in step.
//!
//! Each segment of each collective is a *frame*. A rank has [`DEPTH`] slots that only it writes, and
//! uses them in turn: a [`Header`] with its progress and the call's signature, followed by the stage.
//! Nobody acknowledges anything. Instead a rank closes frame f only when it has seen every peer's
//! header of frame f - 1. By then all have closed f - 2, so they are done with the stages and the
//! headers of f - 3, whose slot is the next to be written.

use super::bell::Bell;
use crate::sync::{AtomicU64, Ordering};

pub(crate) const DEPTH: usize = 4;

/// A flag is the frame's number, from 1, above the mark that its rank has reached. It is compared
/// modulo 2^64, so frames never run out.
const MARK_BITS: u32 = 24;

/// What the ranks of a call must agree on.
pub(crate) type Signature = u128;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Header {
    flag: AtomicU64,
    signature: [AtomicU64; 2],
}

fn flag_of(frame: u64, mark: u32) -> u64 {
    frame << MARK_BITS | u64::from(mark)
}

fn reaches(flag: u64, goal: u64) -> bool {
    flag.wrapping_sub(goal) as i64 >= 0
}

impl Header {
    /// Valid once the frame is seen to be open.
    #[inline]
    pub fn signature(&self) -> Signature {
        let word = |index: usize| Signature::from(self.signature[index].load(Ordering::Relaxed));
        word(0) | word(1) << 64
    }

    pub fn has_opened(&self, frame: u64) -> bool {
        reaches(self.flag.load(Ordering::Acquire), flag_of(frame, 0))
    }
}

/// A frame, and the call that it belongs to.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Frame {
    pub number: u64,
    /// The call's position among the communicator's calls.
    pub sequence: u64,
    pub signature: Signature,
    /// Whether the call has had a frame before this one.
    pub continues: bool,
}

/// The memory that a group shares, and its way of waiting.
pub(crate) trait Board {
    type Error;
    /// How long one wait has gone on.
    type Patience: Default;

    fn header(&self, rank: usize, frame: u64) -> &Header;
    /// The bell that `rank` rings when it publishes a mark.
    fn bell(&self, rank: usize) -> &Bell;
    /// Lets a moment pass, or returns false if it is time to rest instead.
    fn spin(&self, patience: &mut Self::Patience) -> bool;
    /// Gives up the core until `changed` holds or a little time has passed.
    fn rest(
        &self,
        patience: &mut Self::Patience,
        frame: &Frame,
        rank: usize,
        changed: impl Fn() -> bool,
    ) -> Result<(), Self::Error>;
    fn mismatch(&self, frame: &Frame, rank: usize, theirs: Signature) -> Self::Error;
}

/// One rank's place in the stream of frames.
pub(crate) struct Cursor {
    rank: usize,
    frame: Frame,
    /// The frame before, until all of its headers have been checked.
    unchecked: Option<Frame>,
    /// The highest flag seen from each rank, this one included.
    seen: Vec<u64>,
    /// The peers whose header of the current frame has not been checked.
    strangers: usize,
    /// Whether a mark was published with a hasty ring only.
    owes_ring: bool,
}

impl Cursor {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self {
            rank,
            frame: Frame::default(),
            unchecked: None,
            seen: vec![0; ranks],
            strangers: 0,
            owes_ring: false,
        }
    }

    /// The number of the open frame, or of the last one.
    #[inline]
    pub fn frame(&self) -> u64 {
        self.frame.number
    }

    /// Starts the next frame, whose slot this rank may now write. Peers see it at the first signal.
    #[inline]
    pub fn open(&mut self, sequence: u64, signature: Signature) {
        if self.strangers > 0 {
            self.unchecked = Some(self.frame);
        }
        self.frame = Frame { number: self.frame.number + 1, sequence, signature, continues: false };
        self.strangers = self.seen.len() - 1;
    }

    /// Starts the next frame of the same call.
    #[inline]
    pub fn open_next(&mut self) {
        self.open(self.frame.sequence, self.frame.signature);
        self.frame.continues = true;
    }

    /// Publishes a mark, and with it all that this rank has written.
    #[inline]
    pub fn signal(&mut self, board: &impl Board, mark: u32) {
        let (last, flag) = (self.seen[self.rank], flag_of(self.frame.number, mark));
        if reaches(last, flag) {
            return;
        }
        let header = board.header(self.rank, self.frame.number);
        if !reaches(last, flag_of(self.frame.number, 0)) {
            header.signature[0].store(self.frame.signature as u64, Ordering::Relaxed);
            header.signature[1].store((self.frame.signature >> 64) as u64, Ordering::Relaxed);
        }
        header.flag.store(flag, Ordering::Release);
        self.seen[self.rank] = flag;
        // A fence here would stall until the flag has left this core. Later it is almost free.
        board.bell(self.rank).ring_hastily();
        self.owes_ring = true;
    }

    /// Waits until each of these peers has reached its mark in this frame, with the same signature.
    /// `meanwhile` is called for each that is still missing, to prefetch what will be read next.
    #[inline]
    pub fn wait<B: Board>(
        &mut self,
        board: &B,
        goals: impl Iterator<Item = (usize, u32)> + Clone,
        meanwhile: impl Fn(usize),
    ) -> Result<(), B::Error> {
        self.check_previous(board)?;
        self.wait_in::<B, false>(board, goals, meanwhile)
    }

    /// Waits until every peer has opened this frame with the same signature.
    #[inline]
    pub fn meet_all<B: Board>(&mut self, board: &B, meanwhile: impl Fn(usize)) -> Result<(), B::Error> {
        self.check_previous(board)?;
        if self.strangers == 0 { Ok(()) } else { self.wait_in::<B, false>(board, self.openings(), meanwhile) }
    }

    /// Ends the frame. It must have been signalled.
    #[inline]
    pub fn close<B: Board>(&mut self, board: &B) -> Result<(), B::Error> {
        self.check_previous(board)?;
        self.ring_if_owed(board);
        Ok(())
    }

    fn openings(&self) -> impl Iterator<Item = (usize, u32)> + Clone + use<> {
        let me = self.rank;
        (0..self.seen.len()).filter(move |&rank| rank != me).map(|rank| (rank, 0))
    }

    #[inline]
    fn check_previous<B: Board>(&mut self, board: &B) -> Result<(), B::Error> {
        if self.unchecked.is_none() {
            return Ok(());
        }
        self.wait_in::<B, true>(board, self.openings(), |_| ())?;
        self.unchecked = None;
        Ok(())
    }

    #[inline]
    fn ring_if_owed(&mut self, board: &impl Board) {
        if std::mem::take(&mut self.owes_ring) {
            board.bell(self.rank).ring();
        }
    }

    /// Waits in this frame or the unchecked one. It polls all the goals in each round, so that their
    /// cache misses overlap.
    #[inline(always)]
    fn wait_in<B: Board, const PREVIOUS: bool>(
        &mut self,
        board: &B,
        goals: impl Iterator<Item = (usize, u32)> + Clone,
        meanwhile: impl Fn(usize),
    ) -> Result<(), B::Error> {
        let frame_of = |cursor: &Self| cursor.unchecked.filter(|_| PREVIOUS).unwrap_or(cursor.frame);
        let Frame { number, signature, .. } = frame_of(self);
        let opened = flag_of(number, 0);
        let mut patience = B::Patience::default();
        loop {
            let mut missing = None;
            for (rank, mark) in goals.clone() {
                let goal = flag_of(number, mark);
                if reaches(self.seen[rank], goal) {
                    continue;
                }
                let header = board.header(rank, number);
                let flag = header.flag.load(Ordering::Acquire);
                meanwhile(rank);
                if reaches(flag, opened) {
                    // Checked before the mark is reached, because another call may never reach it.
                    if !reaches(self.seen[rank], opened) {
                        let theirs = header.signature();
                        if theirs != signature {
                            return Err(board.mismatch(&frame_of(self), rank, theirs));
                        }
                        self.strangers -= usize::from(!PREVIOUS);
                    }
                    self.seen[rank] = flag;
                }
                if !reaches(flag, goal) {
                    missing = missing.or(Some((rank, header, flag)));
                }
            }
            let Some((rank, header, flag)) = missing else { return Ok(()) };
            if !board.spin(&mut patience) {
                self.ring_if_owed(board);
                board.rest(&mut patience, &frame_of(self), rank, || {
                    header.flag.load(Ordering::Relaxed) != flag
                })?;
            }
        }
    }
}

//! The board: a page of host memory that hosts, streams and kernels all read and write. Ranks that use
//! peer memory share one, on which each has a *seat*. Otherwise a rank has its own, and seat 0.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstream;
use tutti_ccl::offload::{Offload, SharedWords};

use crate::driver::{self, Pinned, WordOp};
use crate::{MAX_PEERS, Result};

/// Set when all waits are to end.
pub(crate) const ALARM: usize = 0;
/// A bit for each seat whose GPU will do no more.
pub(crate) const GONE: usize = 1;
/// From a kernel that gave up: bit 16, its seat in the second byte, and the awaited one in the first.
pub(crate) const VERDICT: usize = 2;
/// A bit for each seat that went in good order.
pub(crate) const RETIRED: usize = 3;
/// The agreement on late ranks.
pub(crate) const BALLOT: usize = 8;

const SEATS_AT: usize = 16;
const SEAT_WORDS: usize = 16;

/// The words of a seat. A *gate* is one that a stream waits for.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    /// The gate that says that the seat's stream has reached a call.
    Arrived,
    /// The gate that lets it go on.
    Released,
    /// The gate with the number of the last call that it has reached early.
    Early,
    /// Not 0 while its stream may be waiting for a peer.
    Waiting,
    /// The number of the last call for which the host has posted the words after this one.
    Post = 8,
}

/// Streams write only the low half of a gate, so this keeps it open for good.
const FORCED_OPEN: u64 = 1 << 40;

/// Zeroed host memory that the GPU can address.
pub(crate) struct PinnedWords {
    pinned: Pinned,
    words: SharedWords,
}

impl PinnedWords {
    /// A collective call if `shared`.
    pub fn new(comm: Offload, context: &Arc<CudaContext>, len: usize, shared: bool) -> Result<Self> {
        let words = comm.words(len, shared)?;
        // SAFETY: the words are dropped after it.
        Ok(Self { pinned: unsafe { Pinned::new(context, &words) }?, words })
    }

    pub fn address(&self) -> u64 {
        self.pinned.address
    }
}

pub(crate) struct Board(PinnedWords);

pub(crate) fn index(seat: usize, word: Word) -> usize {
    SEATS_AT + seat * SEAT_WORDS + word as usize
}

impl Board {
    /// A collective call if `shared`.
    pub fn new(comm: Offload, context: &Arc<CudaContext>, shared: bool) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(PinnedWords::new(comm, context, SEATS_AT + MAX_PEERS * SEAT_WORDS, shared)?)))
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    pub fn write(&self, seat: usize, word: Word, value: u32) -> WordOp {
        WordOp::Write(self.address() + 8 * index(seat, word) as u64, value)
    }

    pub fn wait(&self, seat: usize, gate: Word, value: u32) -> WordOp {
        WordOp::Await(self.address() + 8 * index(seat, gate) as u64, value)
    }

    pub fn enqueue(&self, stream: CUstream, ops: impl IntoIterator<Item = WordOp>) -> Result<()> {
        // SAFETY: the words are this board's, which the watchdog keeps until the stream has drained.
        unsafe { driver::enqueue_word_ops(stream, ops) }
    }

    pub fn load(&self, index: usize) -> u64 {
        self[index].load(Ordering::Acquire)
    }

    pub fn set_bits(&self, index: usize, bits: u64) {
        self[index].fetch_or(bits, Ordering::AcqRel);
    }

    /// Ends every wait of every stream, now and later.
    pub fn force_gates_open(&self) {
        for gate in [Word::Arrived, Word::Released, Word::Early] {
            (0..MAX_PEERS).for_each(|seat| self.set_bits(index(seat, gate), FORCED_OPEN));
        }
    }
}

impl std::ops::Deref for Board {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        &self.0.words
    }
}

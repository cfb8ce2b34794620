//! What lies where in a group's shared memory: a notice, then for each rank a desk, frame slots,
//! the channels that lead to it, and one lane for each peer. Pages that are never touched cost nothing.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::channel::{Channel, ChannelShape};
use super::memory::Mapping;
use crate::protocol::alarm::{Alarm, Visit};
use crate::protocol::bell::Bell;
use crate::protocol::frames::{DEPTH, Header};

/// The most ranks on one host.
pub const MAX_RANKS: usize = 1024;

/// The room for one segment's staged data.
pub(crate) const STAGE_BYTES: usize = 1 << 20;

/// The header, and what shares its first two cache lines, come before the stage. The odd number of
/// extra lines keeps the headers of different slots in different cache sets.
const SLOT_BYTES: usize = 128 + STAGE_BYTES + 128 * 2;
const PAGE: usize = 4096;
/// Keeps a prefetcher that runs past the end of a lane out of the next, which other ranks use.
const LANE_GAP: usize = PAGE + 384;

/// What is the same for all ranks.
#[repr(C, align(128))]
pub(crate) struct Notice {
    pub alarm: Alarm,
    /// One more than the rank whose report tells the first failure.
    pub reporter: AtomicU32,
    /// How many ranks have let go of this memory.
    pub departed: AtomicU32,
}

/// The two parts of a rank that use transports and lent buffers, each perhaps on a thread of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visitor {
    Collective,
    Message,
}

/// What a rank tells about itself. Peers look only when something takes long.
#[repr(C, align(128))]
pub(crate) struct Status {
    /// The last frame that it has closed.
    pub finished: AtomicU64,
    /// When it last woke up in a wait, in monotonic nanoseconds.
    pub heartbeat: AtomicU64,
    pub visits: [Visit; 2],
    /// An encoded [`Awaited`](super::Awaited), or 0.
    pub awaits: AtomicU32,
    /// The rank that it last rested for. Unlike `awaits`, this stays between two naps.
    pub last_awaited: AtomicU32,
    /// Whether it has dropped its communicator.
    pub left: AtomicU32,
}

#[repr(C)]
pub(crate) struct Desk {
    pub status: Status,
    /// Rung by this rank when it publishes a mark.
    pub frames: Bell,
    /// Rung by peers when they fill or release a cell of a channel with this rank.
    pub mail: Bell,
    /// This rank's error as JSON, ended by a zero. Written once, before `reporter` names it.
    pub report: UnsafeCell<[u8; 2 * PAGE]>,
}

pub(crate) struct Layout {
    mapping: Mapping,
    channels: ChannelShape,
    lane_bytes: usize,
    lanes_start: usize,
    rank_bytes: usize,
}

const SLOTS_START: usize = size_of::<Desk>();
const CHANNELS_START: usize = SLOTS_START + DEPTH * SLOT_BYTES;

impl Layout {
    /// The lanes' size, where they start, and the size of a rank's part.
    fn measures(ranks: usize) -> (usize, usize, usize) {
        let lane_bytes = (STAGE_BYTES / ranks.next_power_of_two()).min(STAGE_BYTES / 4);
        let lanes_start = CHANNELS_START + 2 * ranks * ChannelShape::new(ranks).bytes();
        let end = lanes_start + ranks * (lane_bytes + LANE_GAP);
        (lane_bytes, lanes_start, end.next_multiple_of(PAGE) + DEPTH * 128 * 3)
    }

    pub fn bytes(ranks: usize) -> usize {
        PAGE + ranks * Self::measures(ranks).2
    }

    pub fn new(mapping: Mapping, ranks: usize) -> Self {
        assert!(mapping.extent.len >= Self::bytes(ranks));
        let (lane_bytes, lanes_start, rank_bytes) = Self::measures(ranks);
        Self { mapping, channels: ChannelShape::new(ranks), lane_bytes, lanes_start, rank_bytes }
    }

    pub fn lane_bytes(&self) -> usize {
        self.lane_bytes
    }

    /// The lane that `from` writes for `to` until the two first trade.
    pub fn lane(&self, from: usize, to: usize) -> *mut u8 {
        self.part_of(from).wrapping_add(self.lanes_start + to * (self.lane_bytes + LANE_GAP))
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    #[inline]
    fn part_of(&self, rank: usize) -> *mut u8 {
        let offset = PAGE + rank * self.rank_bytes;
        assert!(offset + self.rank_bytes <= self.mapping.extent.len, "no such rank");
        self.mapping.start().wrapping_add(offset)
    }

    #[inline]
    pub fn notice(&self) -> &Notice {
        // SAFETY: the first page is aligned and mapped while `self` lives; it holds only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn desk(&self, rank: usize) -> &Desk {
        // SAFETY: a rank's part is aligned and mapped while `self` lives; a desk is all atomics and cells.
        unsafe { &*self.part_of(rank).cast() }
    }

    /// The start of the slot that `rank` uses for a frame.
    #[inline]
    pub fn slot(&self, rank: usize, frame: u64) -> *mut u8 {
        self.part_of(rank).wrapping_add(SLOTS_START + frame as usize % DEPTH * SLOT_BYTES)
    }

    #[inline]
    pub fn header(&self, rank: usize, frame: u64) -> &Header {
        // SAFETY: a slot is aligned and mapped while `self` lives, and begins with a header of atomics.
        unsafe { &*self.slot(rank, frame).cast() }
    }

    pub fn channel(&self, user: Visitor, from: usize, to: usize) -> Channel<'_> {
        let offset = CHANNELS_START + (2 * from + user as usize) * self.channels.bytes();
        assert!(offset + self.channels.bytes() <= self.rank_bytes, "no such rank");
        // SAFETY: the range is aligned, mapped while `self` lives, and used for this channel alone.
        unsafe { Channel::new(self.part_of(to).wrapping_add(offset), self.channels) }
    }
}

//! The executor: its source, the programs that it runs, and its launch.

mod image;
mod launch;
mod module;
mod packets;
mod variant;

pub(crate) use image::{Image, Protocol};
pub(crate) use launch::{Areas, Loaded, Programs, Scope, Venue};
pub use module::{Function, Module};
pub(crate) use variant::Functions;
pub use variant::Variant;

/// The most ranks that use each other's memory directly.
pub const MAX_PEERS: usize = 16;

const THREADS: usize = 256;
/// So many blocks are sure to fit on a multiprocessor.
pub(crate) const BLOCKS_PER_PROCESSOR: usize = 4;
/// The most sources and targets of a pass.
const MAX_OPERANDS: usize = 64;
const MARK_BITS: usize = 24;
/// The frames after which packets' flags repeat. It is short, so that every test crosses it.
const FLAG_PERIOD: usize = 4096;

// A rank's *arena* is what its peers need besides its buffers: for each block, all ranks' progress; then
// for each block, two inboxes from each rank; then for each block, two stages.

/// The most blocks of a rank that wait for peers.
pub(crate) const MAX_BLOCKS: usize = 256;
/// The most that send packets, and what one sends in a frame.
const PACKET_BLOCKS: usize = 32;
const PACKET_BYTES: usize = 2 << 10;
const STAGE_BYTES: usize = 64 << 10;
const INBOXES_AT: usize = MAX_BLOCKS * MAX_PEERS * size_of::<u64>();

fn stages_at(ranks: usize) -> usize {
    INBOXES_AT + PACKET_BLOCKS * 2 * ranks * 2 * PACKET_BYTES
}

pub(crate) fn arena_bytes(ranks: usize, blocks: usize) -> usize {
    stages_at(ranks) + blocks * 2 * STAGE_BYTES
}

/// The constants that the source shares with this crate.
const DEFINITIONS: [(&str, usize); 13] = [
    ("MAX_RANKS", MAX_PEERS),
    ("THREADS", THREADS),
    ("BLOCKS_PER_PROCESSOR", BLOCKS_PER_PROCESSOR),
    ("MAX_OPERANDS", MAX_OPERANDS),
    ("MARK_BITS", MARK_BITS),
    ("FLAG_PERIOD", FLAG_PERIOD),
    ("PACKET_BLOCKS", PACKET_BLOCKS),
    ("PACKET_BYTES", PACKET_BYTES),
    ("STAGE_BYTES", STAGE_BYTES),
    ("INBOXES_AT", INBOXES_AT),
    ("ALARM", crate::board::ALARM),
    ("GONE", crate::board::GONE),
    ("VERDICT", crate::board::VERDICT),
];

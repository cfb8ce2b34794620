//! Which way of moving data pays at which size, as measured on AMD EPYC and Intel Xeon hosts.

use tutti_kernels::{Stores, is_amd};
use tutti_schedule::plan::Access;
use tutti_schedule::{Collective, Kind};

use super::Reach;
use crate::shm::INLINE_BYTES;

/// The bytes in a rank's largest buffer.
fn buffer_bytes(collective: Collective, block_bytes: usize) -> usize {
    block_bytes.saturating_mul(if collective.kind().has_block_per_rank() { collective.ranks() } else { 1 })
}

/// Whether using peers' buffers in place is worth its two extra waits: for their addresses, and
/// for the peers to finish. All ranks must get the same answer.
pub(crate) fn direct_pays(collective: Collective, block_bytes: usize) -> bool {
    // A staged allreduce takes two waits as well, or has every rank read everything.
    let readers = if collective.kind() == Kind::Allreduce { collective.ranks().clamp(2, 5) - 1 } else { 1 };
    buffer_bytes(collective, block_bytes).saturating_mul(readers) >= 8 << 10
}

/// Whether one copy by the kernel, with its system call and page pinning, beats two of ours. It
/// does not where the data must then be summed, where several ranks would pin the same pages, or
/// where streaming stores count.
pub(crate) fn kernel_copy_pays(collective: Collective, block_bytes: usize, addresses: [usize; 2]) -> bool {
    let both_ways = match collective.kind() {
        Kind::Allgather => collective.ranks() == 2,
        kind => matches!(kind, Kind::Alltoall | Kind::Sendrecv),
    };
    let one_way = match collective.kind() {
        Kind::Broadcast => collective.ranks() == 2,
        kind => matches!(kind, Kind::Gather | Kind::Scatter),
    };
    // The kernel copies with `rep movsb`, which on AMD is five times slower if, within their pages,
    // the destination is 1 to 31 bytes after the source. Addresses that are aligned alike avoid that,
    // and this rank's stand in for the peers'.
    let suits = match is_amd() {
        true => {
            both_ways
                && block_bytes >= 4 * KERNEL_COPY_FROM
                && ((addresses[0] ^ addresses[1]) | block_bytes).is_multiple_of(32)
        }
        false => (both_ways || one_way) && block_bytes >= KERNEL_COPY_FROM,
    };
    suits && buffer_bytes(collective, block_bytes) <= 16 << 20
}

const KERNEL_COPY_FROM: usize = 128 << 10;

/// Whether to lend a message's buffer to its receiver. Smaller messages are copied, so that their
/// send returns at once.
pub(crate) fn lending_pays(bytes: usize, through_kernel: bool) -> bool {
    if through_kernel { (KERNEL_COPY_FROM..=16 << 20).contains(&bytes) } else { bytes >= 16 << 10 }
}

pub(super) fn access(collective: Collective, block_bytes: usize, reach: Reach) -> Access {
    match reach {
        // So little travels in the cache lines of its flag.
        Reach::Staged if buffer_bytes(collective, block_bytes) <= INLINE_BYTES => Access::Staged,
        Reach::Staged => Access::Traded,
        Reach::Kernel | Reach::Readable => Access::Read,
        // Otherwise the root would do all the copying.
        Reach::Direct if collective.kind() == Kind::Gather => Access::WriteFirst,
        Reach::Direct => Access::ReadWrite,
    }
}

/// How much a rank stages at a time. With its input and output it stays in a second-level cache.
pub(crate) const SEGMENT_BYTES: usize = 256 << 10;

/// How to write results, when each of so many ranks touches `bytes`. On AMD the last-level cache is
/// worth using until it is full. On other servers it is no faster than memory once ranks share it.
pub(crate) fn stores_for(bytes: usize, ranks: usize) -> Stores {
    let shared_cache = if !is_amd() && bytes > 11 << 18 { 16 << 20 } else { 48 << 20 };
    if bytes.saturating_mul(ranks) > shared_cache { Stores::Streaming } else { Stores::Cached }
}

/// Whether ranks of one host that can read each other's memory gain by working ahead of a late one. After
/// its arrival an owner still reads log2 n + 1 chunks, which is too much of a buffer among few ranks.
pub(super) fn two_hop_pays(ranks: usize, bytes: usize) -> bool {
    ranks >= 7 && bytes >= 32 << 20
}

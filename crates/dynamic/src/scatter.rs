//! A scatter of large blocks that lie apart on the host. Packing would leave the root with all the copying, twice
//! over. As messages, all ranks fetch their blocks at once.

use tutti_ccl::offload::Offload;
use tutti_ccl::{Communicator, Direction, Kind, Message, RawCall};

use crate::memory::pointer;
use crate::{Region, Result};

const LEAST_BLOCK_BYTES: usize = 128 << 10;
/// No program can use it.
const TAG: u64 = 1 << 32;

pub(crate) fn suits(call: RawCall) -> bool {
    call.kind == Kind::Scatter && call.counts.largest().saturating_mul(call.dtype.size()) >= LEAST_BLOCK_BYTES
}

/// # Safety
/// The blocks must be those of the call, and valid during it.
pub(crate) unsafe fn run(comm: &Communicator, raw: RawCall, blocks: &[Region], output: Region) -> Result<()> {
    let RawCall { dtype, root, .. } = raw;
    Offload(comm).compare(raw)?;
    let message = |direction, peer, block: Region| Message {
        direction,
        peer,
        tag: TAG,
        dtype,
        buffer: pointer(block.address),
        bytes: block.len * dtype.size(),
    };
    // SAFETY: the caller's promise, and the messages are through before this returns.
    unsafe {
        if comm.rank() != root {
            return Ok(comm.transfer_raw([message(Direction::In, root, output)]).map(drop)?);
        }
        let peers = (0..comm.size()).filter(|&peer| peer != root);
        let sends: Vec<_> = peers.map(|peer| message(Direction::Out, peer, blocks[peer])).collect();
        let copy_own =
            || pointer(blocks[root].address).copy_to(pointer(output.address), output.len * dtype.size());
        // The output may be one of the other blocks.
        let extent = |block: &Region| block.address..block.address + (block.len * dtype.size()) as u64;
        let is_in_the_way = |send: &Message| {
            let [sent, written] = [&blocks[send.peer], &output].map(extent);
            sent.start < written.end && written.start < sent.end
        };
        if sends.iter().any(is_in_the_way) {
            return Ok(comm.transfer_raw_during(&sends, || ()).map(|()| copy_own())?);
        }
        Ok(comm.transfer_raw_during(&sends, copy_own)?)
    }
}

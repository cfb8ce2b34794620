//! A gather or scatter of large blocks that lie apart on the host. Packing would leave the root with all the
//! copying, twice over. As messages, each block goes straight to its place.

use tutti_ccl::offload::{Attendance, Call, Offload};
use tutti_ccl::{Communicator, Direction, Kind, Message, RawCall};

use crate::memory::pointer;
use crate::{Region, Result};

const LEAST_BLOCK_BYTES: usize = 128 << 10;
/// No program can use it.
const TAG: u64 = 1 << 32;

pub(crate) fn suits(call: RawCall) -> bool {
    matches!(call.kind, Kind::Gather | Kind::Scatter)
        && call.counts.largest() * call.dtype.size() >= LEAST_BLOCK_BYTES
}

/// # Safety
/// The blocks must be those of the call, and valid during it.
pub(crate) unsafe fn run(
    comm: &Communicator,
    raw: RawCall,
    [inputs, outputs]: &[Vec<Region>; 2],
) -> Result<()> {
    let (RawCall { kind, dtype, root, counts, .. }, mut call) =
        (raw, Call::with_counts(raw.kind, raw.dtype, raw.counts));
    call.root = root;
    let own = Offload::attendance(&call, counts, 0, Default::default());
    Offload(comm).meet(comm.calls_made() + 1, &own, &mut vec![Attendance::default(); comm.size()])?;

    let message = |direction, peer, block: &Region| Message {
        direction,
        peer,
        tag: TAG,
        dtype,
        buffer: pointer(block.address),
        bytes: block.len * dtype.size(),
    };
    let (all, one, at_root, elsewhere) = match kind {
        Kind::Gather => (outputs, &inputs[0], Direction::In, Direction::Out),
        _ => (inputs, &outputs[0], Direction::Out, Direction::In),
    };
    // SAFETY: the caller's promise, and the messages are through before this returns.
    unsafe {
        if comm.rank() != root {
            return Ok(comm.transfer_raw([message(elsewhere, root, one)]).map(drop)?);
        }
        let peers = (0..comm.size()).filter(|&peer| peer != root);
        let messages: Vec<_> = peers.map(|peer| message(at_root, peer, &all[peer])).collect();
        let (from, to) = if kind == Kind::Gather { (one, &all[root]) } else { (&all[root], one) };
        let copy_own = || {
            if from.len > 0 {
                pointer(from.address).copy_to(pointer(to.address), from.len * dtype.size());
            }
        };
        Ok(comm.transfer_raw_during(&messages, copy_own)?)
    }
}

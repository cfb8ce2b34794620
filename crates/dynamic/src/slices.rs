//! Calls whose blocks lie apart. A slice of every block is packed into a small buffer, which stays in the cache
//! and does not grow with the call.

use tutti_ccl::offload::Offload;
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::{Area, Counts, OwnedCounts};
use tutti_ccl::{Communicator, RawBuffers, RawCall};

use crate::memory::Executor;
use crate::{Error, Region, Result, Side, scatter};

const LEAST_SLICE_BYTES: usize = 16 << 10;

/// The blocks of one side, with their lengths in elements.
fn blocks(
    side: &Side,
    area: Area,
    call: RawCall,
    (collective, rank): (Collective, usize),
    width: usize,
) -> Result<Vec<Region>> {
    let (name, number, block_id): (_, _, fn(Collective, usize, usize) -> usize) = match area {
        Area::Input => ("input", collective.input_blocks(rank), Collective::input_block_id),
        _ => ("output", collective.output_blocks(rank), Collective::output_block_id),
    };
    let needed: Vec<_> =
        (0..number).map(|index| Counts::of(call.counts, block_id(collective, rank, index))).collect();
    let (fits, addresses): (bool, Vec<_>) = match side {
        Side::Blocks(given) => (
            given.iter().map(|block| block.len * width).eq(needed.iter().copied()),
            given.iter().map(|block| block.address).collect(),
        ),
        Side::Flat(all) if call.counts.before(collective, rank, area, number) != all.len * width => {
            (false, Vec::new())
        }
        Side::Flat(all) => {
            let offsets = needed.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
            (true, offsets.map(|offset| all.address + (offset * call.dtype.size()) as u64).collect())
        }
    };
    if !fits && number > 0 {
        let needed: Vec<_> = needed.iter().map(|len| len / width).collect();
        return Err(Error::invalid(format!(
            "the {name} of this {} must have blocks of {needed:?} elements",
            call.kind
        )));
    }
    Ok(addresses.into_iter().zip(needed).map(|(address, len)| Region { address, len }).collect())
}

/// # Safety
/// The sides must be the executor's kind of memory, and valid until it has carried the call out.
pub(crate) unsafe fn run<E: Executor>(
    comm: &Communicator,
    executor: &mut E,
    call: RawCall,
    [input, output]: [&Side; 2],
    width: usize,
) -> Result<()> {
    let (part, element) = ((Offload(comm).collective(call.kind, call.root)?, comm.rank()), call.dtype.size());
    let sides =
        [blocks(input, Area::Input, call, part, width)?, blocks(output, Area::Output, call, part, width)?];
    if E::IS_HOST && scatter::suits(call) {
        // SAFETY: the caller's promise, and the blocks have the call's lengths.
        return unsafe { scatter::run(comm, call, &sides[0], sides[1][0]) };
    }
    let (slice, largest) = (
        (executor.slice_bytes() / comm.size()).max(LEAST_SLICE_BYTES) / 64 * 64 / element,
        call.counts.largest(),
    );
    let room =
        |blocks: &[Region]| if blocks.len() > 1 { blocks.len() * slice.min(largest) * element } else { 0 };
    let second = room(&sides[0]).next_multiple_of(64);
    let (_scratch, start) = executor.scratch(second + room(&sides[1]))?;
    // The last slice is always short, so ranks whose counts differ disagree on some slice.
    for offset in (0..=largest).step_by(slice) {
        let cut = |len: usize| len.saturating_sub(offset).min(slice);
        let pieces = |side: usize| {
            sides[side].iter().map(|block| (block.address + (offset * element) as u64, cut(block.len)))
        };
        let is_packed = |side: usize| sides[side].len() != 1;
        let buffers =
            [(0, start), (1, start + second as u64)].map(|(side, packed)| match pieces(side).next() {
                Some(only) if !is_packed(side) => only,
                _ => (packed, pieces(side).map(|(_, len)| len).sum()),
            });
        let copies = |side: usize| {
            pieces(side).filter(move |&(_, len)| is_packed(side) && len > 0).scan(
                buffers[side].0,
                |packed, (address, len)| {
                    Some((
                        address,
                        std::mem::replace(packed, *packed + (len * element) as u64),
                        len * element,
                    ))
                },
            )
        };
        let counts = OwnedCounts::map(call.counts, cut);
        // SAFETY: the caller's promise. Each piece lies within its block, and the scratch has room for a slice of all.
        unsafe {
            copies(0).try_for_each(|(address, packed, bytes)| executor.copy(address, packed, bytes))?;
            executor.run(RawCall { counts: counts.get(), ..call }, RawBuffers::Apart(buffers))?;
            copies(1).try_for_each(|(address, packed, bytes)| executor.copy(packed, address, bytes))?;
        }
    }
    Ok(())
}

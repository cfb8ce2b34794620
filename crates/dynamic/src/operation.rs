//! A collective call as a value, and its way to a call on raw addresses.

use tutti_ccl::offload::Offload;
use tutti_ccl::schedule::plan::OwnedCounts;
use tutti_ccl::{Communicator, Kind, Op, RawBuffers, RawCall};

use crate::memory::Executor;
use crate::{Error, Item, OnGpu, Result, slices};

/// Items that follow each other in memory.
#[derive(Debug, Clone, Copy, Default)]
pub struct Region {
    /// That of the first.
    pub address: u64,
    /// Their number.
    pub len: usize,
}

/// An input or an output.
#[derive(Debug, Clone)]
pub enum Side {
    /// All blocks in one piece.
    Flat(Region),
    /// Each block on its own. All ranks must use this form, with an empty list where they have no blocks.
    Blocks(Vec<Region>),
}

/// How many items the blocks have.
#[derive(Debug, Clone)]
pub enum Shares {
    /// As the buffers say.
    Inferred,
    /// So many each.
    Each(usize),
    /// So many in the block of each rank.
    Listed(Vec<usize>),
    /// For an alltoall: so many to and from each rank, or else as that buffer says. All ranks must use this form.
    Pairwise([Option<Vec<usize>>; 2]),
}

/// A collective call.
#[derive(Debug, Clone)]
pub struct Operation {
    /// The collective.
    pub kind: Kind,
    /// What the buffers hold.
    pub item: Item,
    /// The operator, where the collective has one.
    pub op: Op,
    /// The root, likewise.
    pub root: usize,
    /// The input or, in place, the one buffer.
    pub input: Side,
    /// `None` in place.
    pub output: Option<Side>,
    /// The sizes of the blocks.
    pub shares: Shares,
    /// `None` on the host.
    pub gpu: Option<OnGpu>,
}

impl Operation {
    /// A call on the host with root 0, whose operator is the sum and whose buffers tell its counts.
    #[inline]
    pub fn new(kind: Kind, item: Item, input: Side, output: Option<Side>) -> Self {
        Self { kind, item, op: Op::Sum, root: 0, input, output, shares: Shares::Inferred, gpu: None }
    }

    /// # Safety
    /// The buffers must be the executor's kind of memory, and valid until it has carried the call out.
    #[inline]
    pub(crate) unsafe fn carry_out(&self, comm: &Communicator, executor: &mut impl Executor) -> Result<()> {
        let Self { kind, item, root, .. } = *self;
        let (dtype, width) = item.elements();
        let op = if kind.combines() { item.operator(self.op)? } else { Op::Sum };
        let counts = self.counts(comm, width)?;
        let call = RawCall { kind, dtype, op, root, counts: counts.get() };
        let raw = |region: &Region| (region.address, region.len * width);
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.input, &self.output) {
                (Side::Flat(data), None) => {
                    executor.run(call, RawBuffers::InPlace(data.address, raw(data).1))
                }
                (Side::Flat(input), Some(Side::Flat(output))) => {
                    executor.run(call, RawBuffers::Apart([raw(input), raw(output)]))
                }
                (input, Some(output)) => slices::run(comm, executor, call, [input, output], width),
                (Side::Blocks(_), None) => {
                    Err(Error::invalid(format!("{kind} of a list of blocks needs an output")))
                }
            }
        }
    }

    /// In elements, of which an item has `width`.
    #[inline]
    fn counts(&self, comm: &Communicator, width: usize) -> Result<OwnedCounts> {
        let block = match (&self.shares, &self.input, &self.output) {
            (&Shares::Each(count), ..) => count,
            (Shares::Inferred, Side::Flat(data), None) => {
                self.block_len(comm, RawBuffers::InPlace(0, data.len))?
            }
            (Shares::Inferred, Side::Flat(input), Some(Side::Flat(output))) => {
                self.block_len(comm, RawBuffers::Apart([(0, input.len), (0, output.len)]))?
            }
            _ => return self.listed_counts(comm, width),
        };
        Ok(OwnedCounts::Even(block.saturating_mul(width)))
    }

    #[inline]
    fn block_len(&self, comm: &Communicator, buffers: RawBuffers) -> Result<usize> {
        Ok(buffers.block_len(Offload(comm).collective(self.kind, self.root)?, comm.rank())?)
    }

    fn listed_counts(&self, comm: &Communicator, width: usize) -> Result<OwnedCounts> {
        let (kind, ranks, sides) =
            (self.kind, comm.size(), [&self.input, self.output.as_ref().unwrap_or(&self.input)]);
        let list = |given: Option<&Vec<usize>>, side: &Side| {
            let items = match (given, side) {
                (Some(given), _) => given.clone(),
                (None, Side::Blocks(blocks)) => blocks.iter().map(|block| block.len).collect(),
                (None, Side::Flat(all)) => {
                    vec![self.block_len(comm, RawBuffers::InPlace(0, all.len))?; ranks]
                }
            };
            if items.len() != ranks {
                let given = items.len();
                return Err(Error::invalid(format!(
                    "{kind} needs a block or a count for each of the {ranks} ranks, not {given}"
                )));
            }
            Ok(items.into_iter().map(|count| count.saturating_mul(width)).collect::<Vec<_>>())
        };
        let pairwise = |[send, recv]: [Option<&Vec<usize>>; 2]| {
            let (send, recv) = (list(send, sides[0])?, list(recv, sides[1])?);
            if self.output.is_none() && send != recv {
                return Err(Error::invalid(
                    "in place, alltoall must receive from each rank as much as it sends there".into(),
                ));
            }
            Ok(Offload(comm).agree_on_counts(&send, &recv)?)
        };
        let counts = match (&self.shares, kind, sides) {
            (Shares::Pairwise([send, recv]), Kind::Alltoall, _) => pairwise([send.as_ref(), recv.as_ref()])?,
            (Shares::Listed(both), Kind::Alltoall, _) => pairwise([Some(both); 2])?,
            (_, Kind::Alltoall, _) => pairwise([None; 2])?,
            (Shares::Listed(counts), ..) if kind.has_block_per_rank() => list(Some(counts), sides[0])?,
            (Shares::Inferred, Kind::Allgather, [Side::Flat(_), blocks])
            | (Shares::Inferred, Kind::ReduceScatter, [blocks, Side::Flat(_)]) => list(None, blocks)?,
            // Only the root has the list, so its blocks must be even.
            (Shares::Inferred, Kind::Gather, [Side::Flat(own), _])
            | (Shares::Inferred, Kind::Scatter, [_, Side::Flat(own)]) => {
                vec![own.len * width]
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{kind} takes a list only for a buffer with a block for each rank"
                )));
            }
        };
        // The plans of even calls are kept for the next time.
        let is_even = counts.iter().all(|&count| count == counts[0]);
        Ok(if is_even { OwnedCounts::Even(counts[0]) } else { OwnedCounts::Uneven(counts) })
    }
}

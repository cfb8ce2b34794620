//! Calls on raw device addresses, and the checks of their buffers.

use tutti_ccl::offload::Call;
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{DType, Kind, Op};

use crate::{Error, Result};

/// A collective call on raw device addresses; see [`GpuCommunicator::enqueue`](crate::GpuCommunicator::enqueue).
#[derive(Debug, Clone, Copy)]
pub struct RawCall<'a> {
    /// The collective.
    pub kind: Kind,
    /// The type of the elements.
    pub dtype: DType,
    /// The operator, where the collective has one.
    pub op: Op,
    /// The root, likewise.
    pub root: usize,
    /// The elements in each block, the same on all ranks.
    pub counts: Counts<'a>,
}

/// A rank's buffers, as device addresses and numbers of elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RawBuffers {
    /// One buffer, of which the smaller of input and output is the rank's own block.
    InPlace(u64, usize),
    /// An input and an output that do not overlap. One that the rank does not use is ignored.
    Apart([(u64, usize); 2]),
}

impl RawBuffers {
    /// The elements in a block, if all are alike.
    pub(crate) fn block_len(self, collective: Collective, rank: usize) -> Result<usize> {
        let (kind, inputs, outputs) =
            (collective.kind(), collective.input_blocks(rank), collective.output_blocks(rank));
        let (len, blocks) = match self {
            Self::InPlace(_, len) => (len, inputs.max(outputs)),
            Self::Apart([(_, len), _]) if inputs == 1 || outputs == 0 => (len, inputs),
            Self::Apart([_, (_, len)]) => (len, outputs),
        };
        let uneven = || {
            Error::invalid(format!(
                "{kind} cannot cut {len} elements into {blocks} equal blocks; {kind}v takes uneven ones"
            ))
        };
        len.is_multiple_of(blocks).then(|| len / blocks).ok_or_else(uneven)
    }

    /// The addresses of the input and the output, if the buffers suit the call.
    pub(crate) fn addresses(
        self,
        call: &Call,
        collective: Collective,
        counts: Counts,
        rank: usize,
    ) -> Result<[u64; 2]> {
        let (refuse, element) = (|problem: String| Err(Error::invalid(problem)), call.dtype.size());
        let needed_counts = match call.kind {
            Kind::Alltoall => collective.ranks().pow(2),
            kind => collective.ranks() * usize::from(kind.has_block_per_rank()),
        };
        match counts {
            Counts::Uneven(counts) if counts.len() != needed_counts || needed_counts == 0 => {
                return refuse(format!("{}v needs {needed_counts} counts, not {}", call.kind, counts.len()));
            }
            _ if call.count > Call::MAX_COUNT => {
                return refuse(format!("{call} has more elements than any memory holds"));
            }
            _ => {}
        }
        let addresses = match self {
            Self::InPlace(..) if call.kind == Kind::Custom => {
                return refuse("a custom collective has no in-place form".into());
            }
            Self::InPlace(start, len) => {
                let [input, output] = counts.in_place_ranges(collective, rank);
                let needed = input.end.max(output.end);
                if len != needed || call.kind == Kind::Alltoall && input != output {
                    return refuse(format!(
                        "{call} needs a buffer of {needed} elements on this rank, not {len}"
                    ));
                }
                [input, output].map(|range| start + (range.start * element) as u64)
            }
            Self::Apart(buffers) => {
                let needed: [usize; 2] = counts.buffer_lengths(collective, rank).into();
                let blocks = [collective.input_blocks(rank), collective.output_blocks(rank)];
                if let Some(side) = (0..2).find(|&side| blocks[side] > 0 && buffers[side].1 != needed[side]) {
                    let (name, needed, given) = (["input", "output"][side], needed[side], buffers[side].1);
                    return refuse(format!(
                        "{call} needs an {name} of {needed} elements on this rank, not {given}"
                    ));
                }
                let [input, output] =
                    [0, 1].map(|side| buffers[side].0..buffers[side].0 + (needed[side] * element) as u64);
                if input.start.max(output.start) < input.end.min(output.end) {
                    return refuse(format!(
                        "the input and the output of {call} overlap; use the in-place form"
                    ));
                }
                [input.start, output.start]
            }
        };
        match addresses.iter().all(|address| address.is_multiple_of(element as u64)) {
            true => Ok(addresses),
            false => refuse(format!("the buffers of {call} must be aligned to its {element}-byte elements")),
        }
    }
}

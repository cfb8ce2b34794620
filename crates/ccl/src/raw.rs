//! Calls on raw addresses, of the host or of a device, and the checks of their buffers.

use tutti_schedule::Collective;
use tutti_schedule::plan::Counts;

use crate::call::Call;
use crate::{DType, Error, Kind, Op, Result};

/// A collective call on raw addresses; see [`Communicator::run_raw`](crate::Communicator::run_raw).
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

/// A rank's buffers, as addresses and numbers of elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RawBuffers {
    /// One buffer, of which the smaller of input and output is the rank's own block.
    InPlace(u64, usize),
    /// An input and an output that are apart, or lie just as they would in place. One that the rank does not use is ignored.
    Apart([(u64, usize); 2]),
}

impl RawBuffers {
    /// The elements in a block, if all are alike.
    pub fn block_len(self, collective: Collective, rank: usize) -> Result<usize> {
        let (kind, inputs, outputs) =
            (collective.kind(), collective.input_blocks(rank), collective.output_blocks(rank));
        let (len, blocks) = match self {
            Self::InPlace(_, len) => (len, inputs.max(outputs)),
            Self::Apart([(_, len), _]) if inputs == 1 || outputs == 0 => (len, inputs),
            Self::Apart([_, (_, len)]) => (len, outputs),
        };
        let uneven = || {
            Error::Invalid(format!(
                "{kind} cannot cut {len} elements into {blocks} equal blocks; {kind}v takes uneven ones"
            ))
        };
        len.is_multiple_of(blocks).then(|| len / blocks).ok_or_else(uneven)
    }

    /// Where the input and the output lie, if the buffers suit the call.
    #[inline(always)]
    pub(crate) fn locate(
        self,
        call: &Call,
        collective: Collective,
        counts: Counts,
        rank: usize,
    ) -> Result<Located> {
        let element = call.dtype.size();
        let needed_counts = match call.kind {
            Kind::Alltoall => collective.ranks().pow(2),
            kind => collective.ranks() * usize::from(kind.has_block_per_rank()),
        };
        match counts {
            Counts::Uneven(counts) if counts.len() != needed_counts || needed_counts == 0 => {
                return refuse(format_args!(
                    "{}v needs {needed_counts} counts, not {}",
                    call.kind,
                    counts.len()
                ));
            }
            _ if call.count > Call::MAX_COUNT => {
                return refuse(format_args!("{call} has more elements than any memory holds"));
            }
            _ => {}
        }
        let [input, output] = counts.in_place_ranges(collective, rank);
        let (needed, offsets) =
            ([input.len(), output.len()], [input.start, output.start].map(|start| (start * element) as u64));
        let (addresses, in_place) = match self {
            Self::InPlace(..) if call.kind == Kind::Custom => {
                return refuse(format_args!("a custom collective has no in-place form"));
            }
            Self::InPlace(start, len) => {
                let needed = input.end.max(output.end);
                if len != needed || call.kind == Kind::Alltoall && input != output {
                    return refuse(format_args!(
                        "{call} needs a buffer of {needed} elements on this rank, not {len}"
                    ));
                }
                (offsets.map(|offset| start + offset), true)
            }
            Self::Apart(buffers) => {
                let blocks = [collective.input_blocks(rank), collective.output_blocks(rank)];
                if let Some(side) = (0..2).find(|&side| blocks[side] > 0 && buffers[side].1 != needed[side]) {
                    let (name, needed, given) = (["input", "output"][side], needed[side], buffers[side].1);
                    return refuse(format_args!(
                        "{call} needs an {name} of {needed} elements on this rank, not {given}"
                    ));
                }
                let [input, output] =
                    [0, 1].map(|side| buffers[side].0..buffers[side].0 + (needed[side] * element) as u64);
                let overlap = input.start.max(output.start) < input.end.min(output.end);
                let may_alias =
                    !matches!((call.kind, counts), (Kind::Custom, _) | (Kind::Alltoall, Counts::Uneven(_)));
                if overlap && !(may_alias && input.start + offsets[1] == output.start + offsets[0]) {
                    return refuse(format_args!(
                        "the input and the output of {call} overlap, but not as in the in-place form"
                    ));
                }
                ([input.start, output.start], overlap)
            }
        };
        if (0..2).any(|side| needed[side] > 0 && addresses[side] & (element as u64 - 1) != 0) {
            return refuse(format_args!(
                "the buffers of {call} must be aligned to its {element}-byte elements"
            ));
        }
        Ok(Located { addresses, lengths: needed.into(), in_place })
    }
}

/// A rank's buffers, once they are known to suit a call.
pub struct Located {
    /// Those of the input and of the output.
    pub addresses: [u64; 2],
    /// The elements in each.
    pub lengths: (usize, usize),
    /// Whether the smaller is the rank's own block of the larger.
    pub in_place: bool,
}

#[cold]
fn refuse<T>(problem: std::fmt::Arguments) -> Result<T> {
    Err(Error::Invalid(problem.to_string()))
}

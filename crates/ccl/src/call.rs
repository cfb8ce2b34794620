//! What a rank asks for in a collective call, and the signature by which ranks compare that.

use std::fmt;

use strum::VariantArray;
use tutti_kernels::{DType, Op};
use tutti_schedule::Kind;
use tutti_schedule::plan::Counts;

use crate::Error;
use crate::protocol::frames::Signature;

/// Which of the API's calls a collective serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
pub(crate) enum Form {
    Even,
    Uneven,
    /// The exchange of counts that begins an `alltoallv`.
    AlltoallvCounts,
    Split,
    StartUp,
    Lateness,
    /// Where ranks meet for a call that is run elsewhere.
    Offloaded,
    /// The same for one that is run as messages.
    AsMessages,
}

/// A collective call, without its buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Call {
    /// The collective.
    pub kind: Kind,
    pub(crate) form: Form,
    /// The type of the elements.
    pub dtype: DType,
    /// Ignored by collectives that do not reduce.
    pub op: Op,
    /// Ignored by collectives that have none.
    pub root: usize,
    /// Elements in a block or, for an uneven call, in all blocks.
    pub count: usize,
}

/// The caller's buffers.
pub(crate) struct Buffers {
    pub input: *mut u8,
    pub output: *mut u8,
    /// Elements in the input and in the output.
    pub lengths: (usize, usize),
    pub in_place: bool,
    /// For a half of an allreduce.
    pub shelf: *mut u8,
}

impl Buffers {
    /// Some elements of an allreduce's buffers.
    pub fn part(&self, elements: std::ops::Range<usize>, element: usize) -> Self {
        let [input, output] =
            [self.input, self.output].map(|start| start.wrapping_add(elements.start * element));
        Self { input, output, lengths: (elements.len(), elements.len()), ..*self }
    }
}

impl Call {
    /// The largest count that a signature can hold.
    pub const MAX_COUNT: usize = (1 << 48) - 1;

    /// A call with root 0, whose operator, if it has one, is the sum.
    #[inline]
    pub fn new(kind: Kind, dtype: DType, count: usize) -> Self {
        Self { kind, form: Form::Even, dtype, op: Op::Sum, root: 0, count }
    }

    /// The same for blocks with these counts.
    #[inline]
    pub fn with_counts(kind: Kind, dtype: DType, counts: Counts) -> Self {
        match counts {
            Counts::Even(count) => Self::new(kind, dtype, count),
            Counts::Uneven(counts) => {
                let total = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
                Self { form: Form::Uneven, ..Self::new(kind, dtype, total) }
            }
        }
    }

    /// From the lowest bit: 48 of the count, 16 of the root, 4 each of the kind, form, type and
    /// operator, and 48 of a digest of the chosen schedule and the uneven counts.
    #[inline]
    pub(crate) fn signature(&self, digest: u64) -> Signature {
        let names =
            self.kind as u64 | (self.form as u64) << 4 | (self.dtype as u64) << 8 | (self.op as u64) << 12;
        Signature::from(self.count as u64 | (self.root as u64) << 48)
            | Signature::from(names | digest << 16) << 64
    }

    fn from_signature(signature: Signature) -> Option<Self> {
        fn field<T: VariantArray + Copy>(bits: Signature) -> Option<T> {
            T::VARIANTS.get(bits as usize & 15).copied()
        }
        Some(Self {
            kind: field(signature >> 64)?,
            form: field(signature >> 68)?,
            dtype: field(signature >> 72)?,
            op: field(signature >> 76)?,
            root: usize::from((signature >> 48) as u16),
            count: signature as usize & Self::MAX_COUNT,
        })
    }

    /// Whether the program has made the call for its own ends.
    pub(crate) fn is_the_programs(signature: Signature) -> bool {
        Self::from_signature(signature)
            .is_some_and(|call| !matches!(call.form, Form::Split | Form::StartUp | Form::Lateness))
    }

    fn describe(signature: Signature) -> String {
        Self::from_signature(signature)
            .map_or_else(|| "an unknown collective".into(), |call| call.to_string())
    }

    /// Names a call for a timeout's message.
    pub(crate) fn during(sequence: u64, signature: Signature) -> String {
        format!("call {sequence}, {}", Self::describe(signature))
    }

    /// The error for two ranks whose calls differ, even if only in the digest.
    pub(crate) fn mismatch(sequence: u64, mut sides: [(usize, Signature); 2]) -> Error {
        sides.sort_unstable();
        let mut calls = sides.map(|(_, signature)| Self::describe(signature));
        if calls[0] == calls[1] {
            let uneven = Self::from_signature(sides[0].1).is_some_and(|call| call.form == Form::Uneven);
            calls[1] +=
                if uneven { " with other counts or another algorithm" } else { " with another algorithm" };
        }
        Error::Mismatch { sequence, ranks: sides.map(|(rank, _)| rank), calls }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, form, dtype, op, root, count } = *self;
        match form {
            Form::AlltoallvCounts => return f.write_str("alltoallv"),
            Form::Split => return f.write_str("split"),
            Form::StartUp => return f.write_str("start-up"),
            Form::Lateness => return f.write_str("lateness"),
            Form::Offloaded => return f.write_str("a collective on the GPU"),
            Form::AsMessages => return f.write_str("a collective on a list of large blocks"),
            _ if kind == Kind::Barrier => return f.write_str("barrier"),
            Form::Uneven => write!(f, "{kind}v({count} x {dtype} in all")?,
            Form::Even if kind.has_block_per_rank() => write!(f, "{kind}({count} x {dtype} per rank")?,
            Form::Even => write!(f, "{kind}({count} x {dtype}")?,
        }
        if kind.combines() {
            write!(f, ", {op}")?;
        }
        if kind.is_rooted() {
            write!(f, ", root {root}")?;
        }
        f.write_str(")")
    }
}

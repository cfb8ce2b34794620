//! What a rank asks for in a collective call, and the signature by which ranks compare that.

use std::fmt;

use strum::VariantArray;
use tutti_kernels::{DType, Op};
use tutti_schedule::Kind;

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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call {
    pub kind: Kind,
    pub form: Form,
    pub dtype: DType,
    /// Ignored by collectives that do not reduce.
    pub op: Op,
    pub root: usize,
    /// Elements in a block or, for an uneven call, in all blocks.
    pub count: usize,
}

/// The low word of a signature is the count. The high one has 4 bits each for the kind, form, type and operator, then the
/// root, then digests of the schedule that the caller chose and of the uneven counts.
const ROOT_SHIFT: u32 = 16;
const SCHEDULE_SHIFT: u32 = 26;
const COUNTS_SHIFT: u32 = 42;
const _: () = assert!(crate::MAX_RANKS <= 1 << (SCHEDULE_SHIFT - ROOT_SHIFT));

impl Call {
    /// A call with root 0, whose operator, if it has one, is the sum.
    #[inline]
    pub fn new(kind: Kind, dtype: DType, count: usize) -> Self {
        Self { kind, form: Form::Even, dtype, op: Op::Sum, root: 0, count }
    }

    /// `schedule` and `counts` are hashes, or 0 for the default schedule and for even counts.
    #[inline]
    pub fn signature(&self, schedule: u64, counts: u64) -> Signature {
        let names =
            self.kind as u64 | (self.form as u64) << 4 | (self.dtype as u64) << 8 | (self.op as u64) << 12;
        let digests = (schedule << SCHEDULE_SHIFT & ((1 << COUNTS_SHIFT) - 1)) | counts << COUNTS_SHIFT;
        self.count as Signature | Signature::from(names | (self.root as u64) << ROOT_SHIFT | digests) << 64
    }

    fn from_signature(signature: Signature) -> Option<Self> {
        let (count, word) = (signature as u64, (signature >> 64) as u64);
        fn field<T: VariantArray + Copy>(bits: u64) -> Option<T> {
            T::VARIANTS.get(bits as usize & 15).copied()
        }
        Some(Self {
            kind: field(word)?,
            form: field(word >> 4)?,
            dtype: field(word >> 8)?,
            op: field(word >> 12)?,
            root: ((word % (1 << SCHEDULE_SHIFT)) >> ROOT_SHIFT) as usize,
            count: count as usize,
        })
    }

    pub fn describe(signature: Signature) -> String {
        Self::from_signature(signature)
            .map_or_else(|| "an unknown collective".into(), |call| call.to_string())
    }

    /// Describes two calls that differ, even if only in a digest.
    pub fn contrast(first: Signature, second: Signature) -> [String; 2] {
        let mut calls = [first, second].map(Self::describe);
        if calls[0] == calls[1] {
            let same_counts = (first ^ second) >> (64 + COUNTS_SHIFT) == 0;
            calls[1] += if same_counts { " with another algorithm" } else { " with other counts" };
        }
        calls
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, form, dtype, op, root, count } = *self;
        match form {
            Form::AlltoallvCounts => return f.write_str("alltoallv"),
            Form::Split => return f.write_str("split"),
            Form::StartUp => return f.write_str("start-up"),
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

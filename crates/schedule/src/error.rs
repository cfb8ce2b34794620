use crate::{Algorithm, Kind, Slot, list_ranks};

/// Why a schedule could not be made, read or accepted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter is out of range, or past one of the [`limits`](crate::limits).
    #[error("{0}")]
    Invalid(String),
    /// The algorithm has no form for this collective.
    #[error("there is no {algorithm} {kind}; choose from {}", Algorithm::names_for(*kind))]
    Unsupported {
        /// What was asked for.
        algorithm: Algorithm,
        /// The collective it was asked for.
        kind: Kind,
    },
    /// The text is not a schedule file.
    #[error("not a schedule file: {0}")]
    Format(String),
    /// A file of msccl is well formed, but wrong.
    #[error("{0}")]
    Faulty(String),
    /// The verifier found the schedule wrong.
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

impl Error {
    /// Refuses a number of things that is 0, or more than `most`.
    #[inline]
    pub fn check_range(what: &str, value: usize, most: usize) -> Result<(), Self> {
        if (1..=most).contains(&value) {
            return Ok(());
        }
        Err(Self::Invalid(format!("the number of {what} must be from 1 to {most}, not {value}")))
    }
}

/// Where and why a schedule is wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank}, step {step}, {} chunk {}: {flaw}", slot.buffer(), slot.index())]
pub struct Rejection {
    /// The rank that holds the slot.
    pub rank: usize,
    /// The step, from 0. For a wrong result it is the step that last wrote the slot, or else the last one.
    pub step: usize,
    /// The slot at fault.
    pub slot: Slot,
    /// What is wrong with it.
    pub flaw: Flaw,
}

/// What is wrong with a slot.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// The rank does not exist.
    #[error("there is no such rank")]
    NoSuchRank,
    /// The rank is late, and arrives at this step.
    #[error("this rank is late, and arrives only at step {0}")]
    Absent(usize),
    /// The slot does not exist; the buffer has this many.
    #[error("this rank's buffer has only {0} chunks")]
    NoSuchSlot(usize),
    /// Inputs are read-only.
    #[error("an input cannot be written")]
    WritesInput,
    /// The slot is read, or added to, before anything was written to it.
    #[error("it is read before any earlier step has written it")]
    Unwritten,
    /// These ranks each wait for the next to fill the slot that they must send.
    #[error("deadlock: {} each wait for another of them to write what they must send", list_ranks(.0))]
    Deadlock(Vec<usize>),
    /// A copy lands on a slot that holds a value.
    #[error("a copy would lose the value that it holds; use add or overwrite")]
    Occupied,
    /// Two copies or overwrites land on the slot in one step.
    #[error("two transfers replace it in one step")]
    Race,
    /// An add in a collective that only moves data.
    #[error("{0} does not add")]
    AddsWithoutOperator(Kind),
    /// The slot holds, or is summed with, another part of the data.
    #[error("it needs {expected} but gets {found}")]
    WrongData {
        /// The part of the data that belongs here.
        expected: String,
        /// The part that arrives.
        found: String,
    },
    /// This rank's contribution is counted twice.
    #[error("the contribution of rank {0} is added twice")]
    AddedTwice(usize),
    /// An output is never written.
    #[error("it is never written")]
    NoResult,
    /// An output lacks these ranks' contributions.
    #[error("the result lacks the contribution of {}", list_ranks(.0))]
    Lacks(Vec<usize>),
    /// An output has a contribution that does not belong in it.
    #[error("the result must not include the contribution of rank {0}")]
    Includes(usize),
}

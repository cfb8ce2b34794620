//! Using the wait for late ranks. docs/late-ranks.md has the design.

mod ballot;
mod poll;
mod runs;
mod tally;

pub(crate) use ballot::MAX_VOTERS;
pub(crate) use poll::{Electorate, Poll};
pub(crate) use runs::Runs;
pub use tally::Lateness;
pub(crate) use tally::Tally;

/// How a large allreduce treats late ranks.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum LateRanks {
    /// The ranks find out in each call who is late, and use the wait. This is the default.
    Detect,
    /// These ranks will be late, so the others start without them at once. The result is right even if they are not.
    Known(Vec<usize>),
    /// The others just wait.
    Ignore,
}

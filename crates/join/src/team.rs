//! What ranks do to stay of one mind.

use itertools::Itertools;
use tutti_ccl::Communicator;

use crate::exchange::Segment;
use crate::{Error, Result};

/// Every rank's bytes.
pub(crate) fn gather_bytes(comm: &Communicator, own: &[u8]) -> Result<Vec<Vec<u8>>> {
    let Segment { bytes, ends, .. } = Segment::gather(comm, own)?;
    Ok(ends.into_iter().tuple_windows().map(|(start, end)| bytes[start..end].to_vec()).collect())
}

/// Tells the other ranks, which would wait for this one.
pub(crate) fn or_abort<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| comm.abort_handle().abort(&error.to_string()))
}

/// A collective call, which gives all ranks the first error that any has.
pub(crate) fn together<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let mut is_wrong = [u8::from(outcome.is_err())];
    comm.allreduce(&mut is_wrong, tutti_ccl::Op::Max)?;
    if is_wrong == [0] {
        return outcome;
    }
    let own = outcome.err().map(|error| error.to_string()).unwrap_or_default();
    let first = gather_bytes(comm, own.as_bytes())?.into_iter().find(|problem| !problem.is_empty());
    Err(Error::Invalid(String::from_utf8_lossy(&first.unwrap_or_default()).into()))
}

/// A rank's equal run of so many things.
pub fn share(comm: &Communicator, total: u64) -> std::ops::Range<u64> {
    let cut = |rank: usize| (u128::from(total) * rank as u128 / comm.size() as u128) as u64;
    cut(comm.rank())..cut(comm.rank() + 1)
}

//! Tables in files: Parquet, CSV and Arrow IPC. All ranks must see the inputs under the same paths.

mod csv;
mod input;
mod output;

use std::path::Path;

use arrow_schema::ArrowError;
pub use input::Input;
pub use output::Writer;
use tutti_ccl::Communicator;

use crate::exchange::gather_bytes;
use crate::{Error, Result};

fn about(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("{}: {problem}", path.display()))
}

/// For what goes wrong while rows are streaming.
fn in_file(path: &Path, problem: impl std::fmt::Display) -> ArrowError {
    ArrowError::ExternalError(about(path, problem).into())
}

/// A collective call, which gives all ranks the first error that any has.
fn together<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let own = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
    match gather_bytes(comm, own.as_bytes())?.into_iter().find(|problem| !problem.is_empty()) {
        Some(problem) => Err(Error::Invalid(String::from_utf8_lossy(&problem).into())),
        None => outcome,
    }
}

/// A rank's run of so many things.
fn share(comm: &Communicator, total: u64) -> std::ops::Range<u64> {
    let cut = |rank: usize| (u128::from(total) * rank as u128 / comm.size() as u128) as u64;
    cut(comm.rank())..cut(comm.rank() + 1)
}

//! Tables in files: Parquet, CSV and Arrow IPC. All ranks must see the inputs under the same paths.

mod csv;
mod input;
mod output;

use std::path::Path;

use arrow_schema::ArrowError;
pub use input::Input;
pub use output::Writer;

use crate::Error;

fn about(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("{}: {problem}", path.display()))
}

/// For what goes wrong while rows are streaming.
fn in_file(path: &Path, problem: impl std::fmt::Display) -> ArrowError {
    ArrowError::ExternalError(about(path, problem).into())
}

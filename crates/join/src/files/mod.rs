//! Joins tables in files: Parquet, CSV and Arrow IPC. All ranks must see the inputs under the same paths.

mod csv;
mod dictionaries;
mod draft;
mod input;
mod output;
mod row_groups;
mod spelling;
mod types;

use std::cell::Cell;
use std::path::{Path, PathBuf};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::ArrowError;
use tutti_ccl::Communicator;

use crate::{Error, Join, Options, Phase, Result, Summary, TextKeys};
use dictionaries::Dictionaries;
use input::Input;
use output::Writer;

/// Where a join's tables are, and where its result goes.
#[derive(Debug, Clone)]
pub struct Files {
    /// The left and the right: each a file, a folder or a glob. A file's format follows from its content.
    pub inputs: [PathBuf; 2],
    /// For each, the columns that are read besides the keys, if not all.
    pub columns: [Option<Vec<String>>; 2],
    /// It ends in `.csv` or `.parquet` for one file, or in `/` for a new folder with a Parquet file for each rank.
    pub output: PathBuf,
}

/// What a join of files says as it goes.
pub enum News {
    /// This rank has read so many of about so many rows.
    Read(u64, u64),
    /// The same on all ranks: something that may not be as the user means it.
    Doubt(String),
}

impl Files {
    /// A collective call. The output appears only if it succeeds.
    pub fn join(&self, comm: &Communicator, options: &Options, tell: impl Fn(News)) -> Result<Summary> {
        let (mut options, mut dictionaries) = (options.clone(), Dictionaries::default());
        let is_unsaid = options.text_keys.is_none();
        let mut open = |side: usize| {
            let keys: Vec<_> = options.on.iter().map(|names| names[side].clone()).collect();
            Input::open(comm, &self.inputs[side], &keys, self.columns[side].as_deref(), &mut dictionaries)
        };
        let (mut left, mut right) = (open(0)?, open(1)?);
        for (key, [on_left, on_right]) in options.on.iter().enumerate() {
            let spellings = [&left, &right].map(|input| input.spelling(key));
            // Between CSV files without spaces, trimming would only cost time.
            if spellings.iter().any(Option::is_some)
                && spellings.iter().any(|one| one.is_none_or(|one| one.has_spaces()))
            {
                options.text_keys.get_or_insert(TextKeys::Trimmed);
            }
            if let [Some(one), Some(other)] = spellings
                && let Some(example) = one.clash(other).filter(|_| is_unsaid)
            {
                tell(News::Doubt(format!(
                    "the inputs write the numbers of {on_left} differently, and as text {example}"
                )));
            }
            left.adopt_type(key, &right, on_right);
            right.adopt_type(key, &left, on_left);
        }
        let (paths, total, read) =
            ([left.paths(), right.paths()].concat(), left.rows + right.rows, Cell::new(0));
        let count = |rows: usize| {
            read.set(read.get() + rows as u64);
            tell(News::Read(read.get(), total));
        };
        let join = Join::new(comm, left.into_table(count), right.into_table(count), &options)?;
        let mut writer =
            Writer::create(comm, &self.output, dictionaries.restore_schema(&join.schema()), &paths)?;
        let mut summary = join.run(|batch| writer.write(&dictionaries.restore(&batch)?))?;
        writer.finish()?;
        summary.enter(Phase::Write);
        Ok(summary)
    }
}

/// In any letter case. The ending is in lower case, with its dot.
pub fn has_ending(path: &Path, ending: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(ending)
}

fn about(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("{}: {problem}", path.display()))
}

/// For what goes wrong while rows are streaming.
fn in_file(path: &Path, problem: impl std::fmt::Display) -> ArrowError {
    ArrowError::ExternalError(about(path, problem).into())
}

/// A batch with the same names, whatever the types.
fn with_columns(batch: &RecordBatch, columns: Vec<ArrayRef>) -> std::result::Result<RecordBatch, ArrowError> {
    let fields = batch.schema_ref().fields().iter().zip(columns);
    RecordBatch::try_from_iter_with_nullable(
        fields.map(|(field, column)| (field.name(), column, field.is_nullable())),
    )
}

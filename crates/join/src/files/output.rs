//! Writes a table that the ranks have in shares. Each encodes its own, and nothing appears before all have finished.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use tutti_ccl::Communicator;

use super::draft::Draft;
use super::row_groups::RowGroups;
use super::{about, has_ending};
use crate::Result;
use crate::team::{or_abort, together};

/// One rank's end of an output.
pub(super) struct Writer<'a> {
    comm: &'a Communicator,
    /// Of the file that this rank's rows end up in.
    path: PathBuf,
    is_shared: bool,
    draft: Draft,
    /// `None` for CSV.
    parquet: Option<RowGroups>,
}

/// Returns the whole path, and whether it is a folder's.
fn check(given: &Path, inputs: &[PathBuf]) -> Result<(PathBuf, bool)> {
    let is_folder = given.as_os_str().as_encoded_bytes().ends_with(b"/") || given.is_dir();
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    match () {
        _ if is_folder && given.components().as_path().is_file() => {
            return Err(about(given, "it is a file, not a folder"));
        }
        _ if is_folder && given.read_dir().is_ok_and(|mut entries| entries.next().is_some()) => {
            return Err(about(given, "the folder is not empty"));
        }
        _ if !(is_folder || has_ending(given, ".csv") || has_ending(given, ".parquet")) => {
            return Err(about(given, "an output ends in .csv, .parquet or /"));
        }
        _ if identity(given).is_some() && inputs.iter().any(|input| identity(input) == identity(given)) => {
            return Err(about(given, "the output would replace an input"));
        }
        _ => {}
    }

    let path = given.canonicalize().or_else(|_| std::path::absolute(given));
    Ok((path.map_err(|error| about(given, error))?, is_folder))
}

fn csv(batch: &RecordBatch, has_header: bool) -> std::result::Result<Vec<u8>, ArrowError> {
    let mut writer = arrow_csv::WriterBuilder::new().with_header(has_header).build(Vec::new());
    writer.write(batch).map(|()| writer.into_inner())
}

impl<'a> Writer<'a> {
    /// A collective call. The path ends in `.csv` or `.parquet` for one file, or in `/` for a new folder with a Parquet file for each rank.
    pub fn create(
        comm: &'a Communicator,
        given: &Path,
        schema: SchemaRef,
        inputs: &[PathBuf],
    ) -> Result<Self> {
        let (path, is_folder) = together(comm, check(given, inputs))?;
        let mut draft = Draft::create(comm, &path, !is_folder)?;
        let begin = || -> std::result::Result<_, ArrowError> {
            let (parquet, start) = match is_folder || !has_ending(given, ".csv") {
                true => RowGroups::new(&schema).map(|(groups, start)| (Some(groups), start))?,
                false => (None, csv(&RecordBatch::new_empty(schema), true)?),
            };
            draft.is_own.then(|| draft.append(&start)).transpose()?;
            Ok(parquet)
        };
        let parquet = together(
            comm,
            { begin }().map_err(|error| about(given, format_args!("cannot write it: {error}"))),
        )?;
        let path = if is_folder { path.join(format!("part-{:05}.parquet", comm.rank())) } else { path };
        Ok(Self { comm, path, is_shared: !is_folder, draft, parquet })
    }

    /// Adds rows of this rank's.
    pub fn write(&mut self, batch: &RecordBatch) -> std::result::Result<(), ArrowError> {
        match &mut self.parquet {
            Some(groups) => groups.write(batch, &mut self.draft),
            None => Ok(self.draft.append(&csv(batch, false)?).map(drop)?),
        }
    }

    /// A collective call, after which the output is there.
    pub fn finish(self) -> Result<()> {
        let Self { comm, path, is_shared, mut draft, parquet } = self;
        let ended = match parquet {
            Some(groups) => groups.finish(is_shared.then_some(comm), &mut draft),
            None => draft.gather(comm).map(drop),
        };
        or_abort(comm, ended)?;
        draft.publish(comm, &path)
    }
}

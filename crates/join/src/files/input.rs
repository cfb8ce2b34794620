//! A table in a file, a folder or a glob, of which each rank reads its share.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use itertools::Itertools;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::RowGroupMetaData;
use tutti_ccl::Communicator;

use super::csv::Csv;
use super::dictionaries::{self, Coder, Dictionaries, Values};
use super::spelling::Spelling;
use super::{about, in_file, types};
use crate::exchange::ends_of;
use crate::team::{share, together};
use crate::{Result, Table, schemas, widen};

pub(super) const BATCH_ROWS: usize = 8192;
pub(super) const BATCH_BYTES: usize = 4 << 20;

type Stream = Box<dyn Iterator<Item = std::result::Result<RecordBatch, ArrowError>>>;

enum Content {
    /// With the rows that this rank reads.
    Parquet(ArrowReaderMetadata, Range<u64>),
    /// With the batches that it reads.
    ArrowFile(Range<u64>),
    /// With whether it reads it, as a stream cannot be divided.
    ArrowStream(bool),
    Csv(Csv),
}

struct Part {
    path: PathBuf,
    schema: SchemaRef,
    content: Content,
    /// The columns that are read, in the order of the input's first file.
    columns: Vec<usize>,
}

/// An input whose columns are known, and whose rows are divided among the ranks.
pub(super) struct Input {
    parts: Vec<Part>,
    schema: Schema,
    /// About how many this rank reads.
    pub rows: u64,
    /// For each key, if all files are CSV.
    spellings: Option<Vec<Spelling>>,
    /// For the columns that are read as numbers.
    coders: Vec<(usize, Coder)>,
    parsed_keys: Vec<(usize, DataType)>,
}

/// Hidden files, and those such as Spark's `_SUCCESS`, count only if they are asked for by name.
fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.into()]);
    }
    if path.exists() && !path.is_dir() {
        return Err(about(
            path,
            "it is a pipe or a device, which ranks cannot read in shares; save it as a file",
        ));
    }
    let text = path.to_string_lossy();
    let pattern = if path.is_dir() { format!("{}/**/*", glob::Pattern::escape(&text)) } else { text.into() };
    let found: Vec<_> = glob::glob(&pattern)
        .map_err(|error| about(path, error))?
        .try_collect()
        .map_err(|error| about(path, error))?;
    let is_marked = |name: &&OsStr| {
        name.as_encoded_bytes().starts_with(b".") || name.as_encoded_bytes().starts_with(b"_")
    };
    let is_named = |name: &OsStr| {
        let matches = |given: &OsStr| {
            glob::Pattern::new(&given.to_string_lossy()).is_ok_and(|given| given.matches_path(name.as_ref()))
        };
        path.iter().filter(is_marked).any(|given| given == name || matches(given))
    };
    let is_hidden = |file: &PathBuf| !file.iter().filter(is_marked).all(is_named);
    let files = found.into_iter().filter(|file| file.is_file() && !is_hidden(file)).collect_vec();
    if files.is_empty() {
        Err(about(path, "there is no such file, nor a folder or glob with files in it"))
    } else {
        Ok(files)
    }
}

/// Those that have some rows, and how many of theirs come before these.
fn row_groups(metadata: &ArrowReaderMetadata, rows: &Range<u64>) -> (Range<usize>, usize) {
    let ends = ends_of(metadata.metadata().row_groups().iter().map(|group| group.num_rows() as usize));
    let first = ends.partition_point(|&end| end as u64 <= rows.start) - 1;
    let last = if rows.is_empty() { first } else { ends.partition_point(|&end| (end as u64) < rows.end) };
    (first..last, rows.start as usize - ends[first])
}

impl Part {
    fn open(path: PathBuf, keys: &[String], wanted: Option<&[String]>) -> Result<Self> {
        let mut magic = Vec::new();
        let open = || File::open(&path);
        open().and_then(|file| file.take(6).read_to_end(&mut magic)).map_err(|error| about(&path, error))?;
        let binary = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            Ok(Some(match &magic[..] {
                [b'P', b'A', b'R', b'1', ..] => {
                    let metadata =
                        types::for_reading(&ArrowReaderMetadata::load(&open()?, Default::default())?)?;
                    let rows = metadata.metadata().file_metadata().num_rows() as u64;
                    (metadata.schema().clone(), Content::Parquet(metadata, 0..rows))
                }
                b"ARROW1" => FileReader::try_new(open()?, None)
                    .map(|reader| (reader.schema(), Content::ArrowFile(0..reader.num_batches() as u64)))?,
                [0xff, 0xff, 0xff, 0xff, ..] => {
                    (StreamReader::try_new(open()?, None)?.schema(), Content::ArrowStream(false))
                }
                _ => return Ok(None),
            }))
        };
        let names = [keys, wanted.unwrap_or_default()].concat();
        let as_csv = || Csv::open(&path, keys, &names).map(|csv| (csv.schema.clone(), Content::Csv(csv)));
        let (schema, content) = binary().map_err(|error| about(&path, error))?.map_or_else(as_csv, Ok)?;
        let named: Vec<_> = names
            .iter()
            .map(|name| schemas::find(&schema, name, &path.display().to_string()))
            .try_collect()?;
        let columns: Vec<_> =
            (0..schema.fields().len()).filter(|column| wanted.is_none() || named.contains(column)).collect();
        if let Content::Parquet(metadata, _) = &content
            && let Some(column) = types::lossy_interval(metadata, &columns)
        {
            let name = schema.field(column).name();
            return Err(about(
                &path,
                format_args!(
                    "{name} is a Parquet INTERVAL, which is not supported; leave it out of the columns"
                ),
            ));
        }
        Ok(Self { path, schema, content, columns })
    }

    /// Adds the values that this rank's rows have in one of the columns that are read. Returns whether it is text in Parquet.
    fn add_values(&self, index: usize, values: &mut Values) -> bool {
        let (Content::Parquet(metadata, own), column) = (&self.content, self.columns[index]) else {
            return false;
        };
        let leaves = metadata.parquet_schema();
        let leaf = (0..leaves.num_columns()).find(|&leaf| leaves.get_column_root_idx(leaf) == column);
        let Some(leaf) = leaf.filter(|_| self.schema.field(column).data_type().is_string()) else {
            return false;
        };
        values.add(
            &self.path,
            row_groups(metadata, own).0.map(|group| metadata.metadata().row_group(group).column(leaf)),
        );
        true
    }

    fn batches(self, coded: &[usize]) -> std::result::Result<Stream, ArrowError> {
        let Self { path, content, columns, .. } = self;
        Ok(match content {
            Content::Parquet(_, own) | Content::ArrowFile(own) if own.is_empty() => {
                Box::new(std::iter::empty())
            }
            Content::ArrowStream(false) => Box::new(std::iter::empty()),
            Content::Parquet(metadata, own) => {
                let (groups, skipped) = row_groups(&metadata, &own);
                let leaves = metadata.parquet_schema();
                let is_coded =
                    |leaf| coded.iter().any(|&index| columns[index] == leaves.get_column_root_idx(leaf));
                let retyped =
                    types::retyped(&metadata, |leaf, _| is_coded(leaf).then(dictionaries::read_type))?;
                let row_bytes = |group: &RowGroupMetaData| {
                    let chunks = group
                        .columns()
                        .iter()
                        .enumerate()
                        .filter(|&(leaf, _)| columns.contains(&leaves.get_column_root_idx(leaf)));
                    let bytes = chunks.map(|(_, chunk)| {
                        chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size())
                    });
                    bytes.sum::<i64>() as usize / group.num_rows().max(1) as usize
                };
                let widest = metadata.metadata().row_groups()[groups.clone()]
                    .iter()
                    .map(row_bytes)
                    .fold(1, usize::max);
                let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(File::open(path)?, retyped)
                    .with_projection(ProjectionMask::roots(leaves, columns.clone()))
                    .with_row_groups(groups.collect())
                    .with_batch_size((BATCH_BYTES / widest).clamp(1, BATCH_ROWS))
                    .with_offset(skipped)
                    .with_limit((own.end - own.start) as usize);
                // The reader keeps the file's order of columns.
                let order = columns
                    .iter()
                    .map(|column| columns.iter().filter(|other| *other < column).count())
                    .collect_vec();
                Box::new(reader.build()?.map(move |batch| batch?.project(&order)))
            }
            Content::ArrowFile(own) => {
                let mut reader = FileReader::try_new_buffered(File::open(path)?, Some(columns))?;
                reader.set_index(own.start as usize)?;
                Box::new(reader.take((own.end - own.start) as usize))
            }
            Content::ArrowStream(true) => {
                Box::new(StreamReader::try_new_buffered(File::open(path)?, Some(columns))?)
            }
            Content::Csv(csv) => Box::new(csv.batches(columns)?),
        })
    }
}

impl Input {
    /// A collective call. With `columns`, only those and the keys are read.
    pub fn open(
        comm: &Communicator,
        path: &Path,
        keys: &[String],
        columns: Option<&[String]>,
        dictionaries: &mut Dictionaries,
    ) -> Result<Self> {
        let opened = expand(path).and_then(|files| {
            let mut parts: Vec<_> =
                files.into_iter().map(|file| Part::open(file, keys, columns)).try_collect()?;
            let first = parts[0].schema.project(&parts[0].columns)?;
            let schema = parts.iter_mut().try_fold(first, |so_far, part| {
                part.columns.sort_by_key(|&column| so_far.index_of(part.schema.field(column).name()).ok());
                let other = part.schema.project(&part.columns)?;
                schemas::merge(&so_far, &other).ok_or_else(|| {
                    about(
                        &part.path,
                        format!(
                            "it has {}, but the files before it {}",
                            schemas::list(&other),
                            schemas::list(&so_far)
                        ),
                    )
                })
            })?;
            Ok((parts, schema))
        });
        let (mut parts, schema) = together(comm, opened)?;
        let size = |part: &Part| if let Content::Parquet(_, all) = &part.content { all.end } else { 0 };
        let (own, mut start) = (share(comm, parts.iter().map(size).sum()), 0);
        let mut rows = own.end - own.start;
        for (reader, part) in (0..comm.size()).cycle().zip(&mut parts) {
            // Arrow files do not say how many rows they have.
            let guess = || {
                part.path.metadata().map_or(0, |file| file.len())
                    / 8
                    / part.schema.fields().len().max(1) as u64
                    / comm.size() as u64
            };
            match &mut part.content {
                Content::Parquet(_, range) => {
                    let [first, last] =
                        [own.start, own.end].map(|row| row.saturating_sub(start).min(range.end));
                    start += std::mem::replace(range, first..last).end;
                }
                Content::ArrowFile(batches) if batches.end < comm.size() as u64 => {
                    (rows, batches.end) =
                        (rows + guess(), if reader == comm.rank() { batches.end } else { 0 });
                }
                Content::ArrowFile(batches) => (rows, *batches) = (rows + guess(), share(comm, batches.end)),
                Content::ArrowStream(is_read) => (rows, *is_read) = (rows + guess(), reader == comm.rank()),
                Content::Csv(csv) => rows += csv.divide(comm, reader)?,
            }
        }
        let mut input =
            Self { parts, schema, rows, spellings: None, coders: Vec::new(), parsed_keys: Vec::new() };
        input.survey_keys(comm, keys.len())?;
        input.find_dictionaries(comm, keys, dictionaries)?;
        Ok(input)
    }

    fn survey_keys(&mut self, comm: &Communicator, keys: usize) -> Result<()> {
        let mut spellings = vec![Spelling::none(); keys];
        for part in &self.parts {
            let Content::Csv(csv) = &part.content else { return Ok(()) };
            spellings.iter_mut().zip(&csv.keys).for_each(|(all, &(_, own))| all.merge(own));
        }
        Spelling::agree(comm, self.spellings.insert(spellings))
    }

    fn find_dictionaries(
        &mut self,
        comm: &Communicator,
        keys: &[String],
        dictionaries: &mut Dictionaries,
    ) -> Result<()> {
        let mut fields = self.schema.fields().iter().map(|field| Field::clone(field)).collect_vec();
        for (index, field) in fields.iter_mut().enumerate().filter(|(_, field)| !keys.contains(field.name()))
        {
            let mut values = Values::new();
            if self.parts.iter().all(|part| part.add_values(index, &mut values)) {
                self.coders.extend(dictionaries.add(comm, field, values)?.map(|coder| (index, coder)));
            }
        }
        self.schema.fields = fields.into();
        Ok(())
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.parts.iter().map(|part| part.path.clone()).collect()
    }

    pub fn spelling(&self, key: usize) -> Option<Spelling> {
        Some(self.spellings.as_ref()?[key])
    }

    /// If this is CSV, and the other input's key is no text, compares a key as the like.
    pub fn adopt_type(&mut self, key: usize, other: &Self, its_column: &str) {
        let theirs = other.schema.field_with_name(its_column).map(|field| widen::plain(field.data_type()));
        let like = self.spelling(key).zip(theirs.ok()).and_then(|(own, theirs)| own.type_beside(theirs));
        self.parsed_keys.extend(like.map(|like| (key, like)));
    }

    /// This rank's share. `progress` is told the rows of each batch that is read.
    pub fn into_table<'a>(self, progress: impl Fn(usize) + 'a) -> Table<'a> {
        let (coded, mut coders) = (self.coders.iter().map(|(index, _)| *index).collect_vec(), self.coders);
        let batches = self.parts.into_iter().flat_map(move |part| {
            let path = part.path.clone();
            let batches = part.batches(&coded).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            batches.map(move |batch| batch.map_err(|error| in_file(&path, error)))
        });
        let batches = batches.map(move |batch| {
            batch
                .inspect(|batch| progress(batch.num_rows()))
                .and_then(|batch| dictionaries::encode(&batch, &mut coders))
        });
        let mut table = Table::from_parts(Arc::new(self.schema), batches, Some(self.rows));
        table.hints.parsed_keys = self.parsed_keys;
        table
    }
}

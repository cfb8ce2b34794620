//! A table in a file, a folder or a glob, of which each rank reads its share.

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
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use tutti_ccl::Communicator;

use super::csv::Csv;
use super::{about, in_file};
use crate::exchange::ends_of;
use crate::team::{share, together};
use crate::{Result, Table, schemas, widen};

const BATCH_ROWS: usize = 8192;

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
    /// The columns that are read, ascending.
    columns: Vec<usize>,
}

/// An input whose columns are known, and whose rows are divided among the ranks.
pub struct Input {
    parts: Vec<Part>,
    schema: Schema,
    rows: u64,
}

/// Hidden files, and those such as Spark's `_SUCCESS`, are not part of a folder.
fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.into()]);
    }
    let text = path.to_string_lossy();
    let pattern = if path.is_dir() { format!("{}/**/*", glob::Pattern::escape(&text)) } else { text.into() };
    let found: Vec<_> = glob::glob(&pattern)
        .map_err(|error| about(path, error))?
        .try_collect()
        .map_err(|error| about(path, error))?;
    let is_hidden = |file: &PathBuf| {
        file.strip_prefix(path)
            .is_ok_and(|rest| rest.iter().any(|name| name.to_string_lossy().starts_with(['.', '_'])))
    };
    let files = found.into_iter().filter(|file| file.is_file() && !is_hidden(file)).collect_vec();
    if files.is_empty() {
        Err(about(path, "there is no such file, nor a folder or glob with files in it"))
    } else {
        Ok(files)
    }
}

/// In Parquet they are plain strings anyway, and rows are made from those.
fn without_views(metadata: ArrowReaderMetadata) -> parquet::errors::Result<ArrowReaderMetadata> {
    let plain = |field: &Arc<Field>| match field.data_type() {
        DataType::Utf8View => Arc::new(Field::clone(field).with_data_type(DataType::LargeUtf8)),
        _ => field.clone(),
    };
    let schema = Schema::new(metadata.schema().fields().iter().map(plain).collect_vec());
    if schema.fields() == metadata.schema().fields() {
        return Ok(metadata);
    }
    ArrowReaderMetadata::try_new(
        metadata.metadata().clone(),
        ArrowReaderOptions::new().with_schema(schema.into()),
    )
}

impl Part {
    fn open(path: PathBuf, keys: &[String], wanted: Option<&[String]>) -> Result<Self> {
        let mut magic = Vec::new();
        let open = || File::open(&path);
        open().and_then(|file| file.take(6).read_to_end(&mut magic)).map_err(|error| about(&path, error))?;
        let binary = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            Ok(Some(match &magic[..] {
                [b'P', b'A', b'R', b'1', ..] => {
                    let metadata = without_views(ArrowReaderMetadata::load(&open()?, Default::default())?)?;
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
        let columns =
            (0..schema.fields().len()).filter(|column| wanted.is_none() || named.contains(column)).collect();
        Ok(Self { path, schema, content, columns })
    }

    fn batches(self) -> std::result::Result<Stream, ArrowError> {
        let Self { path, content, columns, .. } = self;
        Ok(match content {
            Content::Parquet(_, own) | Content::ArrowFile(own) if own.is_empty() => {
                Box::new(std::iter::empty())
            }
            Content::ArrowStream(false) => Box::new(std::iter::empty()),
            Content::Parquet(metadata, own) => {
                let ends =
                    ends_of(metadata.metadata().row_groups().iter().map(|group| group.num_rows() as usize));
                let groups = ends.partition_point(|&end| end as u64 <= own.start) - 1
                    ..ends.partition_point(|&end| (end as u64) < own.end);
                let skipped = own.start - ends[groups.start] as u64;
                let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(File::open(path)?, metadata);
                let projection = ProjectionMask::roots(reader.parquet_schema(), columns);
                let reader = reader
                    .with_projection(projection)
                    .with_row_groups(groups.collect())
                    .with_batch_size(BATCH_ROWS);
                Box::new(
                    reader
                        .with_offset(skipped as usize)
                        .with_limit((own.end - own.start) as usize)
                        .build()?,
                )
            }
            Content::ArrowFile(own) => {
                let mut reader = FileReader::try_new_buffered(File::open(path)?, Some(columns))?;
                reader.set_index(own.start as usize)?;
                Box::new(reader.take((own.end - own.start) as usize))
            }
            Content::ArrowStream(true) => {
                Box::new(StreamReader::try_new_buffered(File::open(path)?, Some(columns))?)
            }
            Content::Csv(csv) => Box::new(csv.batches(columns, BATCH_ROWS)?),
        })
    }
}

impl Input {
    /// A collective call. With `columns`, only those and the keys are read. A file's format follows from its content.
    pub fn open(
        comm: &Communicator,
        path: &Path,
        keys: &[String],
        columns: Option<&[String]>,
    ) -> Result<Self> {
        let opened = expand(path).and_then(|files| {
            let parts: Vec<_> =
                files.into_iter().map(|file| Part::open(file, keys, columns)).try_collect()?;
            let first = parts[0].schema.project(&parts[0].columns)?;
            let schema = parts.iter().try_fold(first, |so_far, part| {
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
        Ok(Self { parts, schema, rows })
    }

    /// Its files.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().map(|part| &*part.path)
    }

    /// About how many rows this rank reads.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// If this is CSV, and the other input has integers in its column, reads a column as integers too.
    pub fn adopt_type(&mut self, column: &str, other: &Self, its_column: &str) {
        let is_csv = self.parts.iter().all(|part| matches!(part.content, Content::Csv(_)));
        let theirs = other.schema.field_with_name(its_column).map(|field| widen::plain(field.data_type()));
        let Some(theirs) = theirs.ok().filter(|_| is_csv) else { return };
        // Reading text as a decimal, a date or a time may round it, which would match the wrong rows.
        let wide = match theirs {
            DataType::UInt64 => DataType::UInt64,
            integer if integer.is_integer() => DataType::Int64,
            _ => return,
        };
        let adopt = |field: &Arc<Field>| {
            if field.name() == column {
                Arc::new(Field::new(column, wide.clone(), true))
            } else {
                field.clone()
            }
        };
        self.schema.fields = self.schema.fields.iter().map(adopt).collect();
    }

    /// This rank's share. `progress` is told the rows of each batch that is read.
    pub fn into_table<'a>(self, progress: impl Fn(usize) + 'a) -> Table<'a> {
        let batches = self.parts.into_iter().flat_map(|part| {
            let path = part.path.clone();
            let batches = part.batches().unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            batches.map(move |batch| batch.map_err(|error| in_file(&path, error)))
        });
        let batches =
            Box::new(batches.inspect(move |batch| progress(batch.as_ref().map_or(0, RecordBatch::num_rows))));
        Table { schema: Arc::new(self.schema), batches, rows: Some(self.rows) }
    }
}

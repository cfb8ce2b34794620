//! Writes a table that the ranks have in shares. Each encodes its own, and nothing appears before all have finished.

use std::fs::{File, Permissions};
use std::io::{BufWriter, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use tempfile::TempPath;
use tutti_ccl::Communicator;

use super::about;
use crate::team::{or_abort, together};
use crate::{Error, Result};

const ROW_GROUP_BYTES: usize = 32 << 20;
/// A column whose values are mostly different gives up its dictionary early, which would only cost time.
const DICTIONARY_BYTES: usize = 64 << 10;
const MESSAGE_BYTES: usize = 4 << 20;

type Outcome<T = ()> = std::result::Result<T, ArrowError>;

enum Encoder {
    Csv(Box<arrow_csv::Writer<BufWriter<File>>>),
    Parquet(Box<ArrowWriter<File>>),
}

/// One rank's end of an output.
pub struct Writer<'a> {
    comm: &'a Communicator,
    path: PathBuf,
    is_folder: bool,
    encoder: Encoder,
    /// The file that becomes the output, or this rank's part of a folder. It is removed unless all goes well.
    draft: Option<TempPath>,
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending))
}

impl<'a> Writer<'a> {
    /// A collective call. The path ends in `.csv` or `.parquet` for one file, or in `/` for a new folder with a Parquet file for each rank.
    pub fn create<'i>(
        comm: &'a Communicator,
        path: &Path,
        schema: SchemaRef,
        inputs: impl Iterator<Item = &'i Path>,
    ) -> Result<Self> {
        together(comm, Self::open(comm, path, schema, inputs))
    }

    fn open<'i>(
        comm: &'a Communicator,
        given: &Path,
        schema: SchemaRef,
        mut inputs: impl Iterator<Item = &'i Path>,
    ) -> Result<Self> {
        let (is_folder, is_csv) = (
            given.as_os_str().as_encoded_bytes().ends_with(b"/") || given.is_dir(),
            has_ending(given, "csv"),
        );
        let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        match () {
            _ if is_folder && given.read_dir().is_ok_and(|mut entries| entries.next().is_some()) => {
                return Err(about(given, "the folder is not empty"));
            }
            _ if !(is_folder || is_csv || has_ending(given, "parquet")) => {
                return Err(about(given, "an output ends in .csv, .parquet or /"));
            }
            _ if identity(given).is_some() && inputs.any(|input| identity(input) == identity(given)) => {
                return Err(about(given, "the output would replace an input"));
            }
            _ => {}
        }
        let open = || -> Outcome<Self> {
            let path = given.canonicalize().or_else(|_| std::path::absolute(given))?;
            let (file, draft) = if is_folder || comm.rank() == 0 {
                let permissions = path
                    .metadata()
                    .ok()
                    .filter(|_| !is_folder)
                    .map_or(Permissions::from_mode(0o666), |old| old.permissions());
                let (file, draft) = tempfile::Builder::new()
                    .prefix(".tutti")
                    .permissions(permissions)
                    .tempfile_in(path.parent().unwrap_or(&path))?
                    .into_parts();
                (file, Some(draft))
            } else {
                (tempfile::tempfile()?, None)
            };
            let encoder = if is_csv && !is_folder {
                let mut writer =
                    arrow_csv::WriterBuilder::new().with_header(comm.rank() == 0).build(BufWriter::new(file));
                writer.write(&RecordBatch::new_empty(schema))?;
                Encoder::Csv(writer.into())
            } else {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_statistics_enabled(EnabledStatistics::Chunk);
                let properties = properties
                    .set_dictionary_page_size_limit(DICTIONARY_BYTES)
                    .set_offset_index_disabled(true)
                    .build();
                Encoder::Parquet(ArrowWriter::try_new(file, schema, Some(properties))?.into())
            };
            Ok(Self { comm, path, is_folder, encoder, draft })
        };
        open().map_err(|error| about(given, format_args!("cannot write it: {error}")))
    }

    /// Adds rows of this rank's.
    pub fn write(&mut self, batch: &RecordBatch) -> Outcome {
        match &mut self.encoder {
            Encoder::Csv(writer) => writer.write(batch),
            Encoder::Parquet(writer) => {
                writer.write(batch)?;
                Ok(if writer.in_progress_size() < ROW_GROUP_BYTES { Ok(()) } else { writer.flush() }?)
            }
        }
    }

    /// A collective call, after which the output is there.
    pub fn finish(self) -> Result<()> {
        let Self { comm, path, is_folder, encoder, draft } = self;
        let failed = |cause| Error::System { action: format!("write {}", path.display()), cause };
        let file = or_abort(
            comm,
            if is_folder { encoder.close().map_err(Error::from) } else { encoder.gather(comm) },
        )?;
        together(comm, draft.iter().try_for_each(|_| file.sync_all()).map_err(failed))?;
        let publish = |draft: TempPath| {
            let target = if is_folder {
                std::fs::create_dir_all(&path)
                    .map(|()| path.join(format!("part-{:05}.parquet", comm.rank())))?
            } else {
                path.clone()
            };
            Ok(draft.persist(target)?)
        };
        together(comm, draft.map_or(Ok(()), publish).map_err(failed))
    }
}

impl Encoder {
    fn close(self) -> Outcome<File> {
        Ok(match self {
            Self::Csv(writer) => writer.into_inner().into_inner().map_err(std::io::Error::from)?,
            Self::Parquet(writer) => writer.into_inner()?,
        })
    }

    /// Rank 0 appends the others' files to its own, without decoding them.
    fn gather(self, comm: &Communicator) -> Result<File> {
        let mut message = vec![0; MESSAGE_BYTES];
        if comm.rank() != 0 {
            let mut file = self.close()?;
            file.rewind().map_err(ArrowError::from)?;
            loop {
                let len = file.read(&mut message).map_err(ArrowError::from)?;
                comm.send(&message[..len], 0, 0)?;
                if len == 0 {
                    return Ok(file);
                }
            }
        }
        let mut receive = |rank: usize, file: &mut File| -> Result<()> {
            while let len @ 1.. = comm.recv(&mut message, rank, 0)? {
                file.write_all(&message[..len]).map_err(ArrowError::from)?;
            }
            Ok(())
        };
        let Self::Parquet(writer) = self else {
            let mut file = self.close()?;
            return (1..comm.size()).try_for_each(|rank| receive(rank, &mut file)).map(|()| file);
        };
        let (mut writer, _) = writer.into_serialized_writer().map_err(ArrowError::from)?;
        for rank in 1..comm.size() {
            let mut part = tempfile::tempfile().map_err(ArrowError::from)?;
            receive(rank, &mut part)?;
            append_row_groups(&mut writer, &part)?;
        }
        Ok(writer.into_inner().map_err(ArrowError::from)?)
    }
}

fn append_row_groups(writer: &mut SerializedFileWriter<File>, part: &File) -> Outcome {
    for group in ParquetMetaDataReader::new().parse_and_finish(part)?.row_groups() {
        let mut copy = writer.next_row_group()?;
        for column in group.columns() {
            let (bytes_written, rows_written) = (column.compressed_size() as u64, group.num_rows() as u64);
            let closed = ColumnCloseResult {
                bytes_written,
                rows_written,
                metadata: column.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            copy.append_column(part, closed)?;
        }
        copy.close()?;
    }
    Ok(())
}

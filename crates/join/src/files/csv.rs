//! CSV. Every column is text, so values come out as they went in, and an empty one is null.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::builder::LargeStringBuilder;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use csv::{ByteRecord, Reader, ReaderBuilder};
use itertools::Itertools;
use tutti_ccl::Communicator;

use super::input::{BATCH_BYTES, BATCH_ROWS};
use super::spelling::Spelling;
use super::{about, in_file};
use crate::Result;
use crate::team::{share, together};

/// The header is among so many rows, which take at most so many bytes.
const FIRST_ROWS: usize = 20;
const FIRST_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub(super) struct Csv {
    path: PathBuf,
    separator: u8,
    pub schema: SchemaRef,
    /// For each key, its column and how it is written in this rank's rows.
    pub keys: Vec<(usize, Spelling)>,
    /// The bytes of the rows, or of those that this rank reads.
    body: Range<u64>,
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|field| !field.trim_ascii().is_empty()).count()
}

fn is_blank(row: &ByteRecord) -> bool {
    row.iter().all(|field| field.trim_ascii().is_empty())
}

/// Whether each quote that opens a field is closed at the field's end. The parser lets a stray one swallow the next lines.
fn has_sound_quotes(line: &[u8], separator: u8) -> bool {
    let pieces = line.split(|&byte| byte == b'"').collect_vec();
    let mut after_closing = pieces.iter().step_by(2).skip(1).filter_map(|piece| piece.first());
    pieces.len() % 2 == 1 && after_closing.all(|byte| [separator, b'\r', b'\n'].contains(byte))
}

fn reader<R: Read>(bytes: R, separator: u8) -> Reader<R> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(1 << 16)
        .from_reader(bytes)
}

impl Csv {
    /// The header is the first row that names all keys, under any usual separator. `names` are spelled as they are here.
    pub fn open(path: &Path, keys: &[String], names: &[String]) -> Result<Self> {
        let mut start = Vec::new();
        let len = File::open(path)
            .and_then(|file| (&file).take(FIRST_BYTES).read_to_end(&mut start).and(file.metadata()))
            .map_err(|error| about(path, error))?
            .len();
        if start.iter().take(1024).any(|&byte| byte == 0) {
            return Err(about(
                path,
                "this is neither Parquet, Arrow nor UTF-8 text; save CSV as UTF-8, not UTF-16, and unpack what is compressed",
            ));
        }
        let header = |(row, separator): (usize, u8)| {
            let mut reader = reader(&start[..], separator);
            let mut rows =
                reader.byte_records().flatten().filter(|row| !is_blank(row)).take(row + 1).collect_vec();
            // What is above a header is a title only if it is narrower.
            let fields = rows.pop().filter(|last| {
                rows.len() == row && rows.iter().all(|title| filled(title) < filled(last).max(2))
            })?;
            let fields =
                fields.iter().map(|field| String::from_utf8_lossy(field).trim().to_owned()).collect_vec();
            let spelled = |field: &String| {
                names
                    .iter()
                    .find(|name| !fields.contains(name) && name.to_lowercase() == field.to_lowercase())
                    .unwrap_or(field)
                    .clone()
            };
            Some((separator, fields.iter().map(spelled).collect_vec(), reader.position().byte()))
        };
        let widest = |row, keys: &[String]| {
            let headers = b"|\t;,".iter().filter_map(|&separator| header((row, separator)));
            headers
                .filter(|(_, fields, _)| keys.iter().all(|key| fields.contains(key)))
                .max_by_key(|(_, fields, _)| fields.len())
        };
        let found = (0..FIRST_ROWS).find_map(|row| widest(row, keys)).or_else(|| widest(0, &[]));
        let (separator, fields, body_start) =
            found.ok_or_else(|| about(path, "it is empty, without even a header"))?;
        let keys = keys
            .iter()
            .filter_map(|key| Some((fields.iter().position(|field| field == key)?, Spelling::none())))
            .collect();
        let schema = Schema::new(
            fields.into_iter().map(|name| Field::new(name, DataType::LargeUtf8, true)).collect_vec(),
        );
        Ok(Self { path: path.into(), separator, schema: Arc::new(schema), keys, body: body_start..len })
    }

    fn rows_from(&self, start: u64) -> std::io::Result<Reader<File>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(start))?;
        Ok(reader(file, self.separator))
    }

    /// The end of the first line that ends at or after a place, as the parser sees it: before the LF of a CRLF.
    fn line_end(&self, place: u64) -> std::io::Result<u64> {
        if place <= self.body.start || place >= self.body.end {
            return Ok(place);
        }
        let mut file = BufReader::new(File::open(&self.path)?);
        file.seek(SeekFrom::Start(place))?;
        // Beginning within a run of line ends would give a place at which the parser never stops.
        let is_end = |byte: &u8| b"\r\n".contains(byte);
        let bytes = (place + 1..).zip(file.bytes().map_while(std::result::Result::ok));
        Ok(bytes
            .skip_while(|(_, byte)| is_end(byte))
            .find(|(_, byte)| is_end(byte))
            .map_or(self.body.end, |(after, _)| after))
    }

    /// The line in which a place is.
    fn line_of(&self, place: u64) -> usize {
        File::open(&self.path).map_or(0, |file| BufReader::new(file).take(place).split(b'\n').count().max(1))
    }

    /// Goes through the rows that begin in a range. Returns their number, where they end, and the first fault.
    fn survey(
        &mut self,
        comm: &Communicator,
        range: Range<u64>,
    ) -> std::io::Result<(u64, u64, Option<String>)> {
        let (mut reader, mut row, columns) =
            (self.rows_from(range.start)?, ByteRecord::new(), self.schema.fields().len());
        let (mut rows, mut end, mut fault) = (0, range.start, None);
        self.keys.iter_mut().for_each(|(_, spelling)| *spelling = Spelling::none());
        while end < range.end && reader.read_byte_record(&mut row)? {
            let start = std::mem::replace(&mut end, range.start + reader.position().byte());
            let mut line = Vec::new();
            if row.as_slice().iter().any(|byte| b"\r\n".contains(byte)) {
                line.resize((end - start) as usize, 0);
                reader.get_ref().read_exact_at(&mut line, start)?;
            }
            if rows % BATCH_ROWS as u64 == 0 && comm.check().is_err() {
                break;
            }
            let problem = match () {
                _ if is_blank(&row) => continue,
                _ if !line.is_empty() && !has_sound_quotes(&line, self.separator) => {
                    Some("is within quotes that are never closed, or not at the end of a field".into())
                }
                _ if row.len() != columns => {
                    Some(format!("has {} fields, and the header {columns}", row.len()))
                }
                _ if str::from_utf8(row.as_slice()).is_err() => Some("is not UTF-8".into()),
                _ => None,
            };
            fault = fault
                .or_else(|| Some(problem?).map(|problem| format!("line {} {problem}", self.line_of(end))));
            for (column, spelling) in &mut self.keys {
                let key = row.get(*column).and_then(|key| str::from_utf8(key).ok());
                key.into_iter().for_each(|key| spelling.merge(Spelling::of(key)));
            }
            rows += 1;
        }
        Ok((rows, end.max(range.end), fault))
    }

    /// A collective call, which leaves this rank its run of lines, and counts its rows. If a cut falls within quotes, `reader` takes all.
    pub fn divide(&mut self, comm: &Communicator, reader: usize) -> Result<u64> {
        let own = share(comm, self.body.end - self.body.start);
        let surveyed = (|| {
            let range =
                self.line_end(self.body.start + own.start)?..self.line_end(self.body.start + own.end)?;
            Ok((range.clone(), self.survey(comm, range)?))
        })();
        let path = self.path.clone();
        let failed = |error: std::io::Error| about(&path, error);
        let (mut range, (mut rows, end, mut fault)) = together(comm, surveyed.map_err(failed))?;
        let mut overruns = [u64::from(end != range.end)];
        comm.allreduce(&mut overruns, tutti_ccl::Op::Max)?;
        if overruns != [0] {
            range = if comm.rank() == reader { self.body.clone() } else { 0..0 };
            (rows, _, fault) = together(comm, self.survey(comm, range.clone()).map_err(failed))?;
        }
        together(comm, fault.map_or(Ok(()), |fault| Err(about(&self.path, fault))))?;
        self.body = range;
        Ok(rows)
    }

    pub fn batches(
        self,
        columns: Vec<usize>,
    ) -> std::result::Result<impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>>, ArrowError>
    {
        let (schema, mut row) = (Arc::new(self.schema.project(&columns)?), csv::StringRecord::new());
        let mut reader = reader(
            self.rows_from(self.body.start)?.into_inner().take(self.body.end - self.body.start),
            self.separator,
        );
        let mut next = move || {
            let (mut builders, mut rows) =
                (columns.iter().map(|_| LargeStringBuilder::new()).collect_vec(), 0);
            let start = reader.position().byte();
            while rows < BATCH_ROWS
                && reader.position().byte() - start < BATCH_BYTES as u64
                && reader.read_record(&mut row).map_err(|error| in_file(&self.path, error))?
            {
                if !is_blank(row.as_byte_record()) {
                    builders.iter_mut().zip(&columns).for_each(|(builder, &column)| {
                        builder.append_option(row.get(column).filter(|value| !value.is_empty()))
                    });
                    rows += 1;
                }
            }
            let columns = builders.iter_mut().map(|builder| Arc::new(builder.finish()) as ArrayRef).collect();
            (rows > 0).then(|| RecordBatch::try_new(schema.clone(), columns)).transpose()
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

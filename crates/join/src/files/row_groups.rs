//! Encodes Parquet. Each rank appends whole row groups to a draft, and one footer then says where all of them are.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, DataType, Schema};
use itertools::Itertools;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, Type};
use parquet::errors::ParquetError;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter,
    RowGroupMetaData,
};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tutti_ccl::Communicator;

use super::draft::Draft;
use super::{types, with_columns};
use crate::Result;
use crate::rows::cast;
use crate::team::gather_bytes;

const ROW_GROUP_BYTES: usize = 32 << 20;
/// A column whose values are mostly different gives up its dictionary early, which would only cost time.
const DICTIONARY_BYTES: usize = 64 << 10;

type Outcome<T = ()> = std::result::Result<T, ArrowError>;

pub(super) struct RowGroups {
    writer: ArrowWriter<Vec<u8>>,
    /// The columns that must be cast, and to what.
    casts: Vec<(usize, DataType)>,
    /// For each row group, its place in the draft less that in the writer's bytes.
    shifts: Vec<i64>,
}

fn moved(group: &RowGroupMetaData, by: i64) -> std::result::Result<RowGroupMetaData, ParquetError> {
    let column = |old: &ColumnChunkMetaData| {
        let new = old.clone().into_builder().set_data_page_offset(old.data_page_offset() + by);
        new.set_dictionary_page_offset(old.dictionary_page_offset().map(|offset| offset + by)).build()
    };
    let new = group.clone().into_builder().set_file_offset(group.file_offset().unwrap_or(0) + by);
    new.set_column_metadata(group.columns().iter().map(column).try_collect()?).build()
}

fn footer(file: &FileMetaData, groups: Vec<RowGroupMetaData>) -> Outcome<Vec<u8>> {
    let groups = groups.into_iter().sorted_by_key(RowGroupMetaData::file_offset);
    let groups = (0..).zip(groups).map(|(index, group)| group.into_builder().set_ordinal(index).build());
    let mut bytes = Vec::new();
    ParquetMetaDataWriter::new(&mut bytes, &ParquetMetaData::new(file.clone(), groups.try_collect()?))
        .finish()?;
    Ok(bytes)
}

impl RowGroups {
    /// With the bytes that begin a file.
    pub fn new(given: &Schema) -> Outcome<(Self, Vec<u8>)> {
        if let Some(name) = given.fields().iter().map(|field| field.name()).duplicates().next() {
            return Err(ArrowError::SchemaError(format!("Parquet cannot have two columns called {name:?}")));
        }
        let schema = Arc::new(types::for_writing(given));
        let types = schema.fields().iter().map(|field| field.data_type().clone()).enumerate();
        let casts = types.filter(|(column, to)| given.field(*column).data_type() != to).collect();
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_offset_index_disabled(true);
        for column in ArrowSchemaConverter::new().convert(&schema)?.columns() {
            // That is smaller than what Snappy makes of plain integers, and faster.
            if matches!(column.physical_type(), Type::INT32 | Type::INT64) {
                properties =
                    properties.set_column_encoding(column.path().clone(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let mut writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties.build()))?;
        writer.sync()?;
        let start = std::mem::take(writer.inner_mut());
        Ok((Self { writer, casts, shifts: Vec::new() }, start))
    }

    pub fn write(&mut self, batch: &RecordBatch, draft: &mut Draft) -> Outcome {
        let mut columns = batch.columns().to_vec();
        for (column, to) in &self.casts {
            columns[*column] = cast(&columns[*column], to)?;
        }
        self.writer.write(&with_columns(batch, columns)?)?;
        if self.writer.in_progress_size() >= ROW_GROUP_BYTES {
            self.writer.flush()?;
        }
        self.append(draft)
    }

    /// Moves the row groups that are complete to the draft.
    fn append(&mut self, draft: &mut Draft) -> Outcome {
        let groups = self.writer.flushed_row_groups().len();
        if groups > self.shifts.len() {
            self.writer.sync()?;
            let start = self.writer.bytes_written() - self.writer.inner().len();
            self.shifts.resize(groups, draft.append(self.writer.inner())? as i64 - start as i64);
            self.writer.inner_mut().clear();
        }
        Ok(())
    }

    /// A collective call, if ranks share the draft.
    pub fn finish(mut self, sharers: Option<&Communicator>, draft: &mut Draft) -> Result<()> {
        self.writer.flush().map_err(ArrowError::from)?;
        self.append(draft)?;
        let more = sharers.map_or(Ok(0), |comm| draft.gather(comm))? as i64;
        let own = self.writer.finish().map_err(ArrowError::from)?;
        let groups =
            own.row_groups().iter().zip(self.shifts).map(|(group, shift)| moved(group, shift + more));
        let mut bytes = footer(own.file_metadata(), groups.try_collect().map_err(ArrowError::from)?)?;
        let footers = sharers.map(|comm| gather_bytes(comm, &bytes)).transpose()?;
        if !draft.is_own {
            return Ok(());
        }
        if let Some(footers) = footers {
            let decode = |footer: &Vec<u8>| {
                ParquetMetaDataReader::decode_metadata(&footer[..footer.len() - FOOTER_SIZE])
            };
            let groups = footers.iter().map(decode).map_ok(|part| part.row_groups().to_vec()).flatten_ok();
            bytes = footer(own.file_metadata(), groups.try_collect().map_err(ArrowError::from)?)?;
        }
        Ok(draft.append(&bytes).map(drop).map_err(ArrowError::from)?)
    }
}

//! Text columns with few different values go through the join as numbers. Parquet has those values in its dictionary pages,
//! so the ranks can agree on one list before they read any rows.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, UInt16Type};
use arrow_array::{Array, ArrayRef, DictionaryArray, LargeStringArray, RecordBatch};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use itertools::Itertools;
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use rustc_hash::FxHashSet;
use tutti_ccl::Communicator;

use super::with_columns;
use crate::Result;
use crate::rows::cast;
use crate::team::gather_bytes;

/// Of all values of a column, with their lengths. Each takes at least 4, so their numbers fit 16 bits.
const MOST_BYTES: usize = 256 << 10;
/// In the metadata of a field that has numbers in place of its values, which dictionary has those.
const MARK: &str = "tutti:dictionary";

/// The type that the Parquet reader must be asked for.
pub(super) fn read_type() -> DataType {
    DataType::Dictionary(DataType::Int32.into(), DataType::LargeUtf8.into())
}

/// Values in Parquet's plain encoding.
fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        bytes.split_off(..len as usize)
    })
}

/// A column's values, unless they are too many.
pub(super) struct Values(Option<(FxHashSet<Vec<u8>>, usize)>);

impl Values {
    pub fn new() -> Self {
        Self(Some(Default::default()))
    }

    fn add_plain(&mut self, plain: Option<&[u8]>) {
        self.0 = self.0.take().zip(plain).and_then(|((mut values, mut bytes), plain)| {
            for value in split(plain) {
                if !values.contains(value) {
                    bytes += 4 + value.len();
                    values.insert(value.to_vec());
                }
            }
            (bytes <= MOST_BYTES).then_some((values, bytes))
        });
    }

    /// Adds those of column chunks, if all are in their dictionaries. What is wrong with the file is left for its reader to say.
    pub fn add<'a>(&mut self, path: &Path, chunks: impl Iterator<Item = &'a ColumnChunkMetaData>) {
        let page = |chunk: &ColumnChunkMetaData| {
            let pages = chunk.page_encoding_stats_mask()?;
            let is_whole =
                pages.is_only(Encoding::RLE_DICTIONARY) || pages.is_only(Encoding::PLAIN_DICTIONARY);
            let is_small = chunk.data_page_offset() - chunk.dictionary_page_offset()? <= MOST_BYTES as i64;
            let file = Arc::new((is_whole && is_small).then(|| File::open(path))?.ok()?);
            SerializedPageReader::new(file, chunk, 0, None)
                .ok()?
                .get_next_page()
                .ok()?
                .filter(Page::is_dictionary_page)
        };
        for chunk in chunks {
            let page = self.0.as_ref().and_then(|_| page(chunk));
            self.add_plain(page.as_ref().map(|page| &page.buffer()[..]));
        }
    }

    /// A collective call. Those of all ranks, sorted.
    fn agree(self, comm: &Communicator) -> Result<Option<LargeStringArray>> {
        let plain = |value: Vec<u8>| [&(value.len() as u32).to_le_bytes()[..], &value].concat();
        let own = self.0.map_or(Vec::new(), |(values, _)| {
            [1].into_iter().chain(values.into_iter().flat_map(plain)).collect()
        });
        let mut all = Self::new();
        gather_bytes(comm, &own)?.iter().for_each(|bytes| all.add_plain(bytes.get(1..)));
        let texts = all
            .0
            .and_then(|(values, _)| values.into_iter().sorted().map(String::from_utf8).try_collect().ok());
        Ok(texts.map(|texts: Vec<_>| texts.into()))
    }
}

/// Turns one column into numbers.
pub(super) struct Coder {
    values: LargeStringArray,
    /// The dictionary of the last batch, and the number of each of its values.
    last: Option<(ArrayRef, Vec<u16>)>,
}

impl Coder {
    fn encode(&mut self, column: &ArrayRef) -> std::result::Result<ArrayRef, ArrowError> {
        let column = column.as_dictionary::<Int32Type>();
        let is_same = |(known, _): &(ArrayRef, _)| known.to_data().ptr_eq(&column.values().to_data());
        let (_, numbers) = match self.last.take().filter(is_same) {
            Some(last) => self.last.insert(last),
            None => {
                let all = self.values.iter().flatten().collect_vec();
                // The reader may put an empty value in for nulls.
                let number = |value: &str| {
                    all.binary_search(&value).ok().or(value.is_empty().then_some(0)).map(|at| at as u16)
                };
                let numbers: Option<_> = column
                    .values()
                    .as_string::<i64>()
                    .iter()
                    .map(|value| number(value.unwrap_or("")))
                    .collect();
                let missing =
                    || ArrowError::ParquetError("a value is in none of its column's dictionaries".into());
                self.last.insert((column.values().clone(), numbers.ok_or_else(missing)?))
            }
        };
        Ok(Arc::new(
            column.keys().unary::<_, UInt16Type>(|key| numbers.get(key as usize).copied().unwrap_or(0)),
        ))
    }
}

/// Turns some columns into numbers.
pub(super) fn encode(
    batch: &RecordBatch,
    coders: &mut [(usize, Coder)],
) -> std::result::Result<RecordBatch, ArrowError> {
    let mut columns = batch.columns().to_vec();
    for (index, coder) in coders {
        columns[*index] = coder.encode(&columns[*index])?;
    }
    with_columns(batch, columns)
}

/// Those of both inputs, in the types of their columns.
#[derive(Default)]
pub(super) struct Dictionaries(HashMap<String, ArrayRef>);

impl Dictionaries {
    /// A collective call. If it succeeds, the field becomes that of the numbers.
    pub fn add(&mut self, comm: &Communicator, field: &mut Field, own: Values) -> Result<Option<Coder>> {
        let Some(values) = own.agree(comm)? else { return Ok(None) };
        let name = self.0.len().to_string();
        self.0.insert(name.clone(), cast(&(Arc::new(values.clone()) as ArrayRef), field.data_type())?);
        field.set_data_type(DataType::UInt16);
        field.metadata_mut().insert(MARK, name);
        Ok(Some(Coder { values, last: None }))
    }

    fn of(&self, field: &Field) -> Option<&ArrayRef> {
        self.0.get(field.metadata().get(MARK)?)
    }

    /// The columns as they were in the files.
    pub fn restore_schema(&self, schema: &Schema) -> SchemaRef {
        let restore = |field: &Arc<Field>| {
            let mut restored = Field::clone(field);
            if let Some(values) = self.of(field) {
                restored.set_data_type(values.data_type().clone());
                restored.metadata_mut().remove(MARK);
            }
            restored
        };
        Arc::new(Schema::new(schema.fields().iter().map(restore).collect_vec()))
    }

    /// The numbers become dictionary arrays, which writers take for columns of their values' type.
    pub fn restore(&self, batch: &RecordBatch) -> std::result::Result<RecordBatch, ArrowError> {
        let mut columns = batch.columns().to_vec();
        for (field, column) in batch.schema_ref().fields().iter().zip(&mut columns) {
            if let Some(values) = self.of(field) {
                *column = Arc::new(DictionaryArray::try_new(
                    column.as_primitive::<UInt16Type>().clone(),
                    values.clone(),
                )?);
            }
        }
        with_columns(batch, columns)
    }
}

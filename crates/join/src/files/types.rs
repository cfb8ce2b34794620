//! Where Parquet's types and Arrow's do not map to each other as they are.

use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, Type};

/// Gives a field other types at its leaves, which it goes through in Parquet's order.
fn with_leaves(field: &FieldRef, new: &mut impl FnMut(&DataType) -> Option<DataType>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::List(item) => DataType::List(with_leaves(item, new)),
        DataType::LargeList(item) => DataType::LargeList(with_leaves(item, new)),
        DataType::ListView(item) => DataType::ListView(with_leaves(item, new)),
        DataType::LargeListView(item) => DataType::LargeListView(with_leaves(item, new)),
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(with_leaves(item, new), *len),
        DataType::Map(entries, is_sorted) => DataType::Map(with_leaves(entries, new), *is_sorted),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| with_leaves(field, new)).collect())
        }
        leaf => new(leaf).unwrap_or_else(|| leaf.clone()),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

/// Has some leaves read as other types. `new` gets the number of each.
pub(super) fn retyped(
    metadata: &ArrowReaderMetadata,
    new: impl Fn(usize, &DataType) -> Option<DataType>,
) -> parquet::errors::Result<ArrowReaderMetadata> {
    let mut leaves = 0..metadata.parquet_schema().num_columns();
    let fields = metadata
        .schema()
        .fields()
        .iter()
        .map(|field| with_leaves(field, &mut |old| new(leaves.next()?, old)));
    let schema = Schema::new(fields.collect::<Vec<_>>());
    if schema.fields() == metadata.schema().fields() {
        return Ok(metadata.clone());
    }
    ArrowReaderMetadata::try_new(
        metadata.metadata().clone(),
        ArrowReaderOptions::new().with_schema(schema.into()),
    )
}

fn is_from_arrow(metadata: &ArrowReaderMetadata) -> bool {
    let mut pairs = metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    pairs.any(|pair| pair.key == ARROW_SCHEMA_META_KEY)
}

pub(super) fn for_reading(metadata: &ArrowReaderMetadata) -> parquet::errors::Result<ArrowReaderMetadata> {
    retyped(metadata, |leaf, old| match old {
        // Rows are made from plain strings, which these are in the file.
        DataType::Utf8View => Some(DataType::LargeUtf8),
        // Spark writes microseconds, and years such as 9999 at which nanoseconds wrap.
        DataType::Timestamp(_, zone)
            if metadata.parquet_schema().column(leaf).physical_type() == Type::INT96 =>
        {
            Some(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
                .filter(|_| !is_from_arrow(metadata))
        }
        _ => None,
    })
}

/// The first of some columns with intervals whose months the reader would drop.
pub(super) fn lossy_interval(metadata: &ArrowReaderMetadata, columns: &[usize]) -> Option<usize> {
    let leaves = metadata.parquet_schema();
    let intervals = (0..leaves.num_columns())
        .filter(|&leaf| leaves.column(leaf).converted_type() == ConvertedType::INTERVAL);
    intervals
        .map(|leaf| leaves.get_column_root_idx(leaf))
        .find(|column| columns.contains(column) && !is_from_arrow(metadata))
}

/// Types that every reader understands.
pub(super) fn for_writing(schema: &Schema) -> Schema {
    let mut new = |old: &DataType| match old {
        DataType::Date64 => Some(DataType::Date32),
        DataType::Timestamp(TimeUnit::Second, zone) => {
            Some(DataType::Timestamp(TimeUnit::Millisecond, zone.clone()))
        }
        DataType::Time32(TimeUnit::Second) => Some(DataType::Time32(TimeUnit::Millisecond)),
        // A row group has the values of many batches.
        DataType::Dictionary(_, values) => Some(DataType::Dictionary(DataType::Int32.into(), values.clone())),
        _ => None,
    };
    Schema::new(schema.fields().iter().map(|field| with_leaves(field, &mut new)).collect::<Vec<_>>())
}

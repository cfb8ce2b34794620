//! A rank's share of a table.

use arrow_array::{ArrayRef, RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, DataType, SchemaRef};

/// A share that is read once, as it is needed. A rank with no rows needs only the columns' names.
pub struct Table<'a> {
    pub(crate) schema: SchemaRef,
    pub(crate) batches: Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + 'a>,
    pub(crate) rows: Option<u64>,
    pub(crate) hints: Hints,
}

/// What is known of a share besides its schema.
pub(crate) struct Hints {
    /// For each column, false if it is known to have no nulls. Rows are shorter then.
    pub may_have_nulls: Vec<bool>,
    /// Text keys, by their place among the keys, that are compared as another type. All ranks have the same.
    pub parsed_keys: Vec<(usize, DataType)>,
}

impl From<Vec<bool>> for Hints {
    fn from(may_have_nulls: Vec<bool>) -> Self {
        Self { may_have_nulls, parsed_keys: Vec::new() }
    }
}

impl<'a> Table<'a> {
    /// `rows` may be a guess. It helps to choose the side that is held in memory.
    pub fn new(reader: impl RecordBatchReader + 'a, rows: Option<u64>) -> Self {
        Self::from_parts(reader.schema(), reader, rows)
    }

    pub(crate) fn from_parts(
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch, ArrowError>> + 'a,
        rows: Option<u64>,
    ) -> Self {
        Self { hints: vec![true; schema.fields().len()].into(), schema, batches: Box::new(batches), rows }
    }
}

/// A share in memory.
#[derive(Debug, Clone)]
pub struct Batches {
    /// That of all batches.
    pub schema: SchemaRef,
    /// There may be none.
    pub batches: Vec<RecordBatch>,
}

impl Batches {
    /// Keeps the batches that `work` gives to its closure, and returns its outcome too.
    pub fn collect<T, E>(
        schema: SchemaRef,
        work: impl FnOnce(&mut dyn FnMut(RecordBatch) -> Result<(), ArrowError>) -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        let mut batches = Vec::new();
        let outcome = work(&mut |batch| Ok(_ = batches.push_mut(batch)))?;
        Ok((Self { schema, batches }, outcome))
    }

    /// In all batches.
    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

impl From<Batches> for Table<'_> {
    fn from(share: Batches) -> Self {
        let has_nulls = |column| {
            share
                .batches
                .iter()
                .filter_map(|batch| batch.columns().get(column))
                .any(|array: &ArrayRef| array.is_nullable())
        };
        let (may_have_nulls, rows) =
            ((0..share.schema.fields().len()).map(has_nulls).collect::<Vec<_>>(), share.rows() as u64);
        Self {
            hints: may_have_nulls.into(),
            ..Self::from_parts(share.schema, share.batches.into_iter().map(Ok), Some(rows))
        }
    }
}

impl From<RecordBatch> for Table<'_> {
    fn from(batch: RecordBatch) -> Self {
        Batches { schema: batch.schema(), batches: vec![batch] }.into()
    }
}

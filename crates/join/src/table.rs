//! A rank's share of a table.

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};

/// A share that is read once, as it is needed. A rank with no rows needs only the columns' names.
pub struct Table<'a> {
    pub(crate) schema: SchemaRef,
    pub(crate) batches: Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + 'a>,
    pub(crate) rows: Option<u64>,
}

impl<'a> Table<'a> {
    /// `rows` may be a guess. It helps to choose the side that is held in memory.
    pub fn new(reader: impl RecordBatchReader + 'a, rows: Option<u64>) -> Self {
        Self { schema: reader.schema(), batches: Box::new(reader), rows }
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
        Self {
            rows: Some(share.rows() as u64),
            schema: share.schema,
            batches: Box::new(share.batches.into_iter().map(Ok)),
        }
    }
}

impl From<RecordBatch> for Table<'_> {
    fn from(batch: RecordBatch) -> Self {
        Batches { schema: batch.schema(), batches: vec![batch] }.into()
    }
}

//! Collects rows into batches, and gives them out.

use std::ops::Range;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{ArrowError, SchemaRef};
use itertools::Itertools;

use crate::rows::{ColumnBuilder, Layout, MORSEL, Row, Slot, cast};
use crate::{Phase, Result, Summary};

const BATCH_ROWS: usize = 64 * MORSEL;
const BATCH_BYTES: usize = 2 << 20;

pub(crate) type Sink<'a> = dyn FnMut(RecordBatch) -> std::result::Result<(), ArrowError> + 'a;

pub(crate) struct Output<'a> {
    pub layouts: [&'a Layout; 2],
    schema: SchemaRef,
    columns: Vec<([Option<usize>; 2], ColumnBuilder<'a>)>,
    len: usize,
    sink: &'a mut Sink<'a>,
    pub summary: Summary,
}

impl<'a> Output<'a> {
    /// `sources` has, for each column, its field in a left row and in a right one.
    pub fn new(
        layouts: [&'a Layout; 2],
        schema: SchemaRef,
        sources: &[[Option<usize>; 2]],
        sink: &'a mut Sink<'a>,
    ) -> Self {
        let builder = |source: [Option<usize>; 2]| {
            (0..2).find_map(|side| Some((source, ColumnBuilder::new(layouts[side], source[side]?))))
        };
        Self {
            layouts,
            schema,
            columns: sources.iter().copied().filter_map(builder).collect(),
            len: 0,
            sink,
            summary: Summary::default(),
        }
    }

    /// Adds pairs of rows. If one side's list is empty, its columns are null.
    pub fn add(&mut self, sides: [&[Row]; 2]) -> Result<()> {
        let (mut done, len) = (0, sides[0].len().max(sides[1].len()));
        while done < len {
            let mut part = done..len.min(done + MORSEL).min(done + BATCH_ROWS - self.len);
            while part.len() > 1 && self.bytes_of(sides, part.clone()) > BATCH_BYTES {
                part.end -= part.len() / 2;
            }
            for (source, builder) in &mut self.columns {
                match (0..2).find_map(|side| Some((side, source[side]?, sides[side].get(part.clone())?))) {
                    Some((side, field, rows)) => builder.append(self.layouts[side], field, rows),
                    None => builder.append_nulls(part.len()),
                }
            }
            (done, self.len) = (part.end, self.len + part.len());
            if self.len == BATCH_ROWS
                || self.columns.iter().map(|(_, builder)| builder.bytes()).sum::<usize>() >= BATCH_BYTES
            {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn bytes_of(&self, sides: [&[Row]; 2], part: Range<usize>) -> usize {
        let bytes = |(rows, layout): (&[Row], &Layout)| match rows.get(part.clone()) {
            Some(rows) if layout.has_variable_fields() => {
                rows.iter().map(|&row| layout.bytes_of(row).len()).sum()
            }
            _ => part.len() * layout.fixed_len,
        };
        sides.into_iter().zip(self.layouts).map(bytes).sum()
    }

    /// Adds rows of one side that have no partner.
    pub fn add_alone<'r>(&mut self, side: usize, rows: impl Iterator<Item = Row<'r>>) -> Result<()> {
        let (mut rows, mut morsel) = (rows.peekable(), Vec::new());
        while rows.peek().is_some() {
            morsel.splice(.., rows.by_ref().take(MORSEL));
            self.add(if side == 0 { [&morsel, &[]] } else { [&[], &morsel] })?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let (len, values): (_, Vec<_>) = (
            std::mem::take(&mut self.len),
            self.columns.iter_mut().map(|(_, builder)| builder.finish()).try_collect()?,
        );
        if len == 0 { Ok(()) } else { self.give(&values, len) }
    }

    /// For each column, a field that has its type.
    pub fn slots(&self) -> impl Iterator<Item = &'a Slot> {
        self.columns.iter().map(|(_, builder)| builder.slot)
    }

    /// Gives out columns that those fields' codecs have decoded.
    pub fn give(&mut self, values: &[ArrayRef], len: usize) -> Result<()> {
        let converted = values
            .iter()
            .zip(self.schema.fields())
            .map(|(values, field)| cast(values, field.data_type()))
            .try_collect();
        // A dictionary's keys, or 32-bit offsets, may not reach far enough for so many rows.
        if converted.is_err() && len > 1 {
            let mut halves = [(0, len / 2), (len / 2, len - len / 2)].into_iter();
            return halves.try_for_each(|(start, len)| {
                self.give(&values.iter().map(|values| values.slice(start, len)).collect_vec(), len)
            });
        }
        let batch = RecordBatch::try_new_with_options(
            self.schema.clone(),
            converted?,
            &RecordBatchOptions::new().with_row_count(Some(len)),
        )?;
        let phase = self.summary.enter(Phase::Write);
        (self.sink)(batch)?;
        self.summary.enter(phase);
        self.summary.output_rows += len as u64;
        Ok(())
    }
}

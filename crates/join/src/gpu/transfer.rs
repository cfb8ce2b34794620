//! Copies columns between the host and the GPU.

use arrow_buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use itertools::Itertools;

use super::frame::{Column, Frame, Shape};
use super::kernels::Card;
use super::matcher::Destination;
use crate::exchange::ends_of;
use crate::output::Output;
use crate::rows::{Encoded, Layout, Slot, Values};
use crate::{Result, Summary};

/// The output is copied in pieces of about this size, which become its batches.
const DOWNLOAD_BYTES: usize = 8 << 20;

/// Each piece has its number of rows, and a column for each slot.
pub(super) fn upload(card: &Card, layout: &Layout, pieces: &[(usize, &[Encoded])]) -> Result<Frame> {
    let len = pieces.iter().map(|(len, _)| len).sum();
    let column = |(field, slot): (usize, &Slot)| -> Result<Column> {
        let (mut bytes, mut lengths, mut valid) = (Vec::new(), Vec::new(), Vec::new());
        let has_nulls = pieces.iter().any(|(_, columns)| columns[field].nulls.is_some());
        for &(len, columns) in pieces {
            match &columns[field].values {
                Values::Fixed(values) => bytes.push(&values[..]),
                Values::Variable(values) => {
                    let offsets = values.offsets();
                    bytes.push(&values.values()[offsets[0] as usize..offsets[len] as usize]);
                    lengths.push(offsets.lengths());
                }
            }
            match &columns[field].nulls {
                Some(nulls) => valid.extend(nulls.iter().map(u8::from)),
                None => valid.resize(valid.len() + len * usize::from(has_nulls), 1),
            }
        }
        let shape = match slot.codec.width() {
            Some(width) => Shape::Fixed(width),
            None => Shape::Variable(card.upload(&[&ends_of(lengths.into_iter().flatten())])?),
        };
        Ok(Column {
            values: card.upload(&bytes)?,
            shape,
            valid: has_nulls.then(|| card.upload(&[&valid])).transpose()?,
        })
    };
    Ok(Frame { len, columns: layout.slots.iter().enumerate().map(column).try_collect()? })
}

fn download(column: &Column, slot: &Slot, len: usize) -> Result<arrow_array::ArrayRef> {
    let mut ends = column.offsets().map_or(Ok(Vec::new()), |offsets| offsets.download::<i64>())?;
    let range = ends
        .first()
        .zip(ends.last())
        .map_or(0..column.values.bytes(), |(&start, &end)| start as usize..end as usize);
    ends.iter_mut().for_each(|end| *end -= range.start as i64);
    let mut bytes = MutableBuffer::from_len_zeroed(range.len());
    column.values.slice(range, 1).download_into(&mut bytes)?;
    let valid = column.valid.as_ref().map(|valid| valid.download::<u8>()).transpose()?;
    let nulls = valid.map(|valid| NullBuffer::new(BooleanBuffer::collect_bool(len, |row| valid[row] != 0)));
    Ok(slot.codec.decode(
        &slot.request.data_type,
        len,
        bytes.into(),
        ends,
        nulls.filter(|nulls| nulls.null_count() > 0),
    )?)
}

impl Destination for Output<'_> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.summary
    }

    fn take(&mut self, rows: Frame) -> Result<()> {
        rows.cut(rows.bytes().div_ceil(DOWNLOAD_BYTES)).try_for_each(|piece| {
            let columns = piece
                .columns
                .iter()
                .zip(self.slots())
                .map(|(column, slot)| download(column, slot, piece.len));
            self.give(&columns.collect::<Result<Vec<_>>>()?, piece.len)
        })
    }
}

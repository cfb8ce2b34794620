//! From rows to columns.

use arrow_array::{ArrayRef, LargeBinaryArray};
use arrow_buffer::{BooleanBuffer, MutableBuffer, NullBuffer, NullBufferBuilder, OffsetBuffer};
use arrow_schema::ArrowError;

use super::layout::Slot;
use super::{Encoded, Layout, Row, Values, with_width};

pub(crate) struct ColumnBuilder<'a> {
    /// One of the fields that it is made from, which all have the same type.
    pub slot: &'a Slot,
    bytes: MutableBuffer,
    ends: Vec<i64>,
    nulls: NullBufferBuilder,
    /// The bytes of the last batch, which the next is likely to have too.
    last_bytes: usize,
}

impl<'a> ColumnBuilder<'a> {
    pub fn new(layout: &'a Layout, field: usize) -> Self {
        Self {
            slot: &layout.slots[field],
            bytes: MutableBuffer::new(0),
            ends: vec![0],
            nulls: NullBufferBuilder::new(0),
            last_bytes: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn append_nulls(&mut self, len: usize) {
        match self.slot.codec.width() {
            Some(width) => self.bytes.extend_zeros(len * width),
            None => self.ends.extend(std::iter::repeat_n(self.bytes.len() as i64, len)),
        }
        self.nulls.append_n_nulls(len);
    }

    fn append_fixed<const N: usize>(&mut self, rows: &[Row], at: usize)
    where
        [u8; N]: bytemuck::Pod,
    {
        self.bytes.reserve(rows.len() * N);
        // SAFETY: the room has been reserved, and is filled before it counts.
        unsafe {
            let values = self.bytes.as_mut_ptr().add(self.bytes.len()).cast::<[u8; N]>();
            rows.iter().enumerate().for_each(|(index, row)| values.add(index).write(row.read(at)));
            self.bytes.set_len(self.bytes.len() + rows.len() * N);
        }
    }

    /// Appends a field of rows that have this layout.
    pub fn append(&mut self, layout: &Layout, field: usize, rows: &[Row]) {
        let &Slot { at, after, null, ref codec, .. } = &layout.slots[field];
        self.bytes.reserve(std::mem::take(&mut self.last_bytes) * 9 / 8);
        match codec.width() {
            Some(width) => with_width!(width,
                N => self.append_fixed::<N>(rows, at),
                _ => rows.iter().for_each(|row| self.bytes.extend_from_slice(row.bytes(at..at + width)))),
            None => self.ends.extend(rows.iter().map(|&row| {
                self.bytes.extend_from_slice(row.bytes(layout.end(row, after)..layout.end(row, Some(at))));
                self.bytes.len() as i64
            })),
        }
        match null.filter(|&(at, bit)| rows.iter().fold(0, |any, row| any | row.read::<u8>(at)) & bit != 0) {
            Some((at, bit)) => {
                self.nulls.append_buffer(&NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), |row| {
                    rows[row].read::<u8>(at) & bit == 0
                })))
            }
            None => self.nulls.append_n_non_nulls(rows.len()),
        }
    }

    /// The values so far, perhaps in another form than their column's.
    pub fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let (len, mut bytes, ends) =
            (self.nulls.len(), std::mem::take(&mut self.bytes), std::mem::replace(&mut self.ends, vec![0]));
        self.last_bytes = bytes.len();
        if bytes.len() < bytes.capacity() / 2 {
            bytes.shrink_to_fit();
        }
        self.slot.codec.decode(&self.slot.request.data_type, len, bytes.into(), ends, self.nulls.finish())
    }

    /// The values so far, as they would be encoded.
    pub fn finish_encoded(&mut self) -> Encoded {
        let (bytes, ends) =
            (std::mem::take(&mut self.bytes).into(), std::mem::replace(&mut self.ends, vec![0]));
        let values = match self.slot.codec.width() {
            Some(_) => Values::Fixed(bytes),
            None => Values::Variable(LargeBinaryArray::new(OffsetBuffer::new(ends.into()), bytes, None)),
        };
        Encoded { values, nulls: self.nulls.finish() }
    }
}

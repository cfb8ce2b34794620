//! From batches to rows.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, BooleanArray, LargeBinaryArray, RecordBatch};
use arrow_buffer::{NullBuffer, ScalarBuffer};
use arrow_schema::{ArrowError, DataType};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::codec::{Values, cast};
use super::layout::{Role, Slot};
use super::{Layout, MORSEL, hash, with_width};
use crate::{Phase, Result, Summary, Table};

/// Until some have been seen, variable fields are taken to be so long.
const FIRST_GUESS: usize = 64 << 10;
const CHUNK_ROWS: usize = 8 * MORSEL;

/// A column in its codec's form.
pub(crate) struct Encoded {
    pub values: Values,
    pub nulls: Option<NullBuffer>,
}

/// Some rows whose columns are ready to be packed.
pub(crate) struct Chunk {
    /// One for each slot.
    pub columns: Vec<Encoded>,
    /// Where it begins in the rank's share.
    pub first_row: u64,
    pub words: ScalarBuffer<u64>,
    /// Those of the rows, unless all have the fixed one.
    pub lengths: Option<Vec<u32>>,
    /// Null for the rows that a null key keeps from matching.
    pub can_match: Option<NullBuffer>,
    pub bytes: usize,
}

/// Makes all NaNs one, and both zeros.
fn canonical<T: ArrowPrimitiveType>(array: &ArrayRef, nan: T::Native) -> ArrayRef {
    let zero = T::Native::default();
    let canonical = |value: T::Native| {
        value.partial_cmp(&zero).map_or(nan, |order| if order.is_eq() { zero } else { value })
    };
    std::sync::Arc::new(array.as_primitive::<T>().unary::<_, T>(canonical))
}

impl Encoded {
    fn new(
        Slot { request, codec, null, .. }: &Slot,
        batch: &RecordBatch,
    ) -> std::result::Result<Self, ArrowError> {
        let array = batch.column(request.column);
        let array = &request.respelled.map_or(Ok(array.clone()), |rule| rule.respell(array))?;
        let cast = |array, to| {
            let name = batch.schema_ref().field(request.column).name();
            cast(array, to).map_err(|error| {
                ArrowError::CastError(format!(
                    "cannot read {name} as {to}, which the other table or files call for: {error}"
                ))
            })
        };
        let array = match (request.role, &request.data_type) {
            (Role::NullFlag, _) => {
                let is_valid = array.logical_nulls().unwrap_or_else(|| NullBuffer::new_valid(array.len()));
                std::sync::Arc::new(BooleanArray::new(is_valid.into_inner(), None))
            }
            (Role::Key, to @ DataType::Float16) => {
                canonical::<Float16Type>(&cast(array, to)?, tutti_ccl::f16::NAN)
            }
            (Role::Key, to @ DataType::Float32) => canonical::<Float32Type>(&cast(array, to)?, f32::NAN),
            (Role::Key, to @ DataType::Float64) => canonical::<Float64Type>(&cast(array, to)?, f64::NAN),
            (_, to) => cast(array, to)?,
        };
        let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        if nulls.is_some() && null.is_none() && request.role == Role::Payload && codec.width() != Some(0) {
            return Err(ArrowError::SchemaError(format!(
                "{} has nulls, which its table's schema forbids",
                batch.schema().field(request.column).name()
            )));
        }
        // Whatever lies under a null key must not count.
        let values = match (
            codec.encode(&array)?,
            nulls.as_ref().filter(|_| request.role == Role::Key),
            codec.width(),
        ) {
            (Values::Fixed(bytes), Some(nulls), Some(width @ 1..)) => {
                let mut bytes = bytes.to_vec();
                (!nulls.inner()).set_indices().for_each(|row| bytes[row * width..][..width].fill(0));
                Values::Fixed(bytes.into())
            }
            (Values::Variable(values), Some(_), _) => {
                Values::Variable(values.iter().collect::<LargeBinaryArray>())
            }
            (values, ..) => values,
        };
        Ok(Self { values, nulls })
    }

    /// Folds each value into its row's word.
    fn add_to(&self, words: &mut [u64], slot: &Slot, is_exact: bool) {
        let add = |word: &mut u64, bytes: &[u8]| {
            let mut padded = [0; 8];
            *word = match padded.get_mut(..bytes.len()).map(|start| start.copy_from_slice(bytes)) {
                Some(()) if is_exact => *word | u64::from_le_bytes(padded) << (8 * slot.at),
                Some(()) => hash(*word) ^ u64::from_le_bytes(padded),
                None => xxh3_64_with_seed(bytes, *word),
            };
        };
        match (&self.values, slot.codec.width().unwrap_or(0)) {
            (Values::Variable(values), _) => {
                (0..).zip(words).for_each(|(row, word)| *word = xxh3_64_with_seed(values.value(row), *word))
            }
            (_, 0) => {}
            (Values::Fixed(bytes), width) => with_width!(width,
                N => words.iter_mut().zip(bytes.as_chunks::<N>().0).for_each(|(word, value)| add(word, value)),
                _ => words.iter_mut().zip(bytes.chunks(width)).for_each(|(word, value)| add(word, value))),
        }
    }
}

impl Chunk {
    fn new(layout: &Layout, batch: &RecordBatch, first_row: u64) -> std::result::Result<Self, ArrowError> {
        let columns = layout
            .slots
            .iter()
            .map(|slot| Encoded::new(slot, batch))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let keys: Vec<_> = layout.keys().iter().zip(&columns).collect();
        let words = match keys[..] {
            [(slot, Encoded { values: Values::Fixed(bytes), .. })]
                if slot.codec.width() == Some(8) && bytes.as_ptr().cast::<u64>().is_aligned() =>
            {
                bytes.clone().into()
            }
            _ => {
                let mut words = vec![0; batch.num_rows()];
                keys.iter().for_each(|(slot, column)| column.add_to(&mut words, slot, layout.is_exact));
                words.into()
            }
        };
        let unflagged = keys.iter().filter(|(slot, _)| layout.must_be_valid(slot));
        let can_match = unflagged
            .fold(None, |so_far, (_, column)| NullBuffer::union(so_far.as_ref(), column.nulls.as_ref()));

        let (mut lengths, mut bytes) = (None, layout.fixed_len * batch.num_rows());
        for column in &columns {
            let Values::Variable(values) = &column.values else { continue };
            let lengths = lengths.get_or_insert_with(|| vec![layout.fixed_len as u32; batch.num_rows()]);
            for (row, len) in lengths.iter_mut().zip(values.offsets().lengths()) {
                *row = (*row as usize + len).try_into().map_err(|_| {
                    ArrowError::InvalidArgumentError("a row is past the limit of 4 GiB".into())
                })?;
                bytes += len;
            }
        }
        Ok(Self { columns, first_row, words, lengths, can_match, bytes })
    }

    /// Writes rows, a column at a time.
    ///
    /// # Safety
    /// The layout must be the chunk's, and each target must have room for its row.
    pub unsafe fn write(
        &self,
        layout: &Layout,
        rows: impl Iterator<Item = usize> + Clone,
        targets: &[*mut u8],
    ) {
        #[inline(always)]
        unsafe fn scatter<T: Copy>(values: impl IntoIterator<Item = T>, targets: &[*mut u8], at: usize) {
            // SAFETY: the field lies within each row.
            values
                .into_iter()
                .zip(targets)
                .for_each(|(value, target)| unsafe { target.add(at).cast::<T>().write_unaligned(value) });
        }
        let words = &self.words[..];
        // SAFETY: the caller's promise. A row's length is the fixed one plus that of each variable field, which are written in order.
        unsafe {
            scatter(rows.clone().map(|row| words[row]), targets, 0);
            layout.null_bytes.clone().for_each(|at| scatter(std::iter::repeat(0u8), targets, at));
            for (slot, column) in layout.slots.iter().zip(&self.columns) {
                match (&column.values, slot.codec.width().unwrap_or(0)) {
                    (Values::Variable(values), _) => {
                        for (row, target) in rows.clone().zip(targets) {
                            let (value, start) = (
                                values.value(row),
                                slot.after.map_or(0, |at| target.add(at).cast::<u32>().read_unaligned()),
                            );
                            target.add(slot.at).cast::<u32>().write_unaligned(start + value.len() as u32);
                            target
                                .add(layout.fixed_len + start as usize)
                                .copy_from_nonoverlapping(value.as_ptr(), value.len());
                        }
                    }
                    (_, 0) => {}
                    _ if layout.is_exact && slot.request.role != Role::Payload => {}
                    (Values::Fixed(bytes), width) => with_width!(width,
                    N => {
                            let values = bytes.as_chunks::<N>().0;
                            scatter(rows.clone().map(|row| values[row]), targets, slot.at);
                        },
                    _ => for (row, target) in rows.clone().zip(targets) {
                            target.add(slot.at).copy_from_nonoverlapping(bytes[row * width..][..width].as_ptr(), width);
                    }),
                }
                if let Some((nulls, (at, bit))) = column.nulls.as_ref().zip(slot.null) {
                    rows.clone()
                        .zip(targets)
                        .for_each(|(row, target)| *target.add(at) |= bit * u8::from(nulls.is_null(row)));
                }
            }
        }
    }

    /// Packs some of the rows, one after the other, into the start of `bytes`.
    pub fn pack<'a>(&self, layout: &Layout, rows: &[u16], bytes: &'a mut Vec<u8>) -> &'a [u8] {
        bytes.resize(bytes.len().max(self.bytes), 0);
        let (start, mut len, rows) = (bytes.as_mut_ptr(), 0, rows.iter().map(|&row| usize::from(row)));
        let mut claim = |bytes: usize| {
            len += bytes;
            start.wrapping_add(len - bytes)
        };
        let targets: Vec<_> = match &self.lengths {
            Some(lengths) => rows.clone().map(|row| claim(lengths[row] as usize)).collect(),
            None => rows.clone().map(|_| claim(layout.fixed_len)).collect(),
        };
        assert!(len <= bytes.len());
        // SAFETY: each target has the room that was claimed for its row.
        unsafe { self.write(layout, rows, &targets) };
        &bytes[..len]
    }
}

/// A table, as it is being read.
pub(crate) struct Source<'a> {
    table: Table<'a>,
    pub layout: &'a Layout,
    pub side: usize,
    /// What is left of the last batch.
    rest: Option<RecordBatch>,
    pub has_ended: bool,
    /// Those of a row in the last chunk.
    row_bytes: usize,
}

impl<'a> Source<'a> {
    pub fn new(table: Table<'a>, layout: &'a Layout, side: usize) -> Self {
        Self {
            table,
            layout,
            side,
            rest: None,
            has_ended: false,
            row_bytes: layout.fixed_len + usize::from(layout.has_variable_fields()) * FIRST_GUESS,
        }
    }

    /// Rows that take about so many bytes, or all that are left.
    pub fn take(&mut self, bytes: usize, summary: &mut Summary) -> Result<Vec<Chunk>> {
        let (mut chunks, mut taken) = (Vec::new(), 0);
        while taken < bytes && !self.has_ended {
            summary.enter(Phase::Read);
            let next = self.rest.take().map(Ok).or_else(|| self.table.batches.next()).transpose()?;
            summary.enter(Phase::Partition);
            self.has_ended = next.is_none();
            let Some(batch) = next.filter(|batch| batch.num_rows() > 0) else { continue };
            if batch.num_columns() != self.table.schema.fields().len() {
                return Err(
                    ArrowError::SchemaError("a batch does not have the columns of its table".into()).into()
                );
            }
            let len = batch.num_rows().min(CHUNK_ROWS).min((bytes - taken).div_ceil(self.row_bytes));
            self.rest = (len < batch.num_rows()).then(|| batch.slice(len, batch.num_rows() - len));
            let chunk = chunks.push_mut(Chunk::new(
                self.layout,
                &batch.slice(0, len),
                summary.input_rows[self.side],
            )?);
            (taken, self.row_bytes) = (taken + chunk.bytes, chunk.bytes / len);
            summary.input_rows[self.side] += len as u64;
        }
        Ok(chunks)
    }
}

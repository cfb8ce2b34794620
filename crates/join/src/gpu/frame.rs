//! Columns on the GPU, each encoded as bytes of one width or of many.

use std::ops::Range;

use itertools::Itertools;
use tutti_cuda::workshop::Memory;

use super::kernels::{Card, Kernel, TILE, address};
use crate::Result;
use crate::exchange::ends_of;
use crate::rows::Layout;

/// The bytes of an index, an offset, a word or a value.
pub(super) const WORD: usize = 8;

#[derive(Clone)]
pub(super) enum Shape {
    Fixed(usize),
    /// Where each value begins, and the last ends.
    Variable(Memory),
}

#[derive(Clone)]
pub(super) struct Column {
    pub values: Memory,
    pub shape: Shape,
    /// A byte for each row, which is 0 for a null.
    pub valid: Option<Memory>,
}

/// Some rows. All indices that are used with it are below its length.
#[derive(Clone)]
pub(super) struct Frame {
    pub len: usize,
    pub columns: Vec<Column>,
}

/// `width` bytes from each of some rows, or of all, which begin `stride` bytes apart.
pub(super) fn take_fixed(
    card: &Card,
    from: &Memory,
    (width, stride): (usize, usize),
    indices: Option<&Memory>,
    len: usize,
) -> Result<Memory> {
    let to = card.alloc(len * width)?;
    let unit = 1 << (from.address() as usize | width | stride | WORD).trailing_zeros();
    let sizes = [len, unit, width / unit, stride / unit].map(|size| size as u64);
    let words = [&[from.address(), to.address(), address(indices)], &sizes[..]].concat();
    // SAFETY: the indices are those of rows, and the output has room for as many.
    unsafe { card.run(Kernel::TakeFixed, len * width / unit, &words) }.map(|()| to)
}

/// Some of an array's words, on the host.
pub(super) fn words_at(card: &Card, array: &Memory, places: &[usize]) -> Result<Vec<u64>> {
    assert!(places.iter().all(|&place| place < array.bytes() / WORD));
    let indices = card.upload(&[places])?;
    Ok(take_fixed(card, array, (WORD, WORD), Some(&indices), places.len())?.download()?)
}

/// Those of some values, or of all.
pub(super) fn lengths(card: &Card, offsets: &Memory, indices: Option<&Memory>) -> Result<Memory> {
    let len = indices.map_or(offsets.bytes() - WORD, Memory::bytes) / WORD;
    let lengths = card.alloc(len * WORD)?;
    // SAFETY: the indices are those of rows, and the output has room for as many.
    unsafe {
        card.run(
            Kernel::TakeLengths,
            len,
            &[offsets.address(), address(indices), len as u64, lengths.address()],
        )
    }?;
    Ok(lengths)
}

/// Those of values with these lengths, and the last of them.
pub(super) fn offsets(card: &Card, lengths: &Memory) -> Result<(Memory, usize)> {
    let len = lengths.bytes() / WORD;
    let (sums, offsets) = (card.alloc((len + 1).div_ceil(TILE) * WORD)?, card.alloc((len + 1) * WORD)?);
    // SAFETY: there is a sum for each tile, and one more offset than lengths.
    let run = |sums: &Memory, offsets: u64| unsafe {
        card.run(Kernel::SumLengths, len + 1, &[lengths.address(), len as u64, sums.address(), offsets])
    };
    run(&sums, 0)?;
    let starts = ends_of(sums.download()?);
    run(&card.upload(&[&starts])?, offsets.address())?;
    Ok((offsets, starts[starts.len() - 1]))
}

impl Column {
    pub fn fixed(values: Memory, width: usize) -> Self {
        Self { values, shape: Shape::Fixed(width), valid: None }
    }

    /// `None` is the width of one that varies.
    pub fn nulls(card: &Card, width: Option<usize>, len: usize) -> Result<Self> {
        let shape = match width {
            Some(width) => Shape::Fixed(width),
            None => Shape::Variable(card.filled((len + 1) * WORD, 0)?),
        };
        let valid = (len > 0).then(|| card.filled(len, 0)).transpose()?;
        Ok(Self { values: card.filled(len * width.unwrap_or(0), 0)?, shape, valid })
    }

    pub fn offsets(&self) -> Option<&Memory> {
        if let Shape::Variable(offsets) = &self.shape { Some(offsets) } else { None }
    }

    /// Its bytes for nulls, even if it has none.
    pub fn validity(&self, card: &Card, len: usize) -> Result<Memory> {
        Ok(self.valid.clone().map_or_else(|| card.filled(len, 1), Ok)?)
    }

    pub fn take(&self, card: &Card, indices: &Memory) -> Result<Self> {
        let len = indices.bytes() / WORD;
        let take = |from, width| take_fixed(card, from, (width, width), Some(indices), len);
        let valid = self.valid.as_ref().map(|valid| take(valid, 1)).transpose()?;
        let from_offsets = match &self.shape {
            &Shape::Fixed(width) => {
                return Ok(Self { valid, ..Self::fixed(take(&self.values, width)?, width) });
            }
            Shape::Variable(offsets) => offsets,
        };
        let (offsets, bytes) = offsets(card, &lengths(card, from_offsets, Some(indices))?)?;
        let (values, team_bits) = (card.alloc(bytes)?, (bytes / len.max(1) / 4).clamp(2, 256).ilog2());
        let arrays = [&self.values, from_offsets, indices, &offsets, &values].map(Memory::address);
        // SAFETY: each value has the room that its length has been given.
        unsafe {
            card.run(
                Kernel::TakeBytes,
                len << team_bits,
                &[&arrays[..], &[len as u64, team_bits.into()]].concat(),
            )
        }?;
        Ok(Self { values, shape: Shape::Variable(offsets), valid })
    }

    fn slice(&self, rows: Range<usize>) -> Self {
        let valid = self.valid.as_ref().map(|valid| valid.slice(rows.clone(), 1));
        match &self.shape {
            &Shape::Fixed(width) => Self { valid, ..Self::fixed(self.values.slice(rows, width), width) },
            Shape::Variable(offsets) => {
                let shape = Shape::Variable(offsets.slice(rows.start..rows.end + 1, WORD));
                Self { values: self.values.clone(), shape, valid }
            }
        }
    }
}

impl Frame {
    pub fn empty(card: &Card, layout: &Layout) -> Result<Self> {
        let columns =
            layout.slots.iter().map(|slot| Column::nulls(card, slot.codec.width(), 0)).try_collect()?;
        Ok(Self { len: 0, columns })
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            len: rows.len(),
            columns: self.columns.iter().map(|column| column.slice(rows.clone())).collect(),
        }
    }

    /// In runs of about equal length.
    pub fn cut(&self, runs: usize) -> impl Iterator<Item = Self> {
        let step = self.len.div_ceil(runs.max(1)).max(1);
        (0..self.len).step_by(step).map(move |start| self.slice(start..self.len.min(start + step)))
    }

    pub fn take(&self, card: &Card, indices: &Memory) -> Result<Self> {
        let columns = self.columns.iter().map(|column| column.take(card, indices)).try_collect()?;
        Ok(Self { len: indices.bytes() / WORD, columns })
    }

    /// At least a word for each row. A slice counts all values of its variable columns.
    pub fn bytes(&self) -> usize {
        let arrays = self
            .columns
            .iter()
            .flat_map(|column| [Some(&column.values), column.offsets(), column.valid.as_ref()]);
        arrays.flatten().map(Memory::bytes).sum::<usize>().max(self.len * WORD)
    }
}

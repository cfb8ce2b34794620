//! Sorts rows into parts by their words, in passes of a few hundred bins.

use std::ops::Range;

use itertools::Itertools;
use tutti_cuda::workshop::Memory;

use super::frame::WORD;
use super::kernels::{Card, Kernel, TILE, address};
use crate::exchange::ends_of;
use crate::{Error, Result};

/// Kernels count rows in 32 bits.
const MOST_ROWS: usize = u32::MAX as usize - 2 * TILE;
/// With more bins, a tile's rows for one of them are too few to be written at full speed.
const GOOD_FANOUT: usize = 256;
/// Chance then hardly ever takes a part past a tile.
const ROWS_PER_PART: usize = TILE - 256;

/// Words and values. Without values, each row has its number.
#[derive(Clone)]
pub(super) struct Lanes {
    pub len: usize,
    pub words: Option<Memory>,
    pub values: Option<Memory>,
}

/// Rows that one pass has sorted.
pub(super) struct Split {
    pub words: Memory,
    pub values: Memory,
    /// Of all bins, after a 0. A segment has one more than the fanout, for the rows whose flag is 0.
    pub ends: Vec<usize>,
}

/// Those of the passes that make each part fit a tile.
pub(super) fn fanouts(rows: usize) -> Vec<usize> {
    if rows <= TILE {
        return Vec::new();
    }
    let parts = rows.div_ceil(ROWS_PER_PART);
    let passes = (parts - 1).ilog(GOOD_FANOUT) + 1;
    vec![(parts as f64).powf(1.0 / f64::from(passes)).ceil() as usize; passes as usize]
}

/// The numbers of the rows whose flag is 0, and of the others.
pub(super) fn select(card: &Card, flags: &Memory) -> Result<[Memory; 2]> {
    let lanes = Lanes { len: flags.bytes(), words: None, values: None };
    let Split { values, ends, .. } = lanes.split(card, None, Some(flags), 0, 1)?;
    Ok([values.slice(ends[1]..ends[2], WORD), values.slice(0..ends[1], WORD)])
}

impl Lanes {
    fn check(&self) -> Result<()> {
        let excess =
            || format!("a GPU joins at most {MOST_ROWS} rows at a time, and has been given {}", self.len);
        if self.len <= MOST_ROWS { Ok(()) } else { Err(Error::Invalid(excess())) }
    }

    /// Without segments, all rows are one. Passes at different levels sort by unrelated hashes.
    pub fn split(
        &self,
        card: &Card,
        segments: Option<&[Range<usize>]>,
        flags: Option<&Memory>,
        level: usize,
        fanout: usize,
    ) -> Result<Split> {
        self.check()?;
        let mut tiles = Vec::with_capacity(segments.map_or(0, |segments| segments.len() + self.len / TILE));
        for (segment, rows) in (0..).zip(segments.unwrap_or_default()) {
            let tile = |start: usize| [segment, start as u32, (rows.end - start).min(TILE) as u32, 0];
            tiles.extend(rows.clone().step_by(TILE).map(tile));
        }
        let list = segments.map(|_| card.upload(&[&tiles])).transpose()?;
        let rows = if segments.is_some() { tiles.len() * TILE } else { self.len };
        let (words, values) =
            (card.alloc(self.words.as_ref().map_or(0, |_| self.len * WORD))?, card.alloc(self.len * WORD)?);
        let seed = (level as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let run = |kernel, counters: &Memory| {
            let inputs = [
                address(&list),
                self.len as u64,
                address(&self.words),
                address(&self.values),
                address(flags),
            ];
            let outputs = [seed, fanout as u64, counters.address(), words.address(), values.address()];
            // SAFETY: the tiles lie within the rows, and each bin gets the room that has been counted for it.
            unsafe { card.run(kernel, rows, [inputs, outputs].as_flattened()) }
        };
        let counts = card.filled(segments.map_or(1, <[_]>::len) * (fanout + 1) * size_of::<u32>(), 0)?;
        run(Kernel::CountBins, &counts)?;
        let ends = ends_of(counts.download::<u32>()?.into_iter().map(|count| count as usize));
        run(Kernel::ScatterBins, &card.upload(&[&ends.iter().map(|&end| end as u32).collect_vec()])?)?;
        Ok(Split { words, values, ends })
    }

    /// Returns the sorted rows, and where each part is. Those whose flag is 0 are in none.
    pub fn sort(
        mut self,
        card: &Card,
        mut flags: Option<&Memory>,
        fanouts: &[usize],
    ) -> Result<(Self, Vec<Range<usize>>)> {
        self.check()?;
        let (mut parts, fanouts) = (None, if fanouts.is_empty() && flags.is_some() { &[1] } else { fanouts });
        for (level, &fanout) in (1..).zip(fanouts) {
            let Split { words, values, ends } =
                self.split(card, parts.as_deref(), flags.take(), level, fanout)?;
            let segments = ends.windows(fanout + 1).step_by(fanout + 1);
            parts = Some(segments.flat_map(|ends| ends.windows(2).map(|bin| bin[0]..bin[1])).collect_vec());
            (self.words, self.values) = (Some(words), Some(values));
        }
        let parts = parts.unwrap_or_else(|| std::iter::once(0..self.len).collect());
        Ok((self, parts))
    }
}

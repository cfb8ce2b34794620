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
    /// Where each bin is. A segment has one more than the fanout, for the rows whose flag is 0.
    pub bins: Vec<Range<usize>>,
    is_dense: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Pass<'a> {
    /// Without them, all rows are one.
    pub segments: Option<&'a [Range<usize>]>,
    pub flags: Option<&'a Memory>,
    /// Passes at different levels sort by unrelated hashes.
    pub level: usize,
    pub fanout: usize,
    /// Whether to try bins of equal room first, which saves counting the rows but leaves gaps.
    pub guesses: bool,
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
    let Split { values, bins, .. } =
        lanes.split(card, Pass { flags: Some(flags), fanout: 1, ..Pass::default() })?;
    Ok([1, 0].map(|bin| values.slice(bins[bin].clone(), WORD)))
}

impl Lanes {
    fn check(&self) -> Result<()> {
        let excess =
            || format!("a GPU joins at most {MOST_ROWS} rows at a time, and has been given {}", self.len);
        if self.len <= MOST_ROWS { Ok(()) } else { Err(Error::Invalid(excess())) }
    }

    pub fn split(
        &self,
        card: &Card,
        Pass { segments, flags, level, fanout, guesses }: Pass,
    ) -> Result<Split> {
        self.check()?;
        let mut tiles = Vec::with_capacity(segments.map_or(0, |segments| segments.len() + self.len / TILE));
        for (segment, rows) in (0..).zip(segments.unwrap_or_default()) {
            let tile = |start: usize| [segment, start as u32, (rows.end - start).min(TILE) as u32, 0];
            tiles.extend(rows.clone().step_by(TILE).map(tile));
        }
        let list = segments.map(|_| card.upload(&[&tiles])).transpose()?;
        let rows = if segments.is_some() { tiles.len() * TILE } else { self.len };
        let (bins, seed) = (
            segments.map_or(1, <[_]>::len) * (fanout + 1),
            (level as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15),
        );
        let run = |kernel, counters: &Memory, room: usize, len: usize| -> Result<_> {
            let lane = |is_used: bool| card.alloc(usize::from(is_used) * len * WORD);
            let (words, values) = (lane(self.words.is_some())?, lane(true)?);
            let inputs = [
                address(&list),
                self.len as u64,
                address(&self.words),
                address(&self.values),
                address(flags),
                seed,
            ];
            let outputs = [
                fanout as u64,
                counters.address(),
                room as u64,
                (bins * room) as u64,
                words.address(),
                values.address(),
            ];
            // SAFETY: the tiles lie within the rows. Each bin has the room that has been counted for it, or else there is a dump.
            unsafe { card.run(kernel, rows, [inputs, outputs].as_flattened()) }.map(|()| (words, values))
        };
        let counters = card.filled(bins * size_of::<u32>(), 0)?;
        let room = (self.len / (bins - bins / (fanout + 1)) * 5 / 4 + 1).next_multiple_of(16);
        let guessed = if guesses && flags.is_none() && bins * room <= MOST_ROWS {
            Some(run(Kernel::ScatterBins, &counters, room, bins * room + TILE)?)
        } else {
            run(Kernel::CountBins, &counters, 0, 0).map(|_| None)?
        };
        let counts = counters.download::<u32>()?.into_iter().map(|count| count as usize).collect_vec();
        if let Some((words, values)) = guessed.filter(|_| counts.iter().all(|&count| count <= room)) {
            let bins = (0..).step_by(room).zip(counts).map(|(start, count)| start..start + count).collect();
            return Ok(Split { words, values, bins, is_dense: false });
        }
        let ends = ends_of(counts);
        let starts = card.upload(&[&ends.iter().map(|&end| end as u32).collect_vec()])?;
        let (words, values) = run(Kernel::ScatterBins, &starts, 0, self.len)?;
        Ok(Split { words, values, bins: ends.windows(2).map(|bin| bin[0]..bin[1]).collect(), is_dense: true })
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
        let mut guesses = true;
        for (level, &fanout) in (1..).zip(fanouts) {
            let pass = Pass { segments: parts.as_deref(), flags: flags.take(), level, fanout, guesses };
            let Split { words, values, bins, is_dense } = self.split(card, pass)?;
            // Keys that are too uneven for one guess are so for the next.
            guesses = !is_dense || pass.flags.is_some();
            parts = Some(bins.chunks(fanout + 1).flat_map(|bins| &bins[..fanout]).cloned().collect_vec());
            (self.words, self.values) = (Some(words), Some(values));
        }
        let parts = parts.unwrap_or_else(|| std::iter::once(0..self.len).collect());
        Ok((self, parts))
    }
}

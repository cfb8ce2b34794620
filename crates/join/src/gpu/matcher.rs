//! Joins rows that are on one GPU. Both sides are sorted into parts, until the build rows of one fit a block's shared memory.

use std::ops::Range;

use itertools::Itertools;
use tutti_cuda::workshop::Memory;

use super::frame::{Column, Frame, WORD};
use super::kernels::{Card, Kernel, TILE, address};
use super::keyed::Keyed;
use super::partition::{self, Lanes, select};
use crate::plan::Plan;
use crate::{How, Phase, Result, Summary};

const MOST_PAIRS: usize = 16 << 20;
/// A block that has built a table probes it with at least so many rows, if there are.
const LEAST_RUN: usize = 8 * TILE;
/// So many blocks keep any GPU busy.
const BLOCKS: usize = 4096;

/// Where the output goes.
pub(super) trait Destination {
    fn summary(&mut self) -> &mut Summary;
    fn take(&mut self, rows: Frame) -> Result<()>;
}

pub(super) struct Matcher<'a> {
    pub card: &'a Card,
    pub plan: &'a Plan,
    pub how: How,
    /// The side that is in the hash tables.
    pub build: usize,
    /// The bytes that a frame of the output may take, and likewise the build rows of hot keys.
    pub room: usize,
    pub destination: &'a mut dyn Destination,
}

/// One side's rows, ready to be joined.
pub(super) struct Sorted<'a> {
    pub rows: Keyed<'a>,
    lanes: Lanes,
    parts: Vec<Range<usize>>,
    /// A byte for each row, which is 1 once it has a partner, if the kind of join asks.
    pub marks: Option<Memory>,
}

/// The kernels' `Item`s. A part with many rows of one key takes several tiles, and all its probe rows meet each.
fn items(build: &Sorted, probe: &Sorted) -> Vec<[u32; 4]> {
    let mut items = Vec::with_capacity(build.parts.len());
    for (built, probing) in build.parts.iter().zip(&probe.parts) {
        let run = (probing.len() * built.len().div_ceil(TILE) / BLOCKS).next_multiple_of(TILE).max(LEAST_RUN);
        for start in probing.clone().step_by(run) {
            let item =
                |first: usize| [first, (built.end - first).min(TILE), start, probing.end.min(start + run)];
            items.extend(built.clone().step_by(TILE).map(|first| item(first).map(|number| number as u32)));
        }
    }
    items
}

impl<'a> Matcher<'a> {
    /// Waits for the GPU, so that its time counts for the phase that ends.
    pub fn enter(&mut self, phase: Phase) -> Result<()> {
        self.card.wait().map(|()| _ = self.destination.summary().enter(phase))
    }

    fn sort(&self, side: usize, frame: Frame, build_rows: usize) -> Result<Sorted<'a>> {
        let marks = self.how.keeps(side).map(|_| self.card.filled(frame.len, 0)).transpose()?;
        let rows = Keyed::new(self.card, frame, &self.plan.layouts[side], marks.is_some())?;
        let (lanes, parts) =
            rows.lanes().sort(self.card, rows.can_match.as_ref(), &partition::fanouts(build_rows))?;
        Ok(Sorted { rows, lanes, parts, marks })
    }

    pub fn prepare(&mut self, build: Frame) -> Result<Sorted<'a>> {
        self.enter(Phase::Build)?;
        let len = build.len;
        self.sort(self.build, build, len)
    }

    pub fn probe(&mut self, build: &Sorted, probe: Frame) -> Result<()> {
        if probe.len == 0 {
            return Ok(());
        }
        self.enter(Phase::Partition)?;
        self.destination.summary().joined_rows += probe.len as u64;
        let probe = self.sort(1 - self.build, probe, build.rows.frame.len)?;
        let items = items(build, &probe);
        self.enter(Phase::Probe)?;
        self.find_pairs([build, &probe], &items)?;
        self.finish(1 - self.build, &probe, 0..probe.rows.frame.len)
    }

    fn find_pairs(&mut self, sides @ [build, probe]: [&Sorted; 2], items: &[[u32; 4]]) -> Result<()> {
        let (card, list, layout) = (self.card, self.card.upload(&[items])?, build.rows.layout);
        let row_bytes: usize =
            sides.iter().map(|side| side.rows.frame.bytes() / side.rows.frame.len.max(1)).sum();
        let most = (self.room / (3 * WORD + row_bytes)).clamp(1, MOST_PAIRS);
        let mut room = if self.how.has_pairs() { most.min(probe.rows.frame.len) } else { 0 };
        let kernel = match layout.is_exact {
            _ if !self.how.has_pairs() => Kernel::MarkRows,
            true => Kernel::PairByWords,
            false => Kernel::PairByKeys,
        };
        loop {
            let lane = || card.alloc(room * WORD);
            let (lanes, counters) = ([lane()?, lane()?, lane()?], card.filled(2 * WORD, 0)?);
            let side = |Sorted { rows, lanes, marks, .. }: &Sorted, out: &Memory| {
                [
                    address(&lanes.words),
                    address(&lanes.values),
                    rows.keys.address(),
                    address(marks),
                    out.address(),
                ]
            };
            let keys = if layout.is_exact { 0 } else { layout.keys().len() as u64 };
            let rest = [keys, room as u64, lanes[0].address(), counters.address()];
            let job =
                [&[list.address()][..], &side(build, &lanes[1]), &side(probe, &lanes[2]), &rest].concat();
            // SAFETY: the items lie within the lanes, whose values are row numbers wherever keys or marks are used.
            unsafe { card.run(kernel, items.len() * TILE, &job) }?;
            let mut counts = [0; 2];
            counters.download_into(&mut counts)?;
            let (is_done, len) = (counts[0] <= room, counts[usize::from(counts[0] > room)]);
            for start in (0..len).step_by(most) {
                let (rows, build_side) = (start..len.min(start + most), self.build);
                let [words, values @ ..] = lanes.each_ref().map(|lane| lane.slice(rows.clone(), WORD));
                self.give(rows.len(), |side, field| {
                    let index = usize::from(side != build_side);
                    Some(sides[index].rows.column(card, field, &words, &values[index]))
                })?;
            }
            if is_done {
                return Ok(());
            }
            // The pairs of one tile may be more than the room.
            room = if len == 0 { 2 * room } else { room.max(most.min(4 * room)) };
        }
    }

    /// Gives out rows whose marks are final, if the kind of join keeps them alone.
    pub fn finish(&mut self, side: usize, sorted: &Sorted, rows: Range<usize>) -> Result<()> {
        let Some((marks, wanted)) = sorted.marks.as_ref().zip(self.how.keeps(side)) else { return Ok(()) };
        self.enter(Phase::Probe)?;
        let indices = &select(self.card, &marks.slice(rows.clone(), 1))?[usize::from(wanted)];
        let (card, frame) = (self.card, sorted.rows.frame.slice(rows));
        self.give(indices.bytes() / WORD, |its, field| {
            (its == side).then(|| frame.columns[field].take(card, indices))
        })
    }

    /// Takes rows that cannot match.
    pub fn pass_over(&mut self, side: usize, rows: &Frame) -> Result<()> {
        let len = if self.how.keeps(side) == Some(false) { rows.len } else { 0 };
        self.give(len, |its, field| (its == side).then(|| Ok(rows.columns[field].clone())))
    }

    /// `column` makes one from a side's field, unless the rows lack that side.
    fn give(&mut self, len: usize, column: impl Fn(usize, usize) -> Option<Result<Column>>) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let make = |source: &[Option<usize>; 2]| {
            let mut fields = (0..2).filter_map(|side| Some((side, source[side]?))).peekable();
            let width =
                fields.peek().and_then(|&(side, field)| self.plan.layouts[side].slots[field].codec.width());
            fields
                .find_map(|(side, field)| column(side, field))
                .unwrap_or_else(|| Column::nulls(self.card, width, len))
        };
        let columns = self.plan.sources.iter().map(make).try_collect()?;
        self.enter(Phase::Write)?;
        self.destination.take(Frame { len, columns })?;
        self.enter(Phase::Probe)
    }
}

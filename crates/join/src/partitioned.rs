//! What a rank does with the rows of the keys that it owns.

use tutti_ccl::Communicator;

use crate::exchange::{HOT, Parts, Segment, Spares, UNMATCHED};
use crate::filter::Filter;
use crate::hash_table::{BYTES_PER_ROW, HashTable, MOST_ROWS};
use crate::hot::HotKeys;
use crate::matcher::{History, Matcher};
use crate::rows::{Chunk, hash};
use crate::store::{LEAST_PIECE, Piece, Store};
use crate::waves::Receiver;
use crate::{Phase, Result, Summary};

/// Sends each row to the owner of its key, unless a null keeps it from matching.
pub(crate) fn route(parts: Parts, chunk: &Chunk, list: &mut [u32]) {
    list.iter_mut().zip(&chunk.words).for_each(|(part, &word)| *part = parts.of(hash(word)));
    chunk.can_match.iter().for_each(|valid| {
        (!valid.inner()).set_indices().for_each(|row| list[row] = parts.staying(UNMATCHED))
    });
}

fn keep(
    store: &mut Store,
    own: Segment,
    incoming: Segment,
    spares: &mut Spares,
    summary: &mut Summary,
) -> Result<()> {
    summary.enter(Phase::Spill);
    (spares.own, spares.incoming) = (store.add(own)?, store.add(incoming)?);
    Ok(())
}

pub(crate) struct Building<'a, 'b> {
    pub parts: Parts,
    pub store: &'a mut Store,
    pub matcher: &'a mut Matcher<'b>,
}

impl Receiver for Building<'_, '_> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.matcher.output.summary
    }

    fn route(&self, chunk: &Chunk, list: &mut [u32]) {
        route(self.parts, chunk, list);
    }

    fn take_staying(&mut self, rows: &Segment) -> Result<()> {
        self.summary().enter(Phase::Probe);
        rows.pieces(UNMATCHED).try_for_each(|rows| self.matcher.pass_over(self.matcher.build, rows))
    }

    fn take(&mut self, own: Segment, incoming: Segment, spares: &mut Spares) -> Result<()> {
        self.summary().joined_rows += (own.rows + incoming.rows) as u64;
        keep(self.store, own, incoming, spares, &mut self.matcher.output.summary)
    }
}

/// A bucket that is joined on its own.
#[derive(Clone, Copy)]
struct Task<'a> {
    /// Of the build rows, and of the probe rows.
    stores: [&'a Store; 2],
    bucket: usize,
    /// The rank's bucket that it has been split from, and how many times.
    origin: usize,
    depth: u64,
    room: usize,
    run_bytes: usize,
}

pub(crate) struct Probing<'a, 'b> {
    comm: &'a Communicator,
    parts: Parts,
    build: &'a Store,
    matcher: &'a mut Matcher<'b>,
    table: HashTable,
    /// Where the probe rows wait, if buckets are joined one by one at the end. Otherwise the table has all buckets.
    deferred: Option<Store>,
    filter: Option<Filter>,
    hot: HotKeys,
    hot_room: usize,
}

impl<'a, 'b> Probing<'a, 'b> {
    pub fn new(
        comm: &'a Communicator,
        parts: Parts,
        build: &'a Store,
        matcher: &'a mut Matcher<'b>,
        deferred: Option<Store>,
        filter: Option<Filter>,
        hot_room: usize,
    ) -> Result<Self> {
        matcher.output.summary.enter(Phase::Build);
        let pieces = |bucket| build.in_memory.iter().flat_map(move |segment| segment.pieces(bucket));
        let mut table = HashTable::new(matcher.needs_marks())?;
        if deferred.is_none() {
            // SAFETY: the store is borrowed for as long as the table is kept.
            table = unsafe { table.fill(matcher.build_layout(), build.rows, parts.buckets, pieces) }?;
        }
        Ok(Self { comm, parts, build, table, matcher, deferred, filter, hot: HotKeys::default(), hot_room })
    }

    /// Marks the rows of one of the rank's buckets whose copies were matched elsewhere.
    fn mark_hot(&self, table: &mut HashTable, in_table: usize, bucket: usize) {
        let copies = self.matcher.build_layout().rows(&self.hot.matched);
        self.matcher.mark_originals(
            table,
            in_table,
            copies.filter(|row| self.parts.of(hash(row.word())) as usize % self.parts.buckets == bucket),
        );
    }

    /// A collective call, when all rows have come. A bucket's table may take `room` bytes, and probe rows on disk are read in runs of about `run_bytes`.
    pub fn finish(mut self, room: usize, run_bytes: usize) -> Result<()> {
        self.summary().enter(Phase::Exchange);
        self.hot.retire(self.comm, self.parts, self.matcher)?;
        self.summary().hot_keys = self.hot.words.len();
        let mut table = std::mem::replace(&mut self.table, HashTable::new(false)?);
        if let Some(probe) = self.deferred.take() {
            self.summary().spilled_bytes = (self.build.spilled_bytes() + probe.spilled_bytes()) as u64;
            let stores = [self.build, &probe];
            let whole = |bucket| Task { stores, bucket, origin: bucket, depth: 0, room, run_bytes };
            return (0..self.parts.buckets)
                .try_fold(table, |table, bucket| self.join_bucket(table, whole(bucket)))
                .map(drop);
        }
        self.summary().enter(Phase::Probe);
        (0..self.parts.buckets).for_each(|bucket| self.mark_hot(&mut table, bucket, bucket));
        self.matcher.finish(&table, (0, 1))
    }

    /// A bucket that is too large is split. If that does not help, as with one key, it is built in several passes, and all its probe rows meet each.
    fn join_bucket(&mut self, mut table: HashTable, task: Task) -> Result<HashTable> {
        let (layout, Task { stores: [build, probe], bucket, depth, room, run_bytes, .. }) =
            (self.matcher.build_layout(), task);
        let most_rows = (room / (layout.fixed_len + BYTES_PER_ROW)).min(MOST_ROWS / 2);
        let passes = build.runs(bucket..bucket + 1, most_rows * layout.fixed_len);
        let bytes: usize = passes.iter().flatten().map(Piece::len).sum();
        if passes.len() > 2 && (depth == 0 || bytes <= build.bytes / 2) {
            self.summary().enter(Phase::Spill);
            let cut = ((2 * passes.len()).min(room / LEAST_PIECE).clamp(4, 256), depth + 1);
            let finer = [
                build.split(bucket, layout, cut, room / 2)?,
                probe.split(bucket, self.matcher.probe_layout(), cut, room / 2)?,
            ];
            self.summary().spilled_bytes += (finer[0].bytes + finer[1].bytes) as u64;
            let part = |bucket| Task { stores: finer.each_ref(), bucket, depth: cut.1, ..task };
            return (0..cut.0).try_fold(table, |table, bucket| self.join_bucket(table, part(bucket)));
        }
        let probe_runs = probe.runs(bucket..bucket + 1, run_bytes);
        let (mut history, mut read) = (History::default(), [None, None]);
        for (pass, run) in passes.iter().enumerate() {
            self.comm.check()?;
            self.summary().enter(Phase::Spill);
            let [build_buffer, probe_buffer] = &mut read;
            let pieces = build.read(run, build_buffer)?;
            self.summary().enter(Phase::Build);
            // SAFETY: the rows stay until the end of the pass, and the table is filled again before its next use.
            table = unsafe {
                table.fill(layout, pieces.iter().map(|piece| layout.count(piece)).sum(), 1, |_| {
                    pieces.iter().copied()
                })
            }?;
            history.begin_pass(pass + 1 == passes.len());
            for run in &probe_runs {
                self.summary().enter(Phase::Spill);
                let pieces = probe.read(run, probe_buffer)?;
                self.summary().enter(Phase::Probe);
                self.matcher.probe(
                    &mut table,
                    0,
                    pieces.into_iter(),
                    (passes.len() > 1).then_some(&mut history),
                )?;
            }
            self.mark_hot(&mut table, 0, task.origin);
            self.matcher.finish(&table, (0, 1))?;
        }
        Ok(table)
    }
}

impl Receiver for Probing<'_, '_> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.matcher.output.summary
    }

    fn look_at(&mut self, chunks: &[Chunk]) -> Result<()> {
        if self.parts.ranks == 1 {
            Ok(())
        } else {
            self.hot.update(self.comm, chunks, (self.parts, self.build), self.matcher, self.hot_room)
        }
    }

    fn route(&self, chunk: &Chunk, list: &mut [u32]) {
        route(self.parts, chunk, list);
        let [unmatched, hot] = [UNMATCHED, HOT].map(|bucket| self.parts.staying(bucket));
        if let Some(filter) = &self.filter {
            list.iter_mut().zip(&chunk.words).for_each(|(part, &word)| {
                *part = if filter.may_have(hash(word)) { *part } else { unmatched }
            });
        }
        if !self.hot.words.is_empty() {
            list.iter_mut()
                .zip(&chunk.words)
                .filter(|(part, word)| **part != unmatched && self.hot.words.contains(word))
                .for_each(|(part, _)| *part = hot);
        }
    }

    fn take_staying(&mut self, rows: &Segment) -> Result<()> {
        self.summary().enter(Phase::Probe);
        rows.pieces(UNMATCHED).try_for_each(|rows| self.matcher.pass_over(1 - self.matcher.build, rows))?;
        self.hot
            .replica
            .iter_mut()
            .try_for_each(|replica| self.matcher.probe(&mut replica.table, 0, rows.pieces(HOT), None))
    }

    fn take(&mut self, own: Segment, incoming: Segment, spares: &mut Spares) -> Result<()> {
        if let Some(deferred) = &mut self.deferred {
            return keep(deferred, own, incoming, spares, &mut self.matcher.output.summary);
        }
        self.matcher.output.summary.enter(Phase::Probe);
        (0..self.parts.buckets).try_for_each(|bucket| {
            self.matcher.probe(
                &mut self.table,
                bucket,
                own.pieces(bucket).chain(incoming.pieces(bucket)),
                None,
            )
        })?;
        (spares.own, spares.incoming) = (Some(own.bytes), Some(incoming.bytes));
        Ok(())
    }
}

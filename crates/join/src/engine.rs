//! A join on one rank's CPU. One side is *built* into hash tables, and the other *probes* them as it streams by.

use tutti_ccl::{Communicator, Op};

use crate::exchange::{Parts, Spares, UNMATCHED};
use crate::filter::Filter;
use crate::hash_table::{BYTES_PER_ROW, MOST_ROWS};
use crate::hot::Replica;
use crate::matcher::Matcher;
use crate::output::Output;
use crate::partitioned::{Building, Probing, route};
use crate::plan::Plan;
use crate::rows::{Chunk, Source};
use crate::store::{LEAST_PIECE, Store};
use crate::terms::Terms;
use crate::waves::Waves;
use crate::{Options, Phase, Result, Summary, Table};

/// The first wave shows whether the build side is small, and how fast the links are.
const FIRST_WAVE: usize = 4 << 20;
/// Rows that are kept go in waves that the last cache holds.
const KEPT_WAVE: usize = 16 << 20;
const MOST_PROBE_WAVE: usize = 128 << 20;
/// Rows that stay on their rank are packed in waves that stay in its cache.
const LOCAL_WAVE: usize = 128 << 10;
const WIDE_ROW: usize = 64;
const ROWS_PER_BUCKET: u64 = 16 << 10;
/// Packing slows down with more places to write to.
const MOST_PARTS: usize = 1024;
/// Below this many bytes a second, filtering a row is faster than sending it.
const FILTER_BELOW: f64 = 2e9;

struct Run<'a> {
    comm: &'a Communicator,
    options: &'a Options,
    matcher: Matcher<'a>,
    terms: Terms,
}

/// A collective call.
pub(crate) fn join<'a>(
    comm: &'a Communicator,
    tables: [Table<'a>; 2],
    plan: &'a Plan,
    options: &'a Options,
    mut output: Output<'a>,
) -> Result<Summary> {
    output.summary.enter(Phase::Exchange);
    let terms = Terms::agree(comm, tables.each_ref().map(|table| table.rows), plan, options)?;
    let [mut build, probe] = terms.sources(tables, plan);
    let mut run = Run { comm, options, matcher: Matcher::new(output, options.how, terms.build), terms };
    let first = build.take(run.wave(FIRST_WAVE), run.summary())?;
    run.summary().enter(Phase::Exchange);
    match Terms::whole_bytes(comm, first.iter().map(|chunk| chunk.bytes).sum(), build.has_ended)? {
        Some(bytes) if run.terms.broadcasts(comm, bytes, options) => run.broadcast(first, probe)?,
        _ => run.partition(first, build, probe)?,
    }
    run.matcher.output.flush()?;
    run.summary().enter(Phase::Write);
    Ok(run.matcher.output.summary)
}

impl Run<'_> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.matcher.output.summary
    }

    /// A rank holds a few waves of its own, and may be sent the whole wave of every other.
    fn wave(&self, wanted: usize) -> usize {
        wanted.min(self.terms.memory / 2 / (self.comm.size() + 4)).max(1)
    }

    /// All ranks get all build rows, and the probe rows stay.
    fn broadcast(&mut self, build: Vec<Chunk>, mut probe: Source) -> Result<()> {
        let (parts, comm) = (Parts { rank: 0, ranks: 1, buckets: 1 }, self.comm);
        let packed =
            parts.pack(self.matcher.build_layout(), &build, &mut Spares::default(), |chunk, list| {
                route(parts, chunk, list)
            })?;
        packed
            .staying
            .pieces(UNMATCHED)
            .try_for_each(|rows| self.matcher.pass_over(self.matcher.build, rows))?;
        let mut replica = Replica::new(comm, &packed.own.bytes, &self.matcher)?;
        let summary = self.summary();
        (summary.is_broadcast, summary.sent_bytes) =
            (true, (packed.own.bytes.len() * (comm.size() - 1)) as u64);
        let (mut rows, mut bytes) = (Vec::new(), Vec::new());
        while !probe.has_ended {
            comm.check()?;
            for chunk in probe.take(LOCAL_WAVE, self.summary())? {
                self.summary().enter(Phase::Probe);
                // Most rows that cannot match need not even be packed.
                let can_match = |row: &u16| {
                    chunk.can_match.as_ref().is_none_or(|valid| valid.is_valid(usize::from(*row)))
                };
                let all = 0..chunk.words.len() as u16;
                if self.matcher.keeps_unmatched(probe.side) {
                    rows.splice(.., all.clone());
                } else {
                    rows.resize(all.len(), 0);
                    let count = replica.table.bucket(0).0.sieve(chunk.words.iter().copied(), &mut rows).len();
                    rows.truncate(count);
                }
                if chunk.can_match.is_some() {
                    let null_keys: Vec<_> = all.filter(|row| !can_match(row)).collect();
                    self.matcher.pass_over(probe.side, chunk.pack(probe.layout, &null_keys, &mut bytes))?;
                    rows.retain(can_match);
                }
                self.matcher.probe(
                    &mut replica.table,
                    0,
                    [chunk.pack(probe.layout, &rows, &mut bytes)].into_iter(),
                    None,
                )?;
            }
        }
        self.summary().enter(Phase::Exchange);
        replica.share_marks(comm)?;
        self.summary().enter(Phase::Probe);
        self.matcher.finish(&replica.table, (comm.rank(), comm.size()))
    }

    /// Both sides go to the ranks that their keys pick.
    fn partition(&mut self, first: Vec<Chunk>, mut build: Source, mut probe: Source) -> Result<()> {
        let (comm, ranks, tuning) = (self.comm, self.comm.size(), self.options.tuning);
        let Terms { build_rows, probe_bytes, memory, .. } = self.terms;
        // What the waves leave is for rows and their table. A quarter of it is set aside for the bucket that is being joined.
        let room = memory.saturating_sub(self.wave(MOST_PROBE_WAVE) * (ranks + 4));
        let wanted =
            build_rows.map_or(usize::MAX, |rows| (rows / ranks as u64).div_ceil(ROWS_PER_BUCKET) as usize);
        let mut waves =
            Waves::new(comm, wanted.min(MOST_PARTS.min(self.wave(KEPT_WAVE) / LEAST_PIECE) / ranks).max(16));
        (waves.compress, waves.overlaps) =
            (tuning.compress, tuning.over_decomposition.map_or(waves.overlaps, |factor| factor > 1));

        let (parts, mut store, wave) =
            (waves.parts, Store::new(room - room / 4, self.options), self.wave(KEPT_WAVE));
        waves.run(
            &mut build,
            first,
            wave,
            &mut Building { parts, store: &mut store, matcher: &mut self.matcher },
        )?;
        self.summary().enter(Phase::Exchange);
        let mut most =
            [store.rows as u64, (comm.hosts().count() > 1 && waves.traffic.is_below(FILTER_BELOW)).into()];
        comm.allreduce(&mut most, Op::Max)?;
        let (most_rows, is_slow) = (most[0] as usize, most[1] == 1);
        let filter_bytes = Filter::bytes(ranks, most_rows);
        let pays = is_slow && probe_bytes.is_none_or(|probe| 4 * filter_bytes as u64 <= probe / ranks as u64);
        let is_filtered = tuning.filter.unwrap_or(pays) && filter_bytes <= memory / 8;
        let filter =
            is_filtered.then(|| Filter::new(comm, parts, build.layout, &store, most_rows)).transpose()?;

        // A probe side that is not much larger is kept too, and then each bucket is built and probed within the cache.
        // Otherwise it streams, in waves that have rows for most cache lines of the table.
        let is_kept = probe_bytes
            .is_some_and(|bytes| bytes as usize / ranks <= (2 * store.bytes).min(store.room))
            && !waves.overlaps;
        let has_table = store.spilled_bytes() == 0 && store.rows <= MOST_ROWS.min(store.room / BYTES_PER_ROW);
        // Wide rows share none, and are better left in the cache.
        let is_wide = store.bytes > WIDE_ROW * store.rows;
        let dense = if is_kept || !has_table {
            KEPT_WAVE
        } else if is_wide {
            FIRST_WAVE
        } else {
            (most_rows / 2 * probe.layout.fixed_len).clamp(FIRST_WAVE, MOST_PROBE_WAVE)
        };
        let deferred = (is_kept || !has_table).then(|| Store::new(store.room, self.options));
        let (wave, hot_room) = (self.wave(self.terms.wave(comm, self.options).min(dense)), memory / 16);
        let first = probe.take(wave, self.summary())?;
        let mut probing = Probing::new(comm, parts, &store, &mut self.matcher, deferred, filter, hot_room)?;
        waves.run(&mut probe, first, wave, &mut probing)?;
        probing.finish(room / 4, wave)
    }
}

//! A join on one rank. One side is *built* into hash tables, and the other *probes* them as it streams by.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use tutti_ccl::{Communicator, Op};

use crate::exchange::{Parts, Spares, UNMATCHED};
use crate::filter::Filter;
use crate::hot::Replica;
use crate::matcher::Matcher;
use crate::output::Output;
use crate::partitioned::{Building, Probing, route};
use crate::plan::{Plan, SIDES};
use crate::rows::{Chunk, Source};
use crate::store::Store;
use crate::waves::Waves;
use crate::{Batches, Error, Options, Phase, Result, Summary, Table, or_abort, schemas};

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
const MOST_BROADCAST: u64 = 32 << 20;
/// Below this many bytes a second, filtering a row is faster than sending it.
const FILTER_BELOW: f64 = 2e9;
const LEAST_MEMORY: usize = 64 << 10;

/// A join whose ranks have agreed on its columns.
pub struct Join<'a> {
    comm: &'a Communicator,
    tables: [Table<'a>; 2],
    options: &'a Options,
    plan: Plan,
}

/// Joins two tables, and returns this rank's share of the result. It is a collective call. For a result that streams, see [`Join`].
pub fn join(comm: &Communicator, left: Table, right: Table, options: &Options) -> Result<Batches> {
    let join = Join::new(comm, left, right, options)?;
    let mut share = Batches { schema: join.schema(), batches: Vec::new() };
    join.run(|batch| {
        share.batches.push(batch);
        Ok(())
    })?;
    Ok(share)
}

impl<'a> Join<'a> {
    /// A collective call, which reads no rows yet.
    pub fn new(
        comm: &'a Communicator,
        left: Table<'a>,
        right: Table<'a>,
        options: &'a Options,
    ) -> Result<Self> {
        let Options { on, how, nulls_equal, tuning, .. } = options;
        let mut digests = vec![
            BuildHasherDefault::<DefaultHasher>::new()
                .hash_one(format!("{:?}", (on, how, nulls_equal, tuning)));
            comm.size()
        ];
        comm.allgather(&mut digests)?;
        if let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) {
            return Err(Error::Invalid(format!("ranks 0 and {rank} have been asked for different joins")));
        }
        let inputs = [
            schemas::agree(comm, Some(&left.schema), SIDES[0])?,
            schemas::agree(comm, Some(&right.schema), SIDES[1])?,
        ];
        Ok(Self { comm, tables: [left, right], options, plan: Plan::new([&inputs[0], &inputs[1]], options)? })
    }

    /// The columns of the result.
    pub fn schema(&self) -> SchemaRef {
        self.plan.schema.clone()
    }

    /// A collective call. `take` gets this rank's share of the result, in no particular order, and must not use the communicator.
    pub fn run(
        self,
        mut take: impl FnMut(RecordBatch) -> std::result::Result<(), ArrowError>,
    ) -> Result<Summary> {
        let Self { comm, tables, options, plan } = self;
        let output = Output::new(plan.layouts.each_ref(), plan.schema.clone(), &plan.sources, &mut take);
        or_abort(comm, Run::new(comm, &tables, options, output).and_then(|run| run.join(tables)))
    }
}

struct Run<'a> {
    comm: &'a Communicator,
    options: &'a Options,
    matcher: Matcher<'a>,
    /// Of the build side and the probe side, over all ranks, if all can tell.
    rows: [Option<u64>; 2],
    /// The least that any rank may use.
    memory: usize,
}

impl<'a> Run<'a> {
    fn new(
        comm: &'a Communicator,
        tables: &[Table; 2],
        options: &'a Options,
        mut output: Output<'a>,
    ) -> Result<Self> {
        output.summary.enter(Phase::Exchange);
        let mut counts =
            tables.each_ref().map(|table| [table.rows.unwrap_or(0), table.rows.is_none().into()]);
        comm.allreduce(counts.as_flattened_mut(), Op::Sum)?;
        let rows = counts.map(|[rows, unknown]| (unknown == 0).then_some(rows));
        let is_left_smaller = rows[0].is_some_and(|left| rows[1].is_none_or(|right| left < right));
        let build = usize::from(!options.tuning.build_left.unwrap_or(is_left_smaller));

        let (system, hosts) = (rustix::system::sysinfo(), comm.hosts());
        let share = system.totalram as usize * system.mem_unit as usize
            / 2
            / hosts.ranks_of(hosts.host_of(comm.rank())).len();
        let mut memory = [options.memory_limit.unwrap_or(share).max(LEAST_MEMORY) as u64];
        comm.allreduce(&mut memory, Op::Min)?;
        Ok(Self {
            comm,
            options,
            matcher: Matcher::new(output, options.how, build),
            rows: [rows[build], rows[1 - build]],
            memory: memory[0] as usize,
        })
    }

    fn summary(&mut self) -> &mut Summary {
        &mut self.matcher.output.summary
    }

    /// A rank holds a few waves of its own, and may be sent the whole wave of every other.
    fn wave(&self, wanted: usize) -> usize {
        wanted.min(self.memory / 2 / (self.comm.size() + 4)).max(1)
    }

    fn probe_bytes(&self) -> Option<u64> {
        self.rows[1].map(|rows| rows.saturating_mul(self.matcher.probe_layout().fixed_len as u64))
    }

    fn join(mut self, mut tables: [Table<'a>; 2]) -> Result<Summary> {
        let side = self.matcher.build;
        tables.swap(0, side);
        let [build, probe] = tables;
        let mut build = Source::new(build, self.matcher.build_layout(), side);
        let probe = Source::new(probe, self.matcher.probe_layout(), 1 - side);
        let first = build.take(self.wave(FIRST_WAVE), self.summary())?;

        self.summary().enter(Phase::Exchange);
        let mut total: [u64; 2] =
            [first.iter().map(|chunk| chunk.bytes as u64).sum(), (!build.has_ended).into()];
        self.comm.allreduce(&mut total, Op::Sum)?;
        let is_small = total[1] == 0 && total[0] <= MOST_BROADCAST.min(self.memory as u64 / 4);
        let pays =
            self.probe_bytes().is_none_or(|probe| total[0] * self.comm.size() as u64 <= probe.max(1 << 20));
        if is_small && self.options.tuning.broadcast.unwrap_or(pays) {
            self.broadcast(first, probe)?;
        } else {
            self.partition(first, build, probe)?;
        }
        self.matcher.output.flush()?;
        self.summary().enter(Phase::Write);
        Ok(self.matcher.output.summary)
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
                rows.splice(.., all.clone());
                if !self.matcher.keeps_unmatched(probe.side) {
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
        let folder: PathBuf = self.options.spill_folder.clone().unwrap_or_else(std::env::temp_dir);
        let wanted =
            self.rows[0].map_or(usize::MAX, |rows| (rows / ranks as u64).div_ceil(ROWS_PER_BUCKET) as usize);
        let mut waves = Waves::new(comm, wanted.min(MOST_PARTS / ranks).max(16));
        (waves.compress, waves.overlaps) =
            (tuning.compress, tuning.over_decomposition.map_or(waves.overlaps, |factor| factor > 1));

        let (parts, mut store, wave) =
            (waves.parts, Store::new(self.memory / 2, &folder), self.wave(KEPT_WAVE));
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
        let pays =
            is_slow && self.probe_bytes().is_none_or(|probe| 4 * filter_bytes as u64 <= probe / ranks as u64);
        let is_filtered = tuning.filter.unwrap_or(pays) && filter_bytes <= self.memory / 8;
        let filter =
            is_filtered.then(|| Filter::new(comm, parts, build.layout, &store, most_rows)).transpose()?;

        // A probe side that is not much larger is kept too, and then each bucket is built and probed within the cache.
        // Otherwise it streams, in waves that have rows for most cache lines of the table.
        let is_kept = self
            .probe_bytes()
            .is_some_and(|bytes| bytes as usize / ranks <= (2 * store.bytes).min(self.memory / 8))
            && !waves.overlaps;
        // Wide rows share none, and are better left in the cache.
        let is_wide = store.bytes > WIDE_ROW * store.rows;
        let dense = if is_kept {
            KEPT_WAVE
        } else if is_wide {
            FIRST_WAVE
        } else {
            (most_rows / 2 * probe.layout.fixed_len).clamp(FIRST_WAVE, MOST_PROBE_WAVE)
        };
        let deferred = (is_kept || store.has_spilled())
            .then(|| Store::new(if store.has_spilled() { 0 } else { self.memory / 4 }, &folder));
        let share = self
            .probe_bytes()
            .zip(tuning.over_decomposition)
            .map(|(bytes, factor)| bytes as usize / ranks / factor.max(1) + 1);
        let (wave, hot_room) = (self.wave(share.unwrap_or(usize::MAX).min(dense)), self.memory / 16);
        let first = probe.take(wave, self.summary())?;
        let mut probing = Probing::new(comm, parts, &store, &mut self.matcher, deferred, filter, hot_room)?;
        waves.run(&mut probe, first, wave, &mut probing)?;
        probing.finish(wave)
    }
}

//! A whole benchmark on one rank: from cases to rows.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use itertools::Itertools;
use tutti_ccl::Communicator;

use crate::backend::Libraries;
use crate::data::Data;
use crate::late::Clock;
use crate::results::{LateRank, RankResult, Row};
use crate::samples::median;
use crate::team::{first_text, together};
use crate::timing::{Entry, Stopwatch};
use crate::{Algo, Audience, Backend, Case, Config, Environment, Error, Late, Pace, Report, Result};

pub(crate) struct Bench<'a, 'b> {
    pub stopwatch: Stopwatch<'a>,
    libraries: &'a Libraries<'b>,
    /// By rank, on rank 0.
    pub host_names: Vec<String>,
    /// Over all ranks.
    wrong: u64,
    first_wrong: Option<String>,
}

/// Every rank must have been asked the same, and have room for it.
fn check_request(comm: &Communicator, config: &Config) -> Result<()> {
    let Config { cases, repeats, links, timing, algo, graph, late, .. } = config;
    let algo = algo.as_ref().map(|algo| match algo {
        Algo::BuiltIn(algorithm) => *algorithm as u64,
        Algo::Schedule(schedule) => schedule.fingerprint(),
    });
    let cases = cases
        .iter()
        .map(|case| (case.name(), case.count, case.dtype, case.op, case.in_place, &case.contestants));
    let rest = format!("{:?}", (repeats, links, timing, algo, graph, late));
    let mut digests =
        vec![BuildHasherDefault::<DefaultHasher>::new().hash_one((cases.collect_vec(), rest)); comm.size()];
    comm.allgather(&mut digests)?;
    if let Some(rank) = digests.iter().position(|&digest| digest != digests[0]) {
        return Err(Error::Usage(format!("ranks 0 and {rank} have been asked for different benchmarks")));
    }
    together(comm, config.validate(comm.size(), comm.local_size(), false))
}

/// Runs the benchmark on this rank.
pub fn run(comm: &Communicator, config: &Config, audience: &Audience) -> Result<()> {
    let harness = comm.split(0, comm.rank())?;
    check_request(&harness, config)?;
    let ordinary = config.uses(Backend::Ordinary).then(|| comm.split(0, comm.rank())).transpose()?;
    let libraries = Libraries::open(&harness, comm, ordinary.as_ref(), config)?;
    let (environment, is_heard) = (Environment::describe(&harness, &libraries)?, comm.rank() == 0);
    let begun = if is_heard { audience.begin(&environment) } else { Ok(()) };
    together(&harness, begun.map_err(|error| Error::Usage(error.to_string())))?;

    let stopwatch = Stopwatch { comm: &harness, config, audience, clock: Clock::synchronize(&harness)? };
    let host_names = environment.places.into_iter().map(|place| place.host).collect();
    let mut bench = Bench { stopwatch, libraries: &libraries, host_names, wrong: 0, first_wrong: None };
    let outcome = bench.measure_all();
    let finished = if is_heard { audience.finish(outcome.is_ok()) } else { Ok(()) };
    let Bench { wrong, first_wrong, .. } = bench;
    if matches!(outcome, Ok(()) | Err(Error::Interrupted)) {
        // Nobody exits, which could make the launcher stop the job, before the results are out.
        harness.barrier()?;
        libraries.close()?;
    }
    outcome.and(finished.map_err(Error::from))?;
    first_wrong.map_or(Ok(()), |first| Err(Error::Wrong { wrong, first }))
}

impl Bench<'_, '_> {
    pub fn tell(&self, news: impl FnMut(&mut dyn Report) -> io::Result<()>) -> Result<()> {
        if self.stopwatch.comm.rank() == 0 { Ok(self.stopwatch.audience.tell(news)?) } else { Ok(()) }
    }

    pub fn progress(&self, next: &str, done: usize, total: usize) {
        _ = self.tell(|report| {
            report.progress(next, done, total);
            Ok(())
        });
    }

    fn measure_all(&mut self) -> Result<()> {
        let Config { cases, repeats, links, .. } = self.stopwatch.config;
        let total = cases.len().saturating_mul(repeats.saturating_add(1));
        for (done, case) in cases.iter().cycle().take(total).enumerate() {
            self.progress(&case.to_string(), done, total);
            let rows = self.measure(case)?;
            self.tell(|report| report.case(case, &rows))?;
        }
        links.iter().try_for_each(|links| links.run(self))
    }

    /// All ranks get the same rows.
    pub fn measure(&mut self, case: &Case) -> Result<Vec<Row>> {
        let (stopwatch @ &Stopwatch { comm, config, .. }, tutti) = (&self.stopwatch, self.libraries.comm);
        let mut entries = Vec::new();
        for &contestant in &case.contestants {
            let contender = together(comm, self.libraries.contender(contestant, case, config))?;
            entries.push(Entry::new(contender, config.timing.keeps_all));
        }
        let data = [0, 1].map(|salt| Data::new(case, comm.rank(), comm.size(), salt));
        entries.iter_mut().try_for_each(|entry| stopwatch.warm_up(entry, &data))?;
        tutti.reset_lateness();
        stopwatch.run(&mut entries, &data)?;
        let lateness = if config.late.is_empty() { Vec::new() } else { LateRank::of(tutti)? };

        let mut rows = Vec::new();
        for (entry, contestant) in entries.into_iter().zip(&case.contestants) {
            let mut row = Row {
                backend: contestant.backend.to_string(),
                memory: contestant.memory.to_string(),
                ..self.row(case, entry)?
            };
            row.lateness.extend(lateness.iter().filter(|_| contestant.backend == Backend::Tutti).cloned());
            if let Some(first) = &row.first_wrong {
                self.wrong += row.wrong;
                self.first_wrong.get_or_insert_with(|| format!("{case} by {contestant}, {first}"));
            }
            rows.push(row);
        }
        Ok(rows)
    }

    fn row(&self, case: &Case, mut entry: Entry) -> Result<Row> {
        let Stopwatch { comm, config: Config { timing, graph, late, .. }, .. } = self.stopwatch;
        let on_device =
            if timing.on_device { entry.contender.engine().time_on_device(entry.spent.calls)? } else { None };
        let Entry { spent, samples, own, verdict, route, .. } = entry;
        let (algo, transfer) =
            route.map_or(("default".into(), ""), |route| (route.algorithm, route.transfer));
        let own = RankResult {
            mean: own.mean(),
            median: own.quantiles([0.5])[0],
            on_device: on_device.unwrap_or(own.mean()),
            wrong: verdict.wrong,
        };
        let mut by_rank = vec![own; comm.size()];
        comm.allgather(bytemuck::cast_slice_mut::<_, u64>(&mut by_rank))?;
        let first_wrong =
            first_text(comm, verdict.first)?.map(|(rank, first)| format!("rank {rank}: {first}"));

        let [lower, seconds, upper, p99] = samples.quantiles([0.25, 0.5, 0.75, 0.99]);
        let algbw_gbps = case.bytes() as f64 / seconds / 1e9;
        let late = (!late.is_empty()).then(|| late.iter().map(Late::to_string).join(","));
        let calls = if timing.keeps_all { samples.kept.clone() } else { Vec::new() };
        Ok(Row {
            collective: case.name(),
            algo,
            transfer: transfer.into(),
            ranks: comm.size(),
            bytes: case.bytes(),
            dtype: case.dtype.to_string(),
            op: case.reduces().then(|| case.op.to_string()),
            root: case.root(),
            in_place: case.in_place,
            blocking: matches!(timing.pace, Pace::Blocking { .. }) || late.is_some(),
            fresh: timing.fresh,
            graph: *graph,
            iters: spent.calls,
            time_us: median(samples.kept.iter().map(|time| time.seconds)) * 1e6,
            min_us: samples.least * 1e6,
            mean_us: samples.mean() * 1e6,
            p99_us: p99 * 1e6,
            max_us: samples.most * 1e6,
            iqr_us: (upper - lower) * 1e6,
            algbw_gbps,
            busbw_gbps: algbw_gbps * case.bus_factor(),
            wrong: by_rank.iter().map(|rank| rank.wrong).sum(),
            first_wrong,
            after_late_us: late.is_some().then_some(seconds * 1e6),
            late,
            times_us: calls.iter().map(|time| time.after_late * 1e6).collect(),
            calls,
            by_rank,
            ..Row::default()
        })
    }
}

//! The measuring loop.

use std::time::{Duration, Instant};

use tutti_ccl::{Communicator, Kind, Op, with_element};

use crate::backend::{Contender, Libraries};
use crate::config::{Backend, Case, Config};
use crate::data::{Data, Number, Verdict};
use crate::late::{Clock, Late};
use crate::report::{CallTime, Environment, LateRank, Report, Row};
use crate::{Error, Result};

/// A time is the median of this many batches.
const BATCHES: usize = 15;
const MOST_CALLS: usize = 1 << 16;
const BATCH_TIME: Duration = Duration::from_millis(2);

/// Runs the benchmark on this rank, and returns the number of wrong elements on all. Rank 0 passes a report.
pub fn run(comm: &Communicator, config: &Config, mut report: Option<Box<dyn Report>>) -> Result<u64> {
    let ordinary =
        config.backends.contains(&Backend::Ordinary).then(|| comm.split(0, comm.rank())).transpose()?;
    let libraries = Libraries::open(comm, ordinary.as_ref(), config)?;
    let environment = Environment::describe(comm, config, &libraries)?;
    report.iter_mut().try_for_each(|report| report.begin(environment.clone()))?;
    // The loop has a group of its own, which the algorithm under test cannot touch.
    let harness = comm.split(0, comm.rank())?;
    let mut wrong = 0;
    for case in config.cases(comm.size())? {
        let rows = with_element!(config.dtype, T => measure::<T>(&harness, config, &libraries, case))?;
        wrong += rows.iter().map(|row| row.wrong).sum::<u64>();
        report.iter_mut().try_for_each(|report| report.case(&rows))?;
    }
    report.iter_mut().try_for_each(|report| report.finish())?;
    // Nobody exits, which could make the launcher stop the job, before the results are out.
    harness.barrier()?;

    Ok(wrong)
}

struct Harness<'a> {
    comm: &'a Communicator,
    fresh: bool,
}

impl Harness<'_> {
    fn slowest(&self, time: Duration) -> Result<Duration> {
        let mut nanos = [time.as_nanos() as u64];
        self.comm.allreduce(&mut nanos, Op::Max)?;
        Ok(Duration::from_nanos(nanos[0]))
    }

    /// The time of so many calls on the slowest rank.
    fn batch<T: Number>(
        &self,
        contender: &mut dyn Contender<T>,
        data: &Data<T>,
        calls: usize,
    ) -> Result<Duration> {
        let timed = |contender: &mut dyn Contender<T>, calls| -> Result<Duration> {
            contender.prepare(calls)?;
            self.comm.barrier()?;
            let began = Instant::now();
            contender.run(calls)?;
            Ok(began.elapsed())
        };
        if !self.fresh {
            return self.slowest(timed(contender, calls)?);
        }
        let mut total = Duration::ZERO;
        for _ in 0..calls {
            let lines = bytemuck::cast_slice::<T, u8>(contender.output()?).iter().step_by(64);
            std::hint::black_box(lines.fold(0, |seen, byte| seen | byte));
            contender.fill(&mut |input, output| data.write(input, output))?;
            total += timed(contender, 1)?;
        }
        self.slowest(total)
    }

    /// Times one call, to which the late ranks come late.
    fn late_call<T>(
        &self,
        contender: &mut dyn Contender<T>,
        late: &[Late],
        clock: &Clock,
        call: usize,
    ) -> Result<CallTime> {
        let ranks = Late::ranks(late, self.comm.size(), call).map_err(Error::Usage)?;
        let own = ranks.iter().position(|&rank| rank == self.comm.rank());
        self.comm.barrier()?;
        own.inspect(|&index| std::thread::sleep(late[index].delay));
        let arrived = clock.now();
        contender.run(1)?;
        let mut latest = [-arrived, arrived, clock.now()];
        self.comm.allreduce(&mut latest, Op::Max)?;
        let [first, last, finished] = [-latest[0], latest[1], latest[2]];
        Ok(CallTime {
            seconds: (finished - first) as f64 / 1e9,
            after_late: (finished - last).max(1) as f64 / 1e9,
        })
    }

    /// Warms up, and finds how many calls fill a batch.
    fn calibrate<T: Number>(&self, contender: &mut dyn Contender<T>, data: &Data<T>) -> Result<usize> {
        self.batch(contender, data, 1)?;
        let mut calls = 1;
        loop {
            let time = self.batch(contender, data, calls)?;
            // A graph may hold nothing for a call, which then takes no time.
            if time >= BATCH_TIME / 4 || calls >= MOST_CALLS {
                return Ok(MOST_CALLS.min((calls as f64 * BATCH_TIME.div_duration_f64(time)).ceil() as usize));
            }
            calls *= 4;
        }
    }
}

/// One back end's share of a case.
struct Entry<'a, T> {
    backend: Backend,
    contender: Box<dyn Contender<T> + 'a>,
    /// Of each batch, or with late ranks of each call.
    times: Vec<CallTime>,
    calls: usize,
    verdict: Verdict,
    /// Of the last call that was checked.
    route: (String, &'static str),
}

impl<T: Number> Entry<'_, T> {
    fn reset(&mut self, data: &Data<T>) -> Result<()> {
        self.contender.fill(&mut |input, output| data.reset(input, output))
    }

    fn check(&mut self, data: &Data<T>) -> Result<()> {
        self.route = self.contender.route();
        let Verdict { wrong, first } = data.check(self.contender.output()?);
        self.verdict =
            Verdict { wrong: self.verdict.wrong + wrong, first: self.verdict.first.take().or(first) };
        Ok(())
    }

    fn median(&self, of: fn(&CallTime) -> f64) -> f64 {
        let mut times: Vec<_> = self.times.iter().map(of).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }
}

/// Times batches of calls that follow each other directly. Back ends take turns, so that drift hits them alike.
fn back_to_back<T: Number>(
    harness: &Harness,
    config: &Config,
    entries: &mut [Entry<T>],
    data: &[Data<T>; 2],
) -> Result<()> {
    let mut calls_in_batch = Vec::new();
    for entry in entries.iter_mut() {
        entry.reset(&data[0])?;
        calls_in_batch.push(harness.calibrate(&mut *entry.contender, &data[0])?);
        entry.reset(&data[0])?;
    }
    let batches = config.iterations.map_or(BATCHES, |iterations| iterations.min(BATCHES));
    let share = |total: usize, batch: usize| total / batches + usize::from(batch < total % batches);
    for batch in 0..batches {
        for (entry, &calls) in entries.iter_mut().zip(&calls_in_batch) {
            let calls = config.iterations.map_or(calls, |total| share(total, batch));
            // An untimed call takes the caches back from the other back end.
            if config.backends.len() > 1 {
                entry.contender.run(1)?;
            }
            let seconds = harness.batch(&mut *entry.contender, &data[0], calls)?.as_secs_f64() / calls as f64;
            entry.times.push(CallTime { seconds, after_late: seconds });
            entry.calls += calls;
        }
    }
    // The second check would catch a call that returned an earlier call's data.
    entries.iter_mut().try_for_each(|entry| {
        entry.check(&data[0])?;
        entry.reset(&data[1])?;
        entry.contender.run(1)?;
        entry.check(&data[1])
    })
}

/// Times and checks single calls with late ranks, after one to warm up. Returns how late Tutti has found the ranks.
fn with_late_ranks<T: Number>(
    harness: &Harness,
    config: &Config,
    tutti: &Communicator,
    entries: &mut [Entry<T>],
    data: &[Data<T>; 2],
) -> Result<Vec<LateRank>> {
    let clock = Clock::synchronize(harness.comm)?;
    for call in 0..=config.iterations.unwrap_or(BATCHES) {
        for entry in entries.iter_mut() {
            entry.reset(&data[call % 2])?;
            let time = harness.late_call(&mut *entry.contender, &config.late, &clock, call)?;
            entry.check(&data[call % 2])?;
            entry.times.extend((call > 0).then_some(time));
            entry.calls = call;
        }
        if call == 0 {
            tutti.reset_lateness();
        }
    }
    let ranks = tutti.lateness()?.into_iter().enumerate().filter(|(_, lateness)| lateness.times_last > 0);
    Ok(ranks
        .map(|(rank, lateness)| LateRank {
            rank,
            times_last: lateness.times_last,
            others_waited_us: lateness.others_waited.as_micros() as u64,
        })
        .collect())
}

fn measure<T: Number>(
    comm: &Communicator,
    config: &Config,
    libraries: &Libraries,
    case: Case,
) -> Result<Vec<Row>> {
    let harness = Harness { comm, fresh: config.fresh };
    let data = [0, 1].map(|salt| Data::<T>::new(&case, comm.rank(), salt));
    let entry = |&backend: &Backend| {
        let contender = libraries.contender::<T>(backend, case, config)?;
        Ok(Entry {
            backend,
            contender,
            times: Vec::new(),
            calls: 0,
            verdict: Verdict::default(),
            route: Default::default(),
        })
    };
    let mut entries = config.backends.iter().map(entry).collect::<Result<Vec<_>>>()?;
    let lateness = match config.late[..] {
        [] => back_to_back(&harness, config, &mut entries, &data).map(|()| Vec::new())?,
        _ => with_late_ranks(&harness, config, libraries.comm, &mut entries, &data)?,
    };

    let mut rows = Vec::new();
    for entry @ Entry { backend, .. } in &entries {
        let (algo, transfer) = entry.route.clone();
        let mut wrong = [entry.verdict.wrong];
        comm.allreduce(&mut wrong, Op::Sum)?;
        if let Some(first) = &entry.verdict.first {
            eprintln!("wrong result: {backend} {}, rank {}: {first}", case.kind(), comm.rank());
        }

        let (seconds, bytes) = (entry.median(|time| time.after_late), case.largest_len() * size_of::<T>());
        let reduces = case.kind().combines() && case.kind() != Kind::Barrier;
        let late = (!config.late.is_empty())
            .then(|| config.late.iter().map(Late::to_string).collect::<Vec<_>>().join(","));
        rows.push(Row {
            collective: case.kind().to_string(),
            backend: backend.to_string(),
            algo,
            transfer,
            ranks: comm.size(),
            bytes,
            dtype: config.dtype.to_string(),
            op: reduces.then(|| config.op.to_string()),
            memory: config.memory.to_string(),
            fresh: config.fresh,
            graph: config.graph,
            iters: entry.calls,
            time_us: entry.median(|time| time.seconds) * 1e6,
            algbw_gbps: bytes as f64 / seconds / 1e9,
            busbw_gbps: bytes as f64 / seconds / 1e9 * case.bus_factor(),
            wrong: wrong[0],
            after_late_us: late.is_some().then_some(seconds * 1e6),
            late,
            lateness: if *backend == Backend::Tutti { lateness.clone() } else { Vec::new() },
            calls: entry.times.clone(),
        });
    }
    Ok(rows)
}

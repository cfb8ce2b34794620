//! The measuring loop.

use std::time::{Duration, Instant};

use tutti_ccl::{Communicator, Kind, Op, with_element};

use crate::Result;
use crate::backend::{Contender, Libraries};
use crate::config::{Case, Config};
use crate::data::{Data, Number, Verdict};
use crate::report::{Environment, Printer, Row};

/// A time is the median of this many batches.
const BATCHES: usize = 15;
const BATCH_TIME: Duration = Duration::from_millis(2);

/// Runs the benchmark on this rank, and returns the number of wrong elements on all. Rank 0 passes a printer.
pub fn run(comm: &Communicator, config: &Config, mut printer: Option<Printer>) -> Result<u64> {
    let libraries = Libraries::open(comm, config)?;
    let environment = Environment::describe(comm, config, &libraries)?;
    printer.iter_mut().try_for_each(|printer| printer.begin(environment.clone()))?;
    // The loop has a group of its own, which the algorithm under test cannot touch.
    let harness = comm.split(0, comm.rank())?;
    let mut wrong = 0;
    for case in config.cases(comm.size())? {
        let rows = with_element!(config.dtype, T => measure::<T>(&harness, config, &libraries, case))?;
        wrong += rows.iter().map(|row| row.wrong).sum::<u64>();
        printer.iter_mut().try_for_each(|printer| printer.case(&rows))?;
    }
    printer.map_or(Ok(()), Printer::finish)?;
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
            contender.access(&mut |input, output| {
                let lines = bytemuck::cast_slice::<T, u8>(output).iter().step_by(64);
                std::hint::black_box(lines.fold(0, |seen, byte| seen | byte));
                data.write(input, output);
            })?;
            total += timed(contender, 1)?;
        }
        self.slowest(total)
    }

    /// Warms up, and finds how many calls fill a batch.
    fn calibrate<T: Number>(&self, contender: &mut dyn Contender<T>, data: &Data<T>) -> Result<usize> {
        self.batch(contender, data, 1)?;
        let mut calls = 1;
        loop {
            let time = self.batch(contender, data, calls)?;
            if time >= BATCH_TIME / 4 {
                return Ok((calls as f64 * BATCH_TIME.div_duration_f64(time)).ceil() as usize);
            }
            calls *= 4;
        }
    }
}

fn check<T: Number>(contender: &mut dyn Contender<T>, data: &Data<T>) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    contender.access(&mut |_, output| verdict = data.check(output))?;
    Ok(verdict)
}

fn measure<T: Number>(
    comm: &Communicator,
    config: &Config,
    libraries: &Libraries,
    case: Case,
) -> Result<Vec<Row>> {
    let harness = Harness { comm, fresh: config.fresh };
    let [data, other_data] = [0, 1].map(|salt| Data::<T>::new(&case, comm.rank(), salt));
    let mut entries = Vec::new();
    for &backend in &config.backends {
        let mut contender = libraries.contender::<T>(backend, case, config)?;
        contender.access(&mut |input, output| data.reset(input, output))?;
        let calls = harness.calibrate(&mut *contender, &data)?;
        contender.access(&mut |input, output| data.reset(input, output))?;
        entries.push((backend, contender, calls, Vec::new()));
    }

    let batches = config.iterations.map_or(BATCHES, |iterations| iterations.min(BATCHES));
    let share = |total: usize, batch: usize| total / batches + usize::from(batch < total % batches);
    for batch in 0..batches {
        // Back ends take turns, so that drift hits them alike.
        for (_, contender, calls, times) in &mut entries {
            let calls = config.iterations.map_or(*calls, |total| share(total, batch));
            // An untimed call takes the caches back from the other back end.
            if config.backends.len() > 1 {
                contender.run(1)?;
            }
            times.push(harness.batch(&mut **contender, &data, calls)?.as_secs_f64() / calls as f64);
        }
    }

    let mut rows = Vec::new();
    for (backend, mut contender, calls, mut times) in entries {
        // The second check would catch a call that returned an earlier call's data.
        let timed = check(&mut *contender, &data)?;
        contender.access(&mut |input, output| other_data.reset(input, output))?;
        contender.run(1)?;
        let (algo, transfer) = contender.route();
        let again = check(&mut *contender, &other_data)?;
        let mut wrong = [timed.wrong + again.wrong];
        comm.allreduce(&mut wrong, Op::Sum)?;
        if let Some(first) = timed.first.or(again.first) {
            eprintln!("wrong result: {backend} {}, rank {}: {first}", case.kind(), comm.rank());
        }

        times.sort_by(f64::total_cmp);
        let (seconds, bytes) = (times[times.len() / 2], case.largest_len() * size_of::<T>());
        let reduces = case.kind().combines() && case.kind() != Kind::Barrier;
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
            iters: config.iterations.unwrap_or(calls * BATCHES),
            time_us: seconds * 1e6,
            algbw_gbps: bytes as f64 / seconds / 1e9,
            busbw_gbps: bytes as f64 / seconds / 1e9 * case.bus_factor(),
            wrong: wrong[0],
        });
    }
    Ok(rows)
}

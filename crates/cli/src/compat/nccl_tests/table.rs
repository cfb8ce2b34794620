//! The table of nccl-tests, with the lines that scripts search for.

use std::io::{self, Write, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tutti_bench::{Case, Environment, Report, Row};

use super::{Arguments, TYPES};

pub struct Table {
    arguments: Arguments,
    choice: String,
    least_bandwidth: Option<f64>,
    is_too_slow: Arc<AtomicBool>,
    /// The first half of a line.
    out_of_place: Option<String>,
    wrong: u64,
    cells: usize,
    total_bandwidth: f64,
}

/// With as many of two decimals as fit.
fn fitted(value: f64, width: usize) -> String {
    let fits =
        (0..=2).rev().map(|decimals| format!("{value:>width$.decimals$}")).find(|text| text.len() == width);
    fits.unwrap_or_else(|| format!("{value:>width$.1e}"))
}

fn half([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!("  {time:>7}  {algbw:>6}  {busbw:>6}  {wrong:>6}")
}

impl Table {
    pub fn new(
        arguments: Arguments,
        choice: String,
        least_bandwidth: Option<f64>,
        is_too_slow: Arc<AtomicBool>,
    ) -> Self {
        Self {
            arguments,
            choice,
            least_bandwidth,
            is_too_slow,
            out_of_place: None,
            wrong: 0,
            cells: 0,
            total_bandwidth: 0.0,
        }
    }

    fn seconds(&self, row: &Row) -> f64 {
        let times = row.by_rank.iter().map(|rank| rank.mean);
        match self.arguments.average {
            0 => row.by_rank[0].mean,
            1 => times.sum::<f64>() / row.ranks as f64,
            2 => times.fold(f64::MAX, f64::min),
            _ => times.fold(0.0, f64::max),
        }
    }
}

impl Report for Table {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        let Arguments {
            test,
            nthreads,
            ngpus,
            minbytes,
            maxbytes,
            warmup_iters,
            iters,
            check,
            cudagraph,
            ..
        } = &self.arguments;
        let step = match self.arguments.stepfactor {
            factor @ 2.. => format!("{factor}(factor)"),
            _ => format!("{}(bytes)", self.arguments.stepbytes),
        };
        let out = &mut stdout().lock();
        environment.summary().iter().chain([&self.choice]).try_for_each(|line| writeln!(out, "# {line}"))?;
        writeln!(out, "# Collective test starting: {test}")?;
        write!(
            out,
            "# nThread {nthreads} nGpus {ngpus} minBytes {minbytes} maxBytes {maxbytes} step: {step} "
        )?;
        writeln!(
            out,
            "warmup iters: {warmup_iters} iters: {iters} agg iters: 1 validation: {check} graph: {cudagraph}\n#\n# Using devices"
        )?;
        for (rank, place) in environment.places.iter().enumerate() {
            let name = [&environment.gpu, &environment.gaudi, &environment.cpu]
                .into_iter()
                .flatten()
                .next()
                .map_or("", |name| name);
            let (pid, host, device) = (place.pid, &place.host, place.gpu.unwrap_or(0));
            writeln!(out, "#  Rank {rank:2} Group  0 Pid {pid:6} on {host:>10} device {device:2} {name}")?;
        }
        let [names, units] = [["time", "algbw", "busbw", "#wrong"], ["(us)", "(GB/s)", "(GB/s)", ""]]
            .map(|words| half(words).repeat(2));
        writeln!(out, "#\n#{:>74}{:>31}", "out-of-place", "in-place")?;
        writeln!(out, "#       size         count      type   redop    root{names}")?;
        writeln!(out, "#        (B)    (elements){:26}{units}", "")
    }

    fn case(&mut self, case: &Case, rows: &[Row]) -> io::Result<()> {
        let (row, seconds) = (&rows[0], self.seconds(&rows[0]));
        let algbw = row.bytes as f64 / seconds / 1e9;
        let busbw = algbw * case.bus_factor();
        (self.wrong, self.cells, self.total_bandwidth) =
            (self.wrong + row.wrong, self.cells + 1, self.total_bandwidth + busbw);
        let is_checked = self.arguments.check > 0 && case.in_place == self.out_of_place.is_some();
        let wrong = if is_checked { row.wrong.to_string() } else { "N/A".into() };
        let figures = half([&fitted(seconds * 1e6, 7), &fitted(algbw, 6), &fitted(busbw, 6), &wrong]);
        let Some(first) = self.out_of_place.take() else {
            self.out_of_place = Some(figures);
            return Ok(());
        };
        let dtype = TYPES.iter().find(|(_, dtype)| *dtype == case.dtype).map_or("", |(name, _)| name);
        let (op, root) = (row.op.as_deref().unwrap_or("none"), row.root.map_or(-1, |root| root as i64));
        writeln!(
            stdout(),
            "{:>12}  {:>12}  {dtype:>8}  {op:>6}  {root:>6}{first}{figures}",
            row.bytes,
            case.count
        )
    }

    fn finish(&mut self, is_complete: bool) -> io::Result<()> {
        if !is_complete {
            return Ok(());
        }
        let (mean, verdict) =
            (self.total_bandwidth / self.cells as f64, |is_good| if is_good { "OK" } else { "FAILED" });
        let is_fast = self.least_bandwidth.map(|least| mean >= 0.9 * least);
        self.is_too_slow.store(is_fast == Some(false), Ordering::Relaxed);
        let out = &mut stdout().lock();
        writeln!(out, "# Out of bounds values : {} {}", self.wrong, verdict(self.wrong == 0))?;
        writeln!(out, "# Avg bus bandwidth    : {mean:.6} {}", is_fast.map_or("", verdict))?;
        writeln!(out, "#\n# Collective test concluded: {}", self.arguments.test)
    }
}

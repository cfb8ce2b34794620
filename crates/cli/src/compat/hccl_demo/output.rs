//! What hccl_demo prints and appends. Rank 0 does it for all.

use std::io::{self, Write, stdout};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use tutti_bench::{Case, Environment, LinkMatrix, Pattern, RankResult, Report, Row};

use super::test::Test;
use super::{Arguments, Measure};

pub struct Output {
    arguments: Arguments,
    choice: String,
    is_checked: bool,
    /// The rows of a range of sizes.
    summary: Vec<Vec<String>>,
}

/// One write, which jobs that share the file do not tear.
fn append(path: &Option<PathBuf>, rows: &str) -> io::Result<()> {
    let Some(path) = path else { return Ok(()) };
    let appended = std::fs::File::options()
        .append(true)
        .create(true)
        .open(path)
        .and_then(|mut file| file.write_all(rows.as_bytes()));
    Ok(appended.map_err(|error| crate::files::about(path, error))?)
}

impl Output {
    pub fn new(arguments: Arguments, choice: String, is_checked: bool) -> Self {
        Self { arguments, choice, is_checked, summary: Vec::new() }
    }

    /// The ranks whose figures count, each with the network's bandwidth over the algorithm's.
    fn reporters(&self, case: &Case, ranks: usize) -> Vec<(usize, f64)> {
        match &case.pattern {
            Pattern::Pairs(pairs) => pairs
                .iter()
                .map(|pair| pair.1)
                .sorted()
                .dedup_with_count()
                .map(|(senders, rank)| (rank, senders as f64))
                .collect(),
            _ => vec![(
                self.arguments.root(),
                case.bus_factor() * if self.arguments.test == Test::AllGather { ranks as f64 } else { 1.0 },
            )],
        }
    }
}

impl Report for Output {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        [&self.arguments.csv_path, &self.arguments.result_csv]
            .into_iter()
            .try_for_each(|path| append(path, ""))?;
        writeln!(stdout(), "{}\n{}", environment.summary().join("\n"), self.choice)
    }

    fn case(&mut self, case: &Case, rows: &[Row]) -> io::Result<()> {
        let (Arguments { test, data_type, calls, measure, custom_comm, .. }, Row { ranks, by_rank, .. }) =
            (&self.arguments, &rows[0]);
        let (count, out) = (case.count * test.blocks(*ranks), &mut stdout().lock());
        let (size, world_rank) =
            (count * case.dtype.size(), |rank: usize| custom_comm.get(rank).copied().unwrap_or(rank));
        for (rank, result) in by_rank.iter().enumerate().filter(|_| self.is_checked) {
            let verdict = if result.wrong == 0 { "fine" } else { "bad" };
            writeln!(
                out,
                "rank={} size={size} <{data_type}> has {} wrong elements, which is {verdict}.",
                world_rank(rank),
                result.wrong
            )?;
        }
        let (reporters, row_of) = (self.reporters(case, *ranks), |rank| {
            format!("{test},{},{data_type},{size},{calls}", world_rank(rank))
        });
        let factor = |rank| match case.pattern {
            Pattern::Pairs(_) => {
                reporters.iter().find(|reporter| reporter.0 == rank).map_or(1.0, |reporter| reporter.1)
            }
            _ => reporters[0].1,
        };
        let old_row = |(rank, result): (usize, &RankResult)| {
            format!("{},{:.3} MB/s\n", row_of(rank), size as f64 / result.mean * factor(rank) / 1e6)
        };
        append(&self.arguments.csv_path, &by_rank.iter().enumerate().map(old_row).join(""))?;
        for (rank, factor) in reporters {
            let (RankResult { mean, on_device, .. }, rate) =
                (by_rank[rank], size as f64 / by_rank[rank].mean / 1e9);
            let [host, device] = [mean, on_device].map(|seconds| format!("{:.6} ms", seconds * 1e3));
            let [network, algorithm] = [rate * factor, rate].map(|rate| format!("{rate:.6} GB/s"));
            let (labels, figures, columns) = match measure {
                Measure::Bw => (
                    ["NW Bandwidth  ", "Algo Bandwidth"],
                    [&network, &algorithm],
                    vec![&host, &algorithm, &network],
                ),
                Measure::Latency => {
                    (["Host Latency  ", "Device Latency"], [&host, &device], vec![&host, &device])
                }
            };
            append(&self.arguments.result_csv, &format!("{},{},{}\n", row_of(rank), figures[0], figures[1]))?;
            if self.arguments.sizes().len() > 1 {
                let first = [
                    size.to_string(),
                    count.to_string(),
                    data_type.clone(),
                    self.arguments.reduction_op.clone(),
                ];
                self.summary.push(first.into_iter().chain(columns.into_iter().cloned()).collect());
                continue;
            }
            let of_rank =
                if self.arguments.ranks_list.is_empty() { String::new() } else { format!("_rank_{rank}") };
            let headline = format!(
                "[BENCHMARK] {}{of_rank}(dataSize={size}, count={count}, dtype={data_type}, iterations={calls})",
                test.call().1
            );
            let lines = labels
                .iter()
                .zip(figures)
                .map(|(label, figure)| format!("[BENCHMARK]     {label} : {figure}"))
                .join("\n");
            writeln!(out, "{rule}\n{headline}\n{lines}\n{rule}", rule = "#".repeat(headline.len()))?;
        }
        Ok(())
    }

    fn finish(&mut self, _: bool) -> io::Result<()> {
        let (title, names, units): (_, &[_], &[_]) = match self.arguments.measure {
            _ if self.summary.is_empty() => return Ok(()),
            Measure::Bw => ("BANDWIDTH", &["time", "algoBW", "nw_bw"], &["(ms)", "(GB/s)", "(GB/s)"]),
            Measure::Latency => ("LATENCY", &["Host Latency", "Device Latency"], &["(ms)", "(ms)"]),
        };
        let (name, out) = (
            format!("(src!=dst, collective={}, iterations={})", self.arguments.test, self.arguments.calls),
            &mut stdout().lock(),
        );
        writeln!(out, "\n{}\n[{title} SUMMARY REPORT]\n{name}\n", "#".repeat(name.len() + 1))?;
        let header = [
            [&["size", "count", "type", "redop"], names].concat(),
            [&["(B)", "(elements)", "", ""], units].concat(),
        ];
        let rows = self.summary.iter().map(|row| row.iter().map(String::as_str).collect_vec());
        header
            .into_iter()
            .chain(rows)
            .try_for_each(|row| writeln!(out, "{}", row.iter().map(|cell| format!("{cell:<17} ")).join("")))
    }
}

/// Holds the pairs between boxes to the expected bandwidth.
pub struct Validation {
    pub arguments: Arguments,
    pub slow_pairs: Arc<AtomicUsize>,
}

impl Report for Validation {
    fn links(&mut self, matrix: &LinkMatrix) -> io::Result<()> {
        let (box_len, expected) = (self.arguments.box_len(), self.arguments.scaleout_bw.unwrap_or(0.0) / 1e9);
        for (from, to) in matrix.pairs().filter(|(from, to)| from / box_len != to / box_len) {
            if let Some(rate) = matrix.gbps[from][to].filter(|&rate| rate < expected) {
                self.slow_pairs.fetch_add(1, Ordering::Relaxed);
                writeln!(
                    stdout(),
                    "Rank {from} to rank {to}: {rate:.6} GB/s, where {expected:.6} GB/s is expected"
                )?;
            }
        }
        Ok(())
    }
}

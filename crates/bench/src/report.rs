//! Results, and the three ways of printing them.

use std::io::{self, Write};

use serde::Serialize;
use tutti_ccl::{Communicator, Isa};

use crate::Result;
use crate::backend::Libraries;
use crate::config::Config;
use crate::sizes::format_size;

/// How results are printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    /// For people, row by row.
    Table,
    /// With a header line, row by row.
    Csv,
    /// One document, at the end.
    Json,
}

/// One back end's result for one collective and size. docs/command-line.md explains the fields.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs, reason = "the fields are the documented result format")]
pub struct Row {
    pub collective: String,
    pub backend: String,
    pub algo: String,
    pub transfer: &'static str,
    pub ranks: usize,
    pub bytes: usize,
    pub dtype: String,
    pub op: Option<String>,
    pub memory: String,
    pub fresh: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub graph: bool,
    pub iters: usize,
    pub time_us: f64,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub wrong: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_late_us: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lateness: Vec<LateRank>,
    /// The time of a call in each batch. With late ranks, each call is a batch.
    #[serde(skip)]
    pub calls: Vec<CallTime>,
}

/// The time of a call, in seconds.
#[derive(Debug, Clone, Copy)]
pub struct CallTime {
    /// From the first rank's arrival until all have finished.
    pub seconds: f64,
    /// From the last rank's.
    pub after_late: f64,
}

/// What Tutti has counted of a rank that came last.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs, reason = "the fields are the documented result format")]
pub struct LateRank {
    pub rank: usize,
    pub times_last: u64,
    pub others_waited_us: u64,
}

/// Takes the results as they come.
pub trait Report {
    /// Called first.
    fn begin(&mut self, _environment: Environment) -> io::Result<()> {
        Ok(())
    }

    /// Takes the back ends' rows for one collective and size.
    fn case(&mut self, rows: &[Row]) -> io::Result<()>;

    /// Called last.
    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where a benchmark ran.
#[derive(Debug, Clone, Serialize)]
pub struct Environment {
    tutti: &'static str,
    cpu: Option<String>,
    simd: String,
    ranks: usize,
    hosts: usize,
    transport: &'static str,
    threads: bool,
    /// The cores that rank 0 may run on.
    pinning: Option<String>,
    single_copy: bool,
    mpi: Option<String>,
    gpu: Option<String>,
    /// The rate of a device-to-device copy, read plus written.
    gpu_copy_gbps: Option<f64>,
    #[serde(skip)]
    summary: String,
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) =
        text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

pub(crate) fn installed_memory() -> Option<usize> {
    Some(field("/proc/meminfo", "MemTotal")?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

impl Environment {
    pub(crate) fn describe(comm: &Communicator, config: &Config, libraries: &Libraries) -> Result<Self> {
        let gpu = libraries.gpu.as_ref().filter(|_| comm.rank() == 0);
        let Config { dtype, op, memory, fresh, .. } = config;
        Ok(Self {
            tutti: env!("CARGO_PKG_VERSION"),
            cpu: field("/proc/cpuinfo", "model name"),
            simd: Isa::best().to_string(),
            ranks: comm.size(),
            hosts: comm.hosts().count(),
            transport: comm.transport().0.into(),
            threads: comm.is_one_process(),
            pinning: field("/proc/thread-self/status", "Cpus_allowed_list"),
            single_copy: comm.has_single_copy(),
            mpi: libraries.mpi.as_ref().map(|mpi| format!("{} ({:?} ABI)", mpi.version(), mpi.abi())),
            gpu: gpu.map(|gpu| gpu.name()).transpose()?,
            gpu_copy_gbps: gpu.map(|gpu| gpu.copy_rate()).transpose()?,
            summary: format!(
                "{dtype}, {op}, {memory} memory{}",
                [(*fresh, ", fresh data"), (config.graph, ", in a graph")]
                    .map(|(is, note)| if is { note } else { "" })
                    .concat()
            ),
        })
    }
}

/// Prints results as they come.
pub struct Printer {
    format: Format,
    out: Box<dyn Write>,
    environment: Option<Environment>,
    rows: Vec<Row>,
}

impl Printer {
    /// A printer that writes to `out`.
    pub fn new(format: Format, out: impl Write + 'static) -> Self {
        Self { format, out: Box::new(out), environment: None, rows: Vec::new() }
    }
}

impl Report for Printer {
    fn begin(&mut self, environment: Environment) -> io::Result<()> {
        let Environment {
            tutti,
            cpu,
            simd,
            ranks,
            hosts,
            transport,
            threads,
            mpi,
            gpu,
            gpu_copy_gbps,
            summary,
            ..
        } = &environment;
        if self.format == Format::Table {
            let (out, unit) = (&mut self.out, if *threads { "thread" } else { "process" });
            let cpu = cpu.as_deref().unwrap_or(std::env::consts::ARCH);
            let spread =
                if *hosts > 1 { format!(" on {hosts} hosts over {transport}") } else { String::new() };
            writeln!(out, "Tutti {tutti} on {cpu} ({simd}): {ranks} x {unit}{spread}, {summary}")?;
            mpi.iter().try_for_each(|mpi| writeln!(out, "mpi: {mpi}"))?;
            if let Some((gpu, rate)) = gpu.as_ref().zip(*gpu_copy_gbps) {
                writeln!(out, "GPU: {gpu}, whose own copy reads plus writes {rate:.0} GB/s")?;
            }
            writeln!(
                out,
                "time: median, slowest rank. algbw: size / time. busbw: algbw scaled to one link's traffic."
            )?;
        }
        self.environment = Some(environment);
        Ok(())
    }

    fn case(&mut self, rows: &[Row]) -> io::Result<()> {
        match self.format {
            Format::Table => {
                let is_first = self.rows.last().is_none_or(|last| last.collective != rows[0].collective);
                table_rows(&mut self.out, rows, is_first)?;
            }
            Format::Csv => {
                let mut csv =
                    csv::WriterBuilder::new().has_headers(self.rows.is_empty()).from_writer(&mut self.out);
                for row in rows {
                    // A schedule's name is its author's text, which a spreadsheet must not run as a formula.
                    let quote = if row.algo.starts_with(char::is_alphanumeric) { "" } else { "'" };
                    csv.serialize(Row {
                        algo: format!("{quote}{}", row.algo),
                        lateness: Vec::new(),
                        ..row.clone()
                    })?;
                }
                csv.flush()?;
            }
            Format::Json => {}
        }
        self.rows.extend_from_slice(rows);
        self.out.flush()
    }

    fn finish(&mut self) -> io::Result<()> {
        #[derive(Serialize)]
        struct Document {
            format: &'static str,
            version: u32,
            environment: Option<Environment>,
            results: Vec<Row>,
        }
        if self.format == Format::Json {
            let document = Document {
                format: "tutti-bench",
                version: 1,
                environment: self.environment.take(),
                results: std::mem::take(&mut self.rows),
            };
            writeln!(self.out, "{}", serde_json::to_string_pretty(&document)?)?;
        }
        self.out.flush()
    }
}

fn table_rows(out: &mut dyn Write, rows: &[Row], with_header: bool) -> io::Result<()> {
    let tutti = rows.iter().find(|row| row.backend == "tutti").filter(|_| rows.len() > 1);
    if with_header {
        let versus = if tutti.is_some() { "  vs tutti" } else { "" };
        let (late, after) = rows[0].late.as_ref().map_or_else(Default::default, |late| {
            (
                format!(" with late ranks {late}; rates and ratios are for the time after the last arrival"),
                "  after late (us)",
            )
        });
        writeln!(out, "\n{}{late}", rows[0].collective)?;
        writeln!(
            out,
            "     size  backend    time (us){after}  algbw (GB/s)  busbw (GB/s)  wrong{versus}  algorithm"
        )?;
    }
    let compared = |row: &Row| row.after_late_us.unwrap_or(row.time_us);
    for row @ Row { backend, time_us, algbw_gbps, busbw_gbps, wrong, algo, transfer, .. } in rows {
        let versus =
            tutti.map_or(String::new(), |tutti| format!("{:>9.2}x", compared(row) / compared(tutti)));
        let after = row.after_late_us.map_or(String::new(), |time| format!("{time:>17.2}"));
        let (size, algo) = (format_size(row.bytes), algo.escape_debug());
        let comma = if transfer.is_empty() { "" } else { ", " };
        write!(
            out,
            "{size:>9}  {backend:<8} {time_us:>11.2}{after} {algbw_gbps:>13.2} {busbw_gbps:>13.2} {wrong:>6}"
        )?;
        writeln!(out, "{versus}  {algo}{comma}{transfer}")?;
    }
    for LateRank { rank, times_last, others_waited_us } in rows.iter().flat_map(|row| &row.lateness) {
        let (calls, waited) = (rows[0].iters, *others_waited_us as f64 / 1e3);
        writeln!(
            out,
            "{:11}rank {rank} came last in {times_last} of {calls} calls, and the others waited {waited:.1} ms",
            ""
        )?;
    }
    Ok(())
}

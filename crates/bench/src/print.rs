//! The three ways of printing results.

use std::io::{self, Write};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::results::LateRank;
use crate::sizes::format_size;
use crate::{Case, Document, Environment, LinkMatrix, Report, Row};

/// What the figures mean.
pub(crate) const LEGEND: [&str; 3] = [
    "time: the median for a call, on the slowest rank. min, p99, max: over batches of calls or, if blocking, over calls.",
    "size: a rank's largest buffer. algbw: size / time. busbw: what each rank's link carries, which for n ranks is",
    "algbw x 2(n-1)/n in allreduce, x (n-1)/n in allgather, reduce_scatter, alltoall, gather and scatter, else algbw.",
];

/// A larger matrix does not fit a terminal.
const MOST_COLUMNS: usize = 16;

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

impl Format {
    /// A report that writes to `out`.
    pub fn printer(self, out: impl Write + Send + 'static) -> Box<dyn Report> {
        match self {
            Self::Table => Box::new(Table { out, heading: None }),
            Self::Csv => Box::new(Csv { out: csv::Writer::from_writer(out), has_header: false }),
            Self::Json => Box::new(Json { out, document: Document::default() }),
        }
    }
}

impl Report for Document {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        (self.environment, self.complete) = (environment.clone(), false);
        Ok(())
    }

    fn case(&mut self, _: &Case, rows: &[Row]) -> io::Result<()> {
        self.results.extend(rows.iter().map(|row| Row {
            calls: Vec::new(),
            by_rank: Vec::new(),
            ..row.clone()
        }));
        Ok(())
    }

    fn links(&mut self, matrix: &LinkMatrix) -> io::Result<()> {
        self.links.push(matrix.clone());
        Ok(())
    }

    fn finish(&mut self, is_complete: bool) -> io::Result<()> {
        self.complete = is_complete;
        Ok(())
    }
}

struct Json<W> {
    out: W,
    document: Document,
}

impl<W: Write + Send> Report for Json<W> {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        self.document.begin(environment)
    }

    fn case(&mut self, case: &Case, rows: &[Row]) -> io::Result<()> {
        self.document.case(case, rows)
    }

    fn links(&mut self, matrix: &LinkMatrix) -> io::Result<()> {
        self.document.links(matrix)
    }

    fn finish(&mut self, is_complete: bool) -> io::Result<()> {
        self.document.finish(is_complete)?;
        self.out.write_all(self.document.to_json().as_bytes())?;
        self.out.flush()
    }
}

struct Csv<W: Write> {
    out: csv::Writer<W>,
    has_header: bool,
}

impl<W: Write> Csv<W> {
    fn write(&mut self, record: &Value) -> io::Result<()> {
        let fields = record.as_object().into_iter().flatten();
        if !std::mem::replace(&mut self.has_header, true) {
            self.out.write_record(fields.clone().map(|(name, _)| name))?;
        }
        let cell = |(_, value): (_, &Value)| match value {
            // A schedule's name is its author's text, which a spreadsheet must not run as a formula.
            Value::String(text) if text.starts_with(|first: char| !first.is_alphanumeric()) => {
                format!("'{text}")
            }
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            value => value.to_string(),
        };
        Ok(self.out.write_record(fields.map(cell))?)
    }
}

impl<W: Write + Send> Report for Csv<W> {
    fn case(&mut self, _: &Case, rows: &[Row]) -> io::Result<()> {
        for row in rows {
            let mut record = json!(Row { lateness: Vec::new(), times_us: Vec::new(), ..row.clone() });
            if row.times_us.is_empty() {
                self.write(&record)?;
            }
            for (call, time) in (1..).zip(&row.times_us) {
                (record["call"], record["call_us"]) = (json!(call), json!(time));
                self.write(&record)?;
            }
        }
        self.out.flush()
    }

    fn links(&mut self, matrix @ LinkMatrix { backend, memory, .. }: &LinkMatrix) -> io::Result<()> {
        for (from, to) in matrix.pairs() {
            self.write(&json!({
                "backend": backend, "memory": memory, "from": from, "to": to,
                "latency_us": matrix.latency_us[from][to], "gbps": matrix.gbps[from][to],
                "outlier": matrix.is_slow(from, to) || matrix.is_lagging(from, to),
            }))?;
        }
        self.out.flush()
    }
}

struct Table<W> {
    out: W,
    heading: Option<String>,
}

/// About three digits, without an exponent.
pub(crate) fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

impl<W: Write> Table<W> {
    fn matrix(
        &mut self,
        title: &str,
        cells: &[Vec<Option<f64>>],
        is_outlier: impl Fn(usize, usize) -> bool,
    ) -> io::Result<()> {
        writeln!(
            self.out,
            "\n{title}\n from\\to{}",
            (0..cells.len()).map(|to| format!("{to:>9} ")).join("").trim_end()
        )?;
        for (from, row) in cells.iter().enumerate() {
            let cell = |(to, value): (usize, &Option<f64>)| {
                format!(
                    "{:>9}{}",
                    value.map_or("-".into(), figure),
                    if is_outlier(from, to) { "!" } else { " " }
                )
            };
            writeln!(self.out, "{from:>8}{}", row.iter().enumerate().map(cell).join("").trim_end())?;
        }
        Ok(())
    }
}

impl<W: Write + Send> Report for Table<W> {
    fn begin(&mut self, environment: &Environment) -> io::Result<()> {
        writeln!(self.out, "{}", environment.summary().join("\n"))
    }

    fn case(&mut self, _: &Case, rows: &[Row]) -> io::Result<()> {
        let (out, heading) = (&mut self.out, rows[0].heading());
        let baseline = rows.iter().find(|row| row.backend == "tutti").filter(|_| rows.len() > 1);
        if self.heading.is_none() {
            writeln!(out, "{}", LEGEND.join("\n"))?;
        }
        if self.heading.replace(heading.clone()).is_none_or(|last| last != heading) {
            let (note, after) = match rows[0].late {
                Some(_) => ("; all but the time are from the last arrival", " after late (us)"),
                None => ("", ""),
            };
            let versus = if baseline.is_some() { " vs tutti" } else { "" };
            writeln!(out, "\n{heading}{note}")?;
            writeln!(
                out,
                "    size  backend           time (us){after}      min      p99      max  algbw (GB/s)  busbw (GB/s) wrong{versus}  algorithm"
            )?;
        }
        for row @ Row { wrong, algo, transfer, .. } in rows {
            let versus = baseline
                .map_or(String::new(), |tutti| format!("{:>8.2}x", row.compared_us() / tutti.compared_us()));
            let after = row.after_late_us.map_or(String::new(), |time| format!("{:>16}", figure(time)));
            let [time, least, p99, most] = [row.time_us, row.min_us, row.p99_us, row.max_us].map(figure);
            let ([algbw, busbw], comma) =
                ([row.algbw_gbps, row.busbw_gbps].map(figure), if transfer.is_empty() { "" } else { ", " });
            write!(
                out,
                "{:>8}  {:<17} {time:>9}{after} {least:>8} {p99:>8} {most:>8}",
                format_size(row.bytes),
                row.contestant()
            )?;
            writeln!(
                out,
                " {algbw:>13} {busbw:>13} {wrong:>5}{versus}  {}{comma}{transfer}",
                algo.escape_debug()
            )?;
            row.first_wrong.iter().try_for_each(|first| writeln!(out, "{:10}wrong result on {first}", ""))?;
            (1..).zip(&row.times_us).try_for_each(|(call, &time)| {
                writeln!(out, "{:10}call {call:<12} {:>9}", "", figure(time))
            })?;
            for LateRank { rank, times_last, others_waited_us } in &row.lateness {
                let (calls, waited) = (row.iters, *others_waited_us as f64 / 1e3);
                writeln!(
                    out,
                    "{:10}rank {rank} came last in {times_last} of {calls} calls, and the others waited {waited:.1} ms",
                    ""
                )?;
            }
        }
        out.flush()
    }

    fn links(&mut self, matrix: &LinkMatrix) -> io::Result<()> {
        if matrix.gbps.len() <= MOST_COLUMNS {
            let [latency, bandwidth] = matrix.titles();
            self.matrix(&latency, &matrix.latency_us, |from, to| matrix.is_lagging(from, to))?;
            self.matrix(&bandwidth, &matrix.gbps, |from, to| matrix.is_slow(from, to))?;
        } else {
            writeln!(
                self.out,
                "\nFor the whole matrix, save it with -o and run `tutti report`, or print it as CSV."
            )?;
        }
        writeln!(self.out, "\n{}", matrix.findings.join("\n"))?;
        self.out.flush()
    }
}

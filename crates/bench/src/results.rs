//! Results, as they are stored. docs/benchmarks.md explains the fields.
#![allow(missing_docs, reason = "the fields are the documented format")]

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use tutti_ccl::Communicator;

use crate::{Environment, Error, LinkMatrix, Result};

const FORMAT: &str = "tutti-bench";
const VERSION: u32 = 1;

/// One contestant's result for one case.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub collective: String,
    pub backend: String,
    pub algo: String,
    pub transfer: String,
    pub ranks: usize,
    pub bytes: usize,
    pub dtype: String,
    pub op: Option<String>,
    pub root: Option<usize>,
    pub memory: String,
    pub in_place: bool,
    pub blocking: bool,
    pub fresh: bool,
    pub graph: bool,
    pub iters: usize,
    pub time_us: f64,
    pub min_us: f64,
    pub mean_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    pub iqr_us: f64,
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub wrong: u64,
    pub first_wrong: Option<String>,
    pub late: Option<String>,
    pub after_late_us: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lateness: Vec<LateRank>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub times_us: Vec<f64>,
    /// What `times_us` lists, in full.
    #[serde(skip)]
    pub calls: Vec<CallTime>,
    #[serde(skip)]
    pub by_rank: Vec<RankResult>,
}

/// The time of a call, in seconds.
#[derive(Debug, Clone, Copy)]
pub struct CallTime {
    /// From the first rank's arrival until all have finished.
    pub seconds: f64,
    /// From the last rank's.
    pub after_late: f64,
}

/// A rank's own seconds for a call, and its wrong elements.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RankResult {
    pub mean: f64,
    pub median: f64,
    /// The mean by the device's own clock where that was asked for and there is one, and otherwise by the host's.
    pub on_device: f64,
    pub wrong: u64,
}

/// What Tutti has counted of a rank that came last.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LateRank {
    pub rank: usize,
    pub times_last: u64,
    pub others_waited_us: u64,
}

impl LateRank {
    pub(crate) fn of(comm: &Communicator) -> Result<Vec<Self>> {
        let ranks = comm.lateness()?.into_iter().enumerate().filter(|(_, lateness)| lateness.times_last > 0);
        Ok(ranks
            .map(|(rank, late)| Self {
                rank,
                times_last: late.times_last,
                others_waited_us: late.others_waited.as_micros() as u64,
            })
            .collect())
    }
}

impl Row {
    /// The time that rates, ratios and spreads are for: that after the last arrival.
    pub(crate) fn compared_us(&self) -> f64 {
        self.after_late_us.unwrap_or(self.time_us)
    }

    /// All that was asked for, apart from the size and the contestant.
    pub(crate) fn heading(&self) -> String {
        let is_barrier = self.collective == "barrier";
        let flags = [
            (self.in_place, "in place"),
            (self.blocking && self.late.is_none(), "blocking"),
            (self.fresh, "fresh data"),
            (self.graph, "in a graph"),
        ];
        let parts = [
            Some(format!(
                "{} on {} rank{}",
                self.collective,
                self.ranks,
                if self.ranks == 1 { "" } else { "s" }
            )),
            (!is_barrier)
                .then(|| self.op.as_ref().map_or(self.dtype.clone(), |op| format!("{op} of {}", self.dtype))),
            self.root.map(|root| format!("root {root}")),
            self.late.as_ref().map(|late| format!("late ranks {late}")),
        ];
        parts
            .into_iter()
            .chain(flags.map(|(is, flag)| is.then(|| flag.into())))
            .flatten()
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The library, and its memory unless that is the plain kind.
    pub(crate) fn contestant(&self) -> String {
        contestant_name(&self.backend, &self.memory)
    }
}

pub(crate) fn contestant_name(backend: &str, memory: &str) -> String {
    if ["", "host"].contains(&memory) { backend.into() } else { format!("{backend}/{memory}") }
}

/// A result file.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Document {
    format: String,
    version: u32,
    pub complete: bool,
    pub environment: Environment,
    pub results: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<LinkMatrix>,
}

impl Default for Document {
    fn default() -> Self {
        let (environment, results, links) = Default::default();
        Self { format: FORMAT.into(), version: VERSION, complete: true, environment, results, links }
    }
}

impl Document {
    /// Reads a file's text, which must have results.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<String>,
            version: Option<u64>,
        }
        let refuse = |problem: String| Err(Error::Usage(problem));
        let not_results = |error| {
            Error::Usage(format!("this is not the JSON of `tutti bench -o` or `--format json`: {error}"))
        };
        match serde_json::from_str(text).map_err(not_results)? {
            Header { format: Some(format), .. } if format != FORMAT => {
                return refuse(format!("its format is {format:?}, not {FORMAT:?}"));
            }
            Header { version: Some(version), .. } if version != u64::from(VERSION) => {
                return refuse(format!("its format has version {version}, and this release reads {VERSION}"));
            }
            _ => {}
        }
        let document: Self = serde_json::from_str(text).map_err(not_results)?;
        let is_time = |time: f64| (1e-9..1e15).contains(&time);
        let is_whole =
            |row: &Row| !row.collective.is_empty() && !row.backend.is_empty() && is_time(row.compared_us());
        match document.results.iter().position(|row| !is_whole(row)) {
            Some(index) => {
                refuse(format!("result {} lacks its collective, its backend or a time_us above 0", index + 1))
            }
            None if document.results.is_empty() && document.links.is_empty() => {
                refuse("it has no results".into())
            }
            None if !document.links.iter().all(LinkMatrix::is_square) => {
                refuse("a matrix of links is not square".into())
            }
            None => Ok(document),
        }
    }

    /// The file's text.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("results have no maps") + "\n"
    }
}

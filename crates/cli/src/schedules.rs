//! `tutti plan`, `verify` and `show`.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use tutti_schedule::cost::{Candidates, Cost, Model};
use tutti_schedule::{
    Algorithm, Collective, Error, Hosts, Kind, Recipe, Schedule, Verified, list_ranks, parse_name,
};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::{Format, files, named};

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Machine {
    Host,
    Shared,
    Network,
}

#[derive(clap::Args)]
pub struct Plan {
    /// allreduce, reduce, broadcast, allgather, reduce_scatter, alltoall, gather, scatter, sendrecv,
    /// scan or barrier
    collective: Kind,
    /// The number of ranks to plan for
    #[arg(short = 'n', long)]
    ranks: usize,
    /// one-shot, two-shot, ring, recursive-doubling, halving-doubling, binomial, pipelined-tree, bruck,
    /// pairwise, stragglar, two-hop or late-broadcast [default: the cost model's choice]
    #[arg(long)]
    algo: Option<Algorithm>,
    /// The root, for collectives that have one [default: 0]
    #[arg(long)]
    root: Option<usize>,
    /// Plan for hosts with this many ranks each, on a network
    #[arg(long, default_value = "1", conflicts_with_all = ["chunks", "model"])]
    ranks_per_host: NonZeroUsize,
    /// The late ranks of stragglar, two-hop or late-broadcast, separated by commas [default: the last]
    #[arg(long, value_name = "RANK", value_delimiter = ',', requires = "algo", value_parser = late_rank)]
    late: Vec<usize>,
    /// The number of chunks of a pipelined algorithm [default: 8, and for stragglar one less than the ranks]
    #[arg(long, requires = "algo")]
    chunks: Option<usize>,
    /// For the cost model: the bytes in a rank's largest buffer
    #[arg(long, default_value = "1M", value_parser = tutti_bench::parse_size, conflicts_with = "algo")]
    size: usize,
    /// For the cost model: host (ordinary memory), shared (shared buffers) or network
    #[arg(long, default_value = "host", value_parser = named::<Machine>("model"), conflicts_with = "algo")]
    model: Machine,
    /// Write the schedule to this file and print a summary [default: print the schedule]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The summary's format: text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

#[derive(clap::Args)]
pub struct Verify {
    /// A schedule: Tutti's file, msccl's JSON or MSCCL XML
    file: PathBuf,
    /// Also check that it keeps to the links of this topology, and count its rounds there
    #[arg(long, value_name = "NAME|FILE")]
    topology: Option<String>,
    /// The collective that it must compute. XML does not say that of a custom one
    #[arg(long, value_name = "FILE")]
    collective: Option<PathBuf>,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

#[derive(clap::Args)]
pub struct Show {
    /// A schedule: Tutti's file, msccl's JSON or MSCCL XML
    file: PathBuf,
    /// Only what this rank sends or receives
    #[arg(long)]
    rank: Option<u32>,
    /// text, json or svg [default: by the output's ending, or else text]
    #[arg(long, value_parser = named::<View>("format"))]
    format: Option<View>,
    /// The file to write [default: print it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum View {
    Text,
    Json,
    Svg,
}

/// A rank. The delay that other commands take after it makes no difference to a schedule.
fn late_rank(text: &str) -> std::result::Result<usize, String> {
    let rank = text.trim().parse().ok().or_else(|| text.parse::<tutti_bench::Late>().ok()?.rank);
    rank.ok_or_else(|| format!("{text:?} is not a rank"))
}

/// Hosts that are filled with consecutive ranks.
pub fn hosts(ranks: usize, ranks_per_host: usize) -> Arc<Hosts> {
    Arc::new(Hosts::new((0..ranks).map(|rank| rank / ranks_per_host)))
}

/// The bytes in a block, if a rank's largest buffer has `size`.
pub fn block_bytes(collective: Collective, size: usize) -> usize {
    match collective.kind() {
        Kind::Barrier => 0,
        _ => size / collective.most_blocks(),
    }
}

impl Plan {
    pub fn run(self) -> Result {
        if self.root.is_some() && !self.collective.is_rooted() {
            return Err(Failure::usage(format!("{} has no root", self.collective)));
        }
        let collective = Collective::rooted(self.collective, self.ranks, self.root.unwrap_or(0))?;
        let (hosts, block_bytes) =
            (hosts(self.ranks, self.ranks_per_host.get()), block_bytes(collective, self.size));
        let model = if hosts.most_ranks() > 1 {
            Model::NETWORK
        } else {
            [Model::STAGED, Model::DIRECT, Model::NETWORK][self.model as usize]
        };
        let schedule = match self.algo {
            Some(algorithm) => {
                let recipe = Recipe::across(algorithm, self.collective, &hosts, true);
                let recipe = if self.late.is_empty() { recipe } else { recipe.with_late(&self.late) };
                self.chunks.into_iter().fold(recipe, Recipe::with_chunks).generate(collective)?
            }
            None => Candidates::across(collective, &hosts)
                .fastest(&model, block_bytes)
                .recipe
                .generate(collective)?,
        };
        let summary = Summary::of(&schedule);
        let verified = schedule.verify()?;
        match &self.output {
            Some(path) => files::write_atomically(path, verified.to_json())?,
            None => return Ok(stdout().write_all(verified.to_json().as_bytes())?),
        }
        summary.print(&Ok(verified), self.format)
    }
}

impl Verify {
    pub fn run(self) -> Result {
        let wiring = self
            .topology
            .as_deref()
            .map(|topology| Ok::<_, Failure>(files::topology(topology)?.wiring()?))
            .transpose()?;
        let (expected, text) = (
            self.collective.as_deref().map(files::read_collective).transpose()?,
            files::read_text(&self.file)?,
        );
        let schedule = match expected {
            Some(_) if text.trim_start().starts_with('<') => {
                Verified::from_msccl_xml(&text, expected).map(Verified::into_inner)
            }
            _ => Schedule::from_text(&text),
        };
        let unreadable = || Summary { headline: self.file.display().to_string(), fields: json!({}) };
        let mut summary = schedule.as_ref().map_or_else(|_| unreadable(), Summary::of);
        let verdict = schedule.and_then(Schedule::verify).and_then(|schedule| {
            if expected.is_some_and(|expected| expected != schedule.collective) {
                return Err(Error::Faulty(format!(
                    "it computes another collective, {}",
                    schedule.collective
                )));
            }
            if let Some(wiring) = wiring {
                let rounds: usize =
                    wiring.rounds(&schedule).map_err(|error| Error::Faulty(error.to_string()))?.iter().sum();
                summary.headline += &format!(", rounds {rounds}");
                summary.fields["rounds"] = json!(rounds);
            }
            Ok(schedule)
        });
        match verdict {
            Ok(_) | Err(Error::Rejected(_) | Error::Faulty(_)) => summary.print(&verdict, self.format),
            Err(error) => Err(files::about(&self.file, error)),
        }
    }
}

impl Show {
    pub fn run(self) -> Result {
        let mut schedule = files::read_schedule(&self.file)?;
        let headline = Summary::of(&schedule).headline;
        if let Some(rank) = self.rank {
            if rank as usize >= schedule.collective.ranks() {
                return Err(Failure::usage(format!("there is no rank {rank} in {}", schedule.collective)));
            }
            schedule
                .steps
                .iter_mut()
                .for_each(|step| step.transfers.retain(|sent| sent.from == rank || sent.to == rank));
        }
        let by_ending =
            self.output.as_ref().and_then(|path| parse_name("", &path.extension()?.to_string_lossy()).ok());
        let text = match self.format.or(by_ending).unwrap_or(View::Text) {
            View::Text => headline + "\n" + &as_text(schedule),
            View::Json => schedule.to_json(),
            View::Svg => schedule.to_svg()?,
        };
        files::write_or_print(self.output.as_deref(), &text)
    }
}

fn as_text(Schedule { steps, late, .. }: Schedule) -> String {
    let mut text = String::new();
    for (index, mut step) in steps.into_iter().enumerate() {
        text.extend(
            late.iter()
                .filter(|late| late.step == index)
                .map(|late| format!("\narrival of {}\n", list_ranks(&late.ranks))),
        );
        text += &format!("\nstep {index}\n");
        step.transfers
            .sort_by_key(|transfer| (transfer.to, transfer.dst, transfer.from != transfer.to, transfer.from));
        text.extend(step.transfers.iter().map(|transfer| format!("  {transfer}\n")));
    }
    text
}

/// What can be said of a schedule whether or not it is right.
struct Summary {
    headline: String,
    fields: serde_json::Value,
}

impl Summary {
    fn of(schedule: &Schedule) -> Self {
        let Schedule { name, collective, chunks, scratch, .. } = schedule;
        let (steps, transfers) = (schedule.steps.len(), schedule.transfer_count());
        let mut counts =
            format!("steps {steps}, chunks {chunks}, scratch slots {scratch}, transfers {transfers}");
        let mut fields = json!({
            "name": name, "collective": collective.kind().to_string(), "ranks": collective.ranks(),
            "chunks": chunks, "steps": steps, "scratch": scratch, "transfers": transfers,
        });
        if let (Some(late), Some(rounds)) = (&schedule.late, schedule.rounds_after_arrival()) {
            counts += &format!(", late {}, rounds after the arrival {rounds}", list_ranks(&late.ranks));
            fields["late_ranks"] = json!(late.ranks);
            fields["rounds_after_arrival"] = json!(rounds);
        }
        Self { headline: format!("{} {collective}: {counts}", name.escape_debug()), fields }
    }

    fn print(mut self, verdict: &std::result::Result<Verified, Error>, format: Format) -> Result {
        self.fields["valid"] = json!(verdict.is_ok());
        let text = match verdict {
            Ok(schedule) => {
                let Cost { messages, moved, .. } = Cost::of(schedule);
                self.fields["same_bits"] = json!(schedule.same_bits());
                self.fields["messages"] = json!(messages);
                self.fields["blocks_moved"] = json!(moved);
                let bits = if schedule.same_bits() {
                    "all ranks get the same bits"
                } else {
                    "ranks sum in different orders, so floats can differ"
                };
                format!("valid: {bits}\nbusiest rank: messages {messages}, blocks moved {moved:.3}")
            }
            Err(error) => {
                self.fields["error"] = json!(error.to_string());
                if let Error::Rejected(at) = error {
                    self.fields["at"] = json!({"rank": at.rank, "step": at.step, "buffer": at.slot.buffer(), "chunk": at.slot.index()});
                }
                format!("invalid: {error}")
            }
        };
        match format {
            Format::Text => writeln!(stdout(), "{}\n{text}", self.headline)?,
            Format::Json => writeln!(stdout(), "{:#}", self.fields)?,
        }
        if verdict.is_ok() { Ok(()) } else { Err(Failure::silent(NEGATIVE)) }
    }
}

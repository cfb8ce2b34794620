//! `tutti plan`, `verify` and `show`.

use std::io::{BufWriter, Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use tutti_schedule::cost::{Candidates, Cost, Model};
use tutti_schedule::{Algorithm, Collective, Error, Hosts, Kind, Recipe, Schedule, Verified, list_ranks};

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
    /// A schedule file
    file: PathBuf,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

#[derive(clap::Args)]
pub struct Show {
    /// A schedule file
    file: PathBuf,
    /// Only what this rank sends or receives
    #[arg(long)]
    rank: Option<u32>,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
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
        kind if kind.has_block_per_rank() => size / collective.ranks(),
        _ => size,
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
            Some(path) => files::write_atomically(path, &verified.to_json())?,
            None => return Ok(stdout().write_all(verified.to_json().as_bytes())?),
        }
        summary.print(&Ok(verified), self.format)
    }
}

impl Verify {
    pub fn run(self) -> Result {
        let schedule = files::read_schedule(&self.file)?;
        let summary = Summary::of(&schedule);
        match schedule.verify() {
            verdict @ (Ok(_) | Err(Error::Rejected(_))) => summary.print(&verdict, self.format),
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
        let mut out = BufWriter::new(stdout().lock());
        if self.format == Format::Json {
            out.write_all(schedule.to_json().as_bytes())?;
            return Ok(out.flush()?);
        }
        writeln!(out, "{headline}")?;
        for (index, step) in schedule.steps.iter_mut().enumerate() {
            if let Some(late) = schedule.late.as_ref().filter(|late| late.step == index) {
                writeln!(out, "\narrival of {}", list_ranks(&late.ranks))?;
            }
            writeln!(out, "\nstep {index}")?;
            step.transfers.sort_by_key(|transfer| {
                (transfer.to, transfer.dst, transfer.from != transfer.to, transfer.from)
            });
            step.transfers.iter().try_for_each(|transfer| writeln!(out, "  {transfer}"))?;
        }
        Ok(out.flush()?)
    }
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

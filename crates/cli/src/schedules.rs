//! `tutti plan`, `verify` and `show`.

use std::io::{BufWriter, Write, stdout};
use std::path::PathBuf;

use serde_json::json;
use tutti_schedule::cost::{Candidates, Cost, Model};
use tutti_schedule::{Algorithm, Collective, Error, Kind, Schedule, Verified};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::{files, named};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Format {
    Text,
    Json,
}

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
    /// one-shot, two-shot, ring, recursive-doubling, halving-doubling, binomial, pipelined-tree, bruck
    /// or pairwise [default: the cost model's choice]
    #[arg(long)]
    algo: Option<Algorithm>,
    /// The root, for collectives that have one
    #[arg(long, default_value_t = 0)]
    root: usize,
    /// The number of chunks of a pipelined algorithm [default: 8]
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

impl Plan {
    pub fn run(self) -> Result {
        let collective = Collective::rooted(self.collective, self.ranks, self.root)?;
        let algorithm = self.algo.unwrap_or_else(|| {
            let model = [Model::STAGED, Model::DIRECT, Model::NETWORK][self.model as usize];
            let blocks = if self.collective.has_block_per_rank() { self.ranks } else { 1 };
            Candidates::new(collective)
                .fastest(&model, if self.collective == Kind::Barrier { 0 } else { self.size / blocks })
        });
        let schedule = match self.chunks {
            Some(chunks) => algorithm.generate_pipelined(collective, chunks)?,
            None => algorithm.generate(collective)?,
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
        let counts =
            format!("steps {steps}, chunks {chunks}, scratch slots {scratch}, transfers {transfers}");
        let fields = json!({
            "name": name, "collective": collective.kind().to_string(), "ranks": collective.ranks(),
            "chunks": chunks, "steps": steps, "scratch": scratch, "transfers": transfers,
        });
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

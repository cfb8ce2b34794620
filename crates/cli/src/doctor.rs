//! `tutti doctor`.

use std::io::{Write, stdout};

use serde_json::json;
use tutti_ccl::schedule::list_ranks;
use tutti_ccl::{Communicator, Settings, Survey};
use tutti_cuda::GpuSurvey;

use crate::failure::Result;
use crate::{Format, named};

#[derive(clap::Args)]
pub struct Arguments {
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

impl Arguments {
    /// Under a launcher it also joins the job, which shows whether a program could.
    pub fn run(self) -> Result {
        let mut findings = json!(Survey::take(&Settings::from_env()?)?);
        for (name, finding) in json!(GpuSurvey::take()).as_object().into_iter().flatten() {
            findings[name] = finding.clone();
        }
        let joined = Communicator::world();
        match &joined {
            Ok(comm) if comm.rank() != 0 => return Ok(comm.barrier()?),
            Ok(comm) if comm.size() > 1 => {
                let (hosts, (transport, reason)) = (comm.hosts(), comm.transport());
                let ranks: Vec<_> = (0..hosts.count()).map(|host| list_ranks(hosts.ranks_of(host))).collect();
                findings["transport"] = json!(format!("{transport}, because {reason}"));
                findings["hosts"] = json!(format!("{}: {}", hosts.count(), ranks.join("; ")));
                findings["single_copy"] = json!(if comm.has_single_copy() {
                    "works between the ranks of this host"
                } else {
                    "not all ranks of this host can, so data is staged"
                });
            }
            _ => {}
        }
        match self.format {
            Format::Json => writeln!(stdout(), "{findings:#}")?,
            Format::Text => {
                for (name, finding) in findings.as_object().into_iter().flatten() {
                    writeln!(
                        stdout(),
                        "{:<12} {}",
                        name.replace('_', " "),
                        finding.as_str().unwrap_or_default()
                    )?;
                }
            }
        }
        Ok(joined?.barrier()?)
    }
}

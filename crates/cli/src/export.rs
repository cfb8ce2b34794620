//! `tutti export`.

use std::path::PathBuf;

use tutti_schedule::msccl::{MscclAlgorithm, Runtime, XmlOptions};
use tutti_schedule::{Topology, Verified};

use crate::failure::{Failure, Result, tell};
use crate::{files, named};

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
enum Target {
    MscclXml,
    MscclJson,
    Cuda,
    Tutti,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A schedule: Tutti's file, msccl's JSON or MSCCL XML
    file: PathBuf,
    /// msccl-xml, msccl-json, cuda (a standalone program for MPI and NCCL) or tutti
    #[arg(long, value_parser = named::<Target>("format"))]
    to: Target,
    /// For msccl-json: a topology's name or file [default: that of an msccl file, or else full:N]
    #[arg(long, value_name = "NAME|FILE")]
    topology: Option<String>,
    #[command(flatten)]
    xml: Xml,
    /// The file to write [default: print it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Xml {
    /// For XML: the runtime whose spelling and limits hold, microsoft or azure
    #[arg(long, default_value = "microsoft", value_parser = named::<Runtime>("runtime"))]
    runtime: Runtime,
    /// For XML: serve the calls that are in place, instead of the others
    #[arg(long)]
    in_place: bool,
    /// For XML: split each chunk into so many, on channels of their own
    #[arg(long, default_value = "1")]
    instances: usize,
}

impl Xml {
    pub fn write(&self, schedule: &Verified) -> Result<String> {
        let Self { runtime, in_place, instances } = *self;
        Ok(schedule.to_msccl_xml(XmlOptions { runtime, in_place, instances })?)
    }
}

pub fn msccl_json(schedule: &Verified, topology: &Topology) -> Result<String> {
    let (text, adds_only) = schedule.to_msccl_json(topology)?;
    if !adds_only {
        tell(
            "ranks replace values in this schedule, where msccl-tools would add; turn it into XML with Tutti, not with its ncclize",
        );
    }
    Ok(text)
}

impl Arguments {
    pub fn run(self) -> Result {
        let source = files::read_text(&self.file)?;
        let schedule = tutti_schedule::Schedule::from_text(&source).and_then(|schedule| schedule.verify());
        let schedule = schedule.map_err(|error| files::about(&self.file, error))?;
        let text = match self.to {
            Target::Tutti => schedule.to_json(),
            Target::Cuda => tutti_cuda::to_cuda_program(&schedule).map_err(Failure::usage)?,
            Target::MscclXml => self.xml.write(&schedule)?,
            Target::MscclJson => {
                let topology = match (&self.topology, MscclAlgorithm::from_json(&source)) {
                    (Some(topology), _) => files::topology(topology)?,
                    (None, Ok(algorithm)) => algorithm.topology,
                    (None, Err(_)) => {
                        format!("full:{}", schedule.collective.ranks()).parse().map_err(Failure::usage)?
                    }
                };
                msccl_json(&schedule, &topology)?
            }
        };
        files::write_or_print(self.output.as_deref(), &text)
    }
}

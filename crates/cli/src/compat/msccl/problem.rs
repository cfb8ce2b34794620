//! msccl's names for topologies and collectives.

use std::path::PathBuf;

use tutti_schedule::topology::Link;
use tutti_schedule::{Collective, Kind, Topology};
use tutti_synth::{Model, Problem};

use crate::failure::{Failure, Result};
use crate::{files, named, synth};

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[allow(clippy::upper_case_acronyms, reason = "they are spelled as in msccl")]
enum Name {
    FullyConnected,
    Ring,
    Line,
    Star,
    HubAndSpoke,
    DGX1,
    DGX2,
    AMD4,
    AMD8,
    NVLinkOnly,
    #[strum(to_string = "custom")]
    Custom,
}

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Transform {
    Reverse,
    Binarize,
}

#[derive(clap::Args)]
pub struct Subject {
    /// FullyConnected, Ring, Line, Star, HubAndSpoke, DGX1, DGX2, AMD4, AMD8, NVLinkOnly or custom
    #[arg(value_parser = named::<Name>("topology"))]
    topology: Name,
    /// Broadcast, Reduce, Scatter, Gather, Allgather, Allreduce, Alltoall, ReduceScatter, Scan,
    /// MultirootBroadcast, MultirootScatter, MultirootGather or custom
    collective: String,
    /// The number of nodes
    #[arg(short, long)]
    nodes: Option<usize>,
    /// For a custom topology, and for NVLinkOnly instead of running nvidia-smi
    #[arg(long)]
    topology_file: Option<PathBuf>,
    /// reverse or binarize
    #[arg(short, long, value_parser = named::<Transform>("transform"))]
    transform: Vec<Transform>,
    /// For a custom collective
    #[arg(long)]
    collective_file: Option<PathBuf>,
    /// The root
    #[arg(long, default_value = "0")]
    root: usize,
    /// The roots of a multiroot collective
    #[arg(long, num_args = 1.., default_value = "0")]
    roots: Vec<usize>,
}

fn this_machine() -> Result<Topology> {
    let output = std::process::Command::new("nvidia-smi").args(["topo", "-m"]).output();
    let output = output.map_err(|error| {
        Failure::usage(format!("NVLinkOnly needs nvidia-smi, or its output as --topology-file: {error}"))
    })?;
    Ok(Topology::from_text("NVLinkOnly", &String::from_utf8_lossy(&output.stdout))?)
}

impl Subject {
    fn plain_topology(&self) -> Result<Topology> {
        let (name, needs) = (self.topology, |what| Failure::usage(format!("{} needs {what}", self.topology)));
        let sized = |family, nodes: Option<usize>| {
            nodes.map(|n| (format!("{family}:{n}"), format!("{name}(n={n})"))).ok_or_else(|| needs("-n"))
        };
        let (own_name, their_name) = match (name, &self.topology_file) {
            (Name::Custom | Name::NVLinkOnly, Some(path)) => return files::read_topology(path),
            (Name::Custom, None) => return Err(needs("--topology-file")),
            (Name::NVLinkOnly, None) => return this_machine(),
            (Name::FullyConnected, _) => sized("full", self.nodes)?,
            (Name::HubAndSpoke, _) => sized("hub", self.nodes)?,
            (Name::DGX2, _) => ("hub:16".into(), "HubAndSpoke(n=16)".into()),
            (Name::Ring | Name::Line | Name::Star, _) => sized(&name.to_string(), self.nodes)?,
            (Name::DGX1 | Name::AMD4 | Name::AMD8, _) => (name.to_string(), name.to_string()),
        };
        Ok(own_name.parse::<Topology>().map_err(Failure::usage)?.named(their_name))
    }

    fn topology(&self) -> Result<Topology> {
        let plain = self.plain_topology()?;
        if let Some(nodes) = self.nodes.filter(|&nodes| nodes != plain.nodes()) {
            return Err(Failure::usage(format!("{plain} has {} nodes, not {nodes}", plain.nodes())));
        }
        self.transform.iter().try_fold(plain, |topology, transform| {
            let (wiring, nodes) = (topology.wiring()?, topology.nodes());
            Ok(match transform {
                Transform::Reverse => {
                    let reversed = wiring.reversed();
                    Topology::new(
                        format!("Reverse{topology}"),
                        nodes,
                        reversed.links().into(),
                        reversed.switches().into(),
                    )?
                }
                Transform::Binarize => {
                    let links = wiring.links().iter().map(|link| Link { width: 1, ..*link }).collect();
                    Topology::new(format!("Binarized{topology}"), nodes, links, Vec::new())?
                }
            })
        })
    }

    /// The topology, the problem, and the start of its algorithms' names.
    pub fn build(&self) -> Result<(Topology, Problem, String)> {
        let topology = self.topology()?;
        let (ranks, named) = (topology.nodes(), self.collective.parse());
        let collective = match (&named, &self.collective_file) {
            (Ok(Kind::Custom), Some(path)) => files::read_collective(path)?,
            (Ok(Kind::Custom), None) => {
                return Err(Failure::usage("a custom collective needs --collective-file"));
            }
            (&Ok(kind), _) => Collective::rooted(kind, ranks, if kind.is_rooted() { self.root } else { 0 })?,
            (Err(_), _) => synth::collective(&self.collective, ranks, &self.roots)?,
        };
        let roots = self.roots.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let name = named.map_or_else(
            |_| format!("{}(n={ranks},roots=({roots}))", self.collective),
            |_| collective.msccl_name(),
        );
        let (problem, stem) =
            (Problem::new(&topology, collective, Model::Accumulator)?, format!("{name}-{topology}"));
        Ok((topology, problem, stem))
    }
}

//! `tutti compat`: other tools' command lines, translated.

mod gpunibench;
mod hccl_demo;
mod msccl;
mod nccl_tests;
mod stragglar;

use std::ffi::OsString;
use std::path::Path;

use tutti_bench::{Backend, Contestant, Memory};

use crate::failure::Result;
use crate::named;

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Time NCCL, MPI and Tutti with GPUniBench's flags
    Gpunibench(gpunibench::Arguments),
    /// Time HCCL or Tutti with the flags and variables of hccl_demo
    #[command(disable_help_flag = true)]
    HcclDemo(hccl_demo::Words),
    /// Solve, analyze, compose and ncclize as msccl-tools does
    #[command(subcommand)]
    Msccl(Box<msccl::Command>),
    /// Time NCCL or Tutti as all_reduce_perf and its siblings do. Their names alone work too
    NcclTests(Box<nccl_tests::Arguments>),
    /// Time an allreduce whose last rank is late, and print StragglAR's CSV
    Stragglar(stragglar::Arguments),
}

impl Tool {
    pub fn run(self) -> Result {
        match self {
            Self::Gpunibench(arguments) => arguments.run(),
            Self::HcclDemo(words) => words.run(),
            Self::Msccl(command) => command.run(),
            Self::NcclTests(arguments) => arguments.run(),
            Self::Stragglar(arguments) => arguments.run(),
        }
    }
}

/// The words after `tutti compat` for a tool's own name.
fn tool_called(name: &OsString) -> Option<Vec<OsString>> {
    let name = Path::new(name).file_name()?.to_str()?.to_ascii_lowercase().replace('-', "_");
    Some(match name.trim_end_matches("_mpi") {
        "hccl_demo" | "run_hccl_demo" | "run_hccl_demo.py" => vec!["hccl-demo".into()],
        tool @ ("gpunibench" | "msccl" | "stragglar") => vec![tool.into()],
        test if test.ends_with("_perf") => vec!["nccl-tests".into(), test.into()],
        _ => return None,
    })
}

/// This process's command line. Through a link with a tool's name, it is that of `tutti compat`.
pub fn command_line() -> Vec<OsString> {
    let mut words = crate::invocation().words.clone();
    if words.get(1).is_some_and(|word| word == "compat") {
        words.get(2).and_then(tool_called).map(|tool| words.splice(2..3, tool).count());
    } else if let Some(tool) = words.first().and_then(tool_called) {
        words.splice(1..1, ["compat".into()].into_iter().chain(tool));
    }
    words
}

fn look_up<T: Copy>(what: &str, name: &str, known: &[(&str, T)]) -> std::result::Result<T, String> {
    let found = known.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    let names = || known.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    found.map(|&(_, value)| value).ok_or_else(|| format!("unknown {what} {name:?}; choose from {}", names()))
}

/// What runs in the place of a tool's own library.
#[derive(clap::Args, Clone)]
struct Substitute {
    /// tutti, mpi, nccl or hccl [default: the tool's own library if its device is here, and otherwise tutti]
    #[arg(long, value_parser = named::<Backend>("back end"), help_heading = "Tutti's own")]
    backend: Option<Backend>,
    /// host, shared, cuda or cuda-shared [default: the library's device, or host]
    #[arg(long, value_parser = named::<Memory>("memory"), help_heading = "Tutti's own")]
    memory: Option<Memory>,
}

impl Substitute {
    /// Who runs, and a sentence that says so.
    fn choose(&self, own: Backend) -> Result<(Contestant, String)> {
        let is_on_host = matches!(self.memory, Some(Memory::Host | Memory::Shared));
        let (backend, why) = match self.backend {
            Some(backend) => (backend, String::new()),
            None if is_on_host => (Backend::Tutti, String::new()),
            None if own.is_here() => (own, String::new()),
            None => (
                Backend::Tutti,
                format!(
                    ", since this host has no {}",
                    if own == Backend::Hccl { "Gaudi" } else { "GPU with NCCL" }
                ),
            ),
        };
        let contestant = Contestant::all(&[backend], self.memory.as_slice())?[0];
        Ok((contestant, format!("Back end: {contestant}{why}")))
    }
}

//! Where a benchmark ran.
#![allow(missing_docs, reason = "the fields are the documented format")]

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tutti_ccl::{Communicator, Isa};

use crate::backend::Libraries;
use crate::{Result, team};

/// The libraries and the hardware, as rank 0 has them, and where each rank was.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    pub tutti: String,
    pub started: String,
    pub cpu: Option<String>,
    pub simd: String,
    pub kernel: String,
    pub ranks: usize,
    pub hosts: usize,
    pub transport: String,
    pub threads: bool,
    pub single_copy: bool,
    pub mpi: Option<String>,
    pub nccl: Option<String>,
    pub hccl: Option<String>,
    pub cuda: Option<String>,
    pub gpu: Option<String>,
    /// The rate of a device-to-device copy, read plus written.
    pub gpu_copy_gbps: Option<f64>,
    pub gaudi: Option<String>,
    pub places: Vec<Place>,
}

/// Where one rank ran.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub host: String,
    pub pid: u32,
    /// The cores that it may run on.
    pub pinning: String,
    /// The number of its GPU among the visible ones.
    pub gpu: Option<usize>,
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) =
        text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

impl Environment {
    /// A collective call, whose result is whole on rank 0.
    pub(crate) fn describe(comm: &Communicator, libraries: &Libraries) -> Result<Self> {
        let (gpu, system) = (libraries.gpu.as_ref().filter(|_| comm.rank() == 0), rustix::system::uname());
        let place = Place {
            host: system.nodename().to_string_lossy().into(),
            pid: std::process::id(),
            pinning: field("/proc/thread-self/status", "Cpus_allowed_list").unwrap_or_default(),
            gpu: libraries.gpu.as_ref().map(|gpu| gpu.context().ordinal()),
        };
        Ok(Self {
            tutti: env!("CARGO_PKG_VERSION").into(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            cpu: field("/proc/cpuinfo", "model name"),
            simd: Isa::best().to_string(),
            kernel: system.release().to_string_lossy().into(),
            ranks: comm.size(),
            hosts: comm.hosts().count(),
            transport: comm.transport().0.to_string(),
            threads: comm.is_one_process(),
            single_copy: comm.has_single_copy(),
            mpi: libraries.mpi.map(|mpi| format!("{} ({:?} ABI)", mpi.version(), mpi.abi())),
            nccl: libraries.nccl.as_ref().map(|nccl| nccl.version.clone()),
            hccl: libraries.hccl.as_ref().map(|hccl| hccl.version.clone()),
            cuda: gpu.map(|gpu| gpu.driver_version()).transpose()?,
            gpu: gpu.map(|gpu| gpu.context().name()).transpose()?,
            gpu_copy_gbps: gpu.map(|gpu| gpu.copy_rate()).transpose()?,
            gaudi: libraries.hccl.as_ref().map(|hccl| hccl.gaudi.name()).transpose()?,
            places: team::gather(comm, &place)?,
        })
    }

    /// A line on the job, and one on each library and device.
    pub fn summary(&self) -> Vec<String> {
        let Self { tutti, simd, ranks, hosts, transport, .. } = self;
        let (cpu, unit) =
            (self.cpu.as_deref().unwrap_or("a CPU"), if self.threads { "thread" } else { "process" });
        let spread = if *hosts > 1 { format!(" on {hosts} hosts over {transport}") } else { String::new() };
        let gpu = self
            .gpu
            .as_ref()
            .zip(self.gpu_copy_gbps)
            .map(|(gpu, rate)| format!("{gpu}, whose own copy reads plus writes {rate:.0} GB/s"));
        let others = [
            ("GPU", &gpu),
            ("CUDA", &self.cuda),
            ("Gaudi", &self.gaudi),
            ("mpi", &self.mpi),
            ("nccl", &self.nccl),
            ("hccl", &self.hccl),
        ];
        let others =
            others.into_iter().filter_map(|(name, text)| Some(format!("{name}: {}", text.as_ref()?)));
        [format!("Tutti {tutti} on {cpu} ({simd}): {ranks} x {unit}{spread}")]
            .into_iter()
            .chain(others)
            .collect()
    }
}

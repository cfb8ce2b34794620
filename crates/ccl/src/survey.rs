//! What this host offers, for `tutti doctor`.

use serde::Serialize;
use tutti_kernels::Isa;
use tutti_vendor::mpi::Mpi;
use tutti_vendor::ucx::Ucx;

use crate::net::{self, Equipment, Venue};
use crate::settings::text_of;
use crate::shm::read_process_memory;
use crate::{Placement, Result, Settings, SingleCopy};

/// What was found on this host, and what a job started like this process would use. Each field is
/// a sentence for people. Taking it loads libraries, but starts no job and changes nothing.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// The vector instructions.
    pub simd: String,
    /// The cores that this process may use.
    pub cores: String,
    /// Whether processes can read each other's memory.
    pub single_copy: String,
    /// The network interfaces that are up.
    pub interfaces: String,
    /// The RDMA ports that are up.
    pub rdma: String,
    /// The launcher, and this process's place in its job.
    pub launcher: String,
    /// The MPI library.
    pub mpi: String,
    /// The UCX library.
    pub ucx: String,
    /// Where the secret of a job on several hosts comes from. It is not the secret.
    pub secret: String,
    /// The transport between hosts that are all like this one.
    pub transport: String,
}

fn or_none(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().reduce(|list, item| format!("{list}, {item}")).unwrap_or("none".into())
}

fn single_copy(settings: &Settings) -> String {
    let (probe, mut copy) = (1u8, 0u8);
    // SAFETY: the target is `copy`.
    let read = unsafe {
        read_process_memory(
            std::process::id() as i32,
            (&raw const probe).expose_provenance(),
            &raw mut copy,
            1,
        )
    };
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|scope| scope.trim().parse::<u8>().ok());
    match (read, yama) {
        _ if settings.single_copy == SingleCopy::Never => "off, by TUTTI_SINGLE_COPY; data is staged".into(),
        (Err(_), _) => "process_vm_readv is refused, so data is staged".into(),
        (_, Some(scope @ 2..)) => {
            format!("Yama's ptrace_scope is {scope}, so without privileges data is staged")
        }
        _ => "process_vm_readv works".into(),
    }
}

impl Survey {
    /// Looks around.
    pub fn take(settings: &Settings) -> Result<Self> {
        let placement = Placement::from_env()?;
        let venue = placement.as_ref().map(|placement| &placement.venue);
        let place = |Placement { rank, size, launcher, venue, .. }: &Placement| {
            let meeting = match venue {
                Venue::Here => "on this host alone".into(),
                Venue::Address { host, ports } => format!("meeting at {host}:{}", ports.start()),
                Venue::Store { host, port } => format!("meeting through the store at {host}:{port}"),
                Venue::Mpi => "meeting through MPI".into(),
            };
            format!("{launcher}: rank {rank} of {size}, {meeting}")
        };
        let mpi = Mpi::describe(&net::mpi_candidates(placement.as_ref().map(|placement| placement.launcher)));
        let transport =
            Equipment::choose(&[Equipment::here(settings.transport, venue == Some(&Venue::Mpi))], false);
        Ok(Self {
            simd: format!("{}, of {}", Isa::best(), or_none(Isa::available().map(|isa| isa.to_string()))),
            cores: rustix::thread::sched_getaffinity(None).map_or(0, |cores| cores.count()).to_string(),
            single_copy: single_copy(settings),
            interfaces: or_none(
                net::interfaces().unwrap_or_default().into_iter().map(|(name, ip)| format!("{name} {ip}")),
            ),
            rdma: or_none(net::rdma_ports()),
            launcher: placement
                .as_ref()
                .map_or("none, so a program would be a job of one rank".into(), place),
            mpi: mpi
                .map_or_else(|error| error.to_string(), |(version, abi)| format!("{version} ({abi:?} ABI)")),
            ucx: Ucx::get().map_or_else(|error| error.to_string(), |ucx| format!("UCX {}", ucx.version())),
            secret: match (venue, text_of("TUTTI_SECRET"), net::key_file()) {
                (Some(Venue::Store { .. } | Venue::Mpi), ..) => {
                    "made by rank 0 and passed round by the launcher".into()
                }
                (_, Some(_), _) => "TUTTI_SECRET".into(),
                (.., Some(path)) => {
                    format!("{}{}", path.display(), if path.exists() { "" } else { ", which will be made" })
                }
                _ => "none: there is no home folder, so set TUTTI_SECRET".into(),
            },
            transport: transport
                .map_or_else(|problem| problem, |(kind, reason)| format!("{kind}, because {reason}")),
        })
    }
}

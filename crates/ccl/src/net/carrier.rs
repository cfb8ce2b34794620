//! Which transport a job uses between hosts, and loading it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tutti_vendor::mpi::{Abi, Mpi};
use tutti_vendor::ucx::Ucx;

use crate::settings::text_of;
use crate::{Error, Launcher, Placement, Result};

/// How ranks reach each other.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    strum::Display,
    strum::VariantArray,
    strum::IntoStaticStr,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum TransportKind {
    /// Shared memory, which is always used within a host.
    Shm,
    /// TCP.
    Tcp,
    /// MPI's point-to-point calls.
    Mpi,
    /// UCX.
    Ucx,
}

/// A transport between hosts, ready for use.
#[derive(Clone, Copy)]
pub(crate) enum Carrier {
    Tcp,
    Mpi(&'static Mpi),
    Ucx(&'static Ucx),
}

/// What a rank brings to the choice.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Equipment {
    wish: Option<TransportKind>,
    rdma: bool,
    ucx: bool,
    /// Whether it has met the others through MPI.
    mpi: bool,
}

/// The RDMA ports that are up.
pub(crate) fn rdma_ports() -> Vec<String> {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let active = |port: &std::fs::DirEntry| {
        std::fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    let ports = entries("/sys/class/infiniband".into()).flat_map(|device| {
        let name = move |port: std::fs::DirEntry, device: &std::fs::DirEntry| {
            format!("{}:{}", device.file_name().display(), port.file_name().display())
        };
        entries(device.path().join("ports")).filter(active).map(move |port| name(port, &device))
    });
    ports.collect()
}

impl Equipment {
    pub fn here(wish: Option<TransportKind>, mpi: bool) -> Self {
        let rdma = !rdma_ports().is_empty();
        Self { wish, rdma, ucx: rdma && wish.is_none() && Ucx::get().is_ok(), mpi }
    }

    /// The transport for these ranks, and why.
    pub fn choose(ranks: &[Self], one_host: bool) -> Result<(TransportKind, String), String> {
        let mut wishes =
            ranks.iter().enumerate().filter_map(|(rank, equipment)| Some((rank, equipment.wish?)));
        let lacking = |has: fn(&Self) -> bool| ranks.iter().position(|equipment| !has(equipment));
        match (wishes.next(), lacking(|it| it.rdma), lacking(|it| it.ucx)) {
            (Some((rank, TransportKind::Shm)), ..) if !one_host => {
                Err(format!("rank {rank} asks for the shm transport, but the ranks are on several hosts"))
            }
            (Some((rank, wish)), ..) => match wishes.find(|&(_, other)| other != wish) {
                Some((second, other)) => {
                    Err(format!("rank {rank} asks for the {wish} transport, but rank {second} for {other}"))
                }
                None => Ok((wish, format!("rank {rank} asks for it"))),
            },
            _ if one_host => Ok((TransportKind::Shm, "all ranks are on one host".into())),
            (None, Some(rank), _) => Ok((TransportKind::Tcp, format!("rank {rank} has no RDMA hardware"))),
            (None, None, None) => Ok((TransportKind::Ucx, "all ranks have RDMA hardware and UCX".into())),
            (None, None, Some(rank)) => {
                let kind =
                    if lacking(|it| it.mpi).is_none() { TransportKind::Mpi } else { TransportKind::Tcp };
                Ok((kind, format!("there is RDMA hardware, but rank {rank} cannot load UCX")))
            }
        }
    }
}

impl Carrier {
    pub fn open(kind: TransportKind, placement: &Placement) -> Result<Self> {
        Ok(match kind {
            TransportKind::Mpi => Self::Mpi(open_mpi(placement, true)?),
            TransportKind::Ucx => Self::Ucx(Ucx::get()?),
            TransportKind::Tcp | TransportKind::Shm => Self::Tcp,
        })
    }
}

/// `TUTTI_MPI_LIBRARY`, or else the libraries that may belong to the launcher.
pub(crate) fn mpi_candidates(launcher: Option<Launcher>) -> Vec<PathBuf> {
    let parent = std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok();
    let abis: &[Abi] = match launcher {
        Some(Launcher::OpenMpi) => &[Abi::OpenMpi],
        Some(Launcher::Hydra) => &[Abi::Mpich],
        _ => &[Abi::OpenMpi, Abi::Mpich, Abi::Standard],
    };
    // Behind a wrapper script the launcher is not the parent, but its mpirun is usually on the path.
    let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join("mpirun"))
        .find(|path| path.exists());
    let programs = [parent, on_path];
    let found = || abis.iter().flat_map(|&abi| Mpi::candidates(abi, programs.iter().flatten())).collect();
    text_of("TUTTI_MPI_LIBRARY").map_or_else(found, |path| vec![path.into()])
}

/// The MPI of the launcher that placed this process; see [`Mpi::open`]. It must see the same ranks.
pub fn open_mpi(placement: &Placement, any_thread: bool) -> Result<&'static Mpi> {
    if !matches!(placement.launcher, Launcher::OpenMpi | Launcher::Hydra | Launcher::Slurm)
        && text_of("TUTTI_MPI_LIBRARY").is_none()
    {
        return Err(Error::Invalid(
            "MPI needs ranks that mpirun started, or else the library's path in TUTTI_MPI_LIBRARY".into(),
        ));
    }
    let mpi = Mpi::open(&mpi_candidates(Some(placement.launcher)), any_thread)?;
    if (mpi.rank(), mpi.size()) == (placement.rank, placement.size) {
        return Ok(mpi);
    }
    Mpi::expect_no_orderly_end();
    let (version, seen, size) = (mpi.version(), mpi.size(), placement.size);
    Err(Error::Invalid(format!(
        "{version} sees {seen} rank(s) where the launcher started {size}; use that MPI's own mpirun"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_is_chosen_only_if_every_rank_has_rdma_and_a_wish_wins() {
        use TransportKind::*;
        let full = Equipment { wish: None, rdma: true, ucx: true, mpi: true };
        let beside_full = |other| Equipment::choose(&[full, other], false).map(|(kind, _)| kind);
        assert_eq!(beside_full(full), Ok(Ucx));
        assert_eq!(beside_full(Equipment { rdma: false, ucx: false, ..full }), Ok(Tcp));
        assert_eq!(beside_full(Equipment { ucx: false, ..full }), Ok(Mpi));
        assert_eq!(beside_full(Equipment { ucx: false, mpi: false, ..full }), Ok(Tcp));
        assert_eq!(beside_full(Equipment { wish: Some(Tcp), ..full }), Ok(Tcp));
        assert!(beside_full(Equipment { wish: Some(Shm), ..full }).is_err());
    }
}

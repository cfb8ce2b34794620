//! Reads a process's place in its job from what its launcher has set.

use crate::net::Venue;
use crate::settings::text_of;
use crate::{Error, Result};

/// What started a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Launcher {
    /// `tutti run`, or the `TUTTI_*` variables set by hand.
    #[strum(to_string = "tutti")]
    Tutti,
    /// PyTorch's `torchrun`.
    #[strum(to_string = "torchrun")]
    Torchrun,
    /// Open MPI's `mpirun`.
    #[strum(to_string = "Open MPI's mpirun")]
    OpenMpi,
    /// The `mpirun` of MPICH, Intel MPI and their relatives.
    #[strum(to_string = "Hydra's mpirun")]
    Hydra,
    /// Slurm's `srun`.
    #[strum(to_string = "srun")]
    Slurm,
}

/// A process's place in a job.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// A name that all ranks of the job share, and no other job of this user that is starting at the same place.
    pub job: String,
    /// What started it.
    pub launcher: Launcher,
    /// Its number among the ranks of its host, if the launcher tells.
    pub local_rank: Option<usize>,
    pub(crate) venue: Venue,
}

struct Family {
    launcher: Launcher,
    /// Any of these shows that the launcher was at work.
    signs: &'static [&'static str],
    rank: &'static str,
    size: &'static str,
    local_rank: Option<&'static str>,
    local_size: Option<&'static str>,
    /// Together these tell the job from any other.
    identity: &'static [&'static str],
}

/// Launchers nest, so all values come from one of them: the first here, which is the innermost.
const FAMILIES: [Family; 6] = [
    Family {
        launcher: Launcher::Tutti,
        signs: &["TUTTI_RANK", "TUTTI_WORLD_SIZE"],
        rank: "TUTTI_RANK",
        size: "TUTTI_WORLD_SIZE",
        local_rank: None,
        local_size: None,
        identity: &["TUTTI_ADDR", "TUTTI_JOB"],
    },
    Family {
        launcher: Launcher::Torchrun,
        signs: &["TORCHELASTIC_RUN_ID"],
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: Some("LOCAL_RANK"),
        local_size: Some("LOCAL_WORLD_SIZE"),
        identity: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Family {
        launcher: Launcher::OpenMpi,
        signs: &["OMPI_COMM_WORLD_RANK"],
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2"],
    },
    Family {
        launcher: Launcher::Hydra,
        signs: &["MPI_LOCALNRANKS"],
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: Some("MPI_LOCALRANKID"),
        local_size: Some("MPI_LOCALNRANKS"),
        identity: &[],
    },
    // A batch script has SLURM_PROCID too, but only a step has these.
    Family {
        launcher: Launcher::Slurm,
        signs: &["SLURM_STEP_NUM_TASKS"],
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: Some("SLURM_LOCALID"),
        local_size: None,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    // Other launchers for PyTorch set only these, and so do scripts that go on to call another launcher.
    Family {
        launcher: Launcher::Torchrun,
        signs: &["WORLD_SIZE"],
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: Some("LOCAL_RANK"),
        local_size: None,
        identity: &["MASTER_ADDR", "MASTER_PORT"],
    },
];

impl Placement {
    /// A place in a job on this host that the program sets up itself.
    pub fn new(rank: usize, size: usize, job: impl Into<String>) -> Self {
        Self { rank, size, job: job.into(), launcher: Launcher::Tutti, local_rank: None, venue: Venue::Here }
    }

    /// A place in a job whose rank 0 is at `address`, a `host:port`.
    pub fn at(rank: usize, size: usize, address: &str) -> Result<Self> {
        let (host, port) = split_address(address)?;
        // Hosts may know rank 0's by different names.
        Ok(Self { venue: at(host, port..=port), ..Self::new(rank, size, format!("port {port}")) })
    }

    /// The place that a launcher has given this process, or `None` if none has.
    pub fn from_env() -> Result<Option<Self>> {
        let is_set = |name: &&str| text_of(name).is_some();
        let Some(family) = FAMILIES.iter().find(|family| family.signs.iter().any(is_set)) else {
            return match text_of("PMIX_RANK").or(text_of("PMI_RANK")).or(text_of("PALS_RANKID")) {
                None => Ok(None),
                // Going on would quietly make every process a job of its own.
                Some(_) => Err(Error::Start(
                    "this launcher is not known; have it set TUTTI_RANK, TUTTI_WORLD_SIZE and TUTTI_ADDR"
                        .into(),
                )),
            };
        };
        let (launcher, rank, size) = (family.launcher, number(family.rank)?, number(family.size)?);
        let address = text_of("TUTTI_ADDR");
        let one_host = match (launcher, family.local_size) {
            (Launcher::Tutti, _) => address.is_none(),
            (Launcher::Slurm, _) => number("SLURM_STEP_NUM_NODES")? == 1,
            (_, Some(local_size)) => number(local_size)? >= size,
            (_, None) => false,
        };
        let identity =
            || family.identity.iter().filter_map(|name| text_of(name)).collect::<Vec<_>>().join(" ");
        let (job, venue) = match (launcher, address) {
            (Launcher::Hydra, _) if one_host => (launching_process().unwrap_or_default(), Venue::Here),
            _ if one_host || size == 1 => (identity(), Venue::Here),
            (_, Some(address)) => {
                let Self { job, venue, .. } = Self::at(rank, size, &address)?;
                // What is the same on all hosts keeps out the ranks of an earlier start at this address.
                let shared = family
                    .identity
                    .iter()
                    .filter(|name| !["TUTTI_ADDR", "MASTER_ADDR", "PMIX_SERVER_URI2"].contains(name));
                (shared.filter_map(|name| text_of(name)).fold(job, |job, part| job + " " + &part), venue)
            }
            (Launcher::Torchrun, None) => (
                text_of("TORCHELASTIC_RESTART_COUNT").unwrap_or_default() + " " + &text("MASTER_PORT")?,
                torch_venue()?,
            ),
            (Launcher::Slurm, None) => (identity(), slurm_venue()?),
            _ => ("mpi".into(), Venue::Mpi),
        };
        if job.is_empty() && size > 1 {
            let name = family.identity.first().unwrap_or(&"/proc");
            return Err(Error::Start(format!(
                "{} is set, but without {name} the ranks cannot find each other",
                family.rank
            )));
        }
        let local_rank = family.local_rank.and_then(|name| number(name).ok());
        Ok(Some(Self { rank, size, job, launcher, local_rank, venue }))
    }
}

/// Ranks that meet at a loopback address are on one host, and need no port.
fn at(host: String, ports: std::ops::RangeInclusive<u16>) -> Venue {
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    if is_loopback { Venue::Here } else { Venue::Address { host, ports } }
}

fn split_address(address: &str) -> Result<(String, u16)> {
    let split = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse().ok()?)));
    let (host, port) = split.filter(|&(host, port)| !host.is_empty() && port != 0).ok_or_else(|| {
        Error::Invalid(format!("rank 0's address must be host:port, such as node1:29400, not {address:?}"))
    })?;
    Ok((host.to_ascii_lowercase(), port))
}

/// The master's port is taken, by the agent's store or perhaps by the program's own.
fn torch_venue() -> Result<Venue> {
    let (host, port) = split_address(&format!("{}:{}", text("MASTER_ADDR")?, text("MASTER_PORT")?))?;
    let has_store = text_of("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|flag| flag == "True");
    Ok(if has_store {
        Venue::Store { host, port }
    } else {
        at(host, port.saturating_add(1)..=port.saturating_add(4))
    })
}

/// Rank 0 is on the step's first node. The port follows from the step, below those that Linux hands out.
fn slurm_venue() -> Result<Venue> {
    let port = 20_000
        + (number("SLURM_JOB_ID")?.wrapping_mul(101).wrapping_add(4 * number("SLURM_STEP_ID")?) % 10_000)
            as u16;
    let mut host = String::new();
    // Of `a[07-09,12]b,c`, that is `a07b`.
    for (index, part) in text("SLURM_STEP_NODELIST")?.split(['[', ']']).enumerate() {
        let in_brackets = index % 2 == 1;
        let end = part.find(|c| c == ',' || in_brackets && c == '-');
        host += &part[..end.unwrap_or(part.len())];
        if end.is_some() && !in_brackets {
            break;
        }
    }
    Ok(Venue::Address { host, ports: port..=port + 3 })
}

fn text(name: &str) -> Result<String> {
    text_of(name).ok_or_else(|| Error::Invalid(format!("{name} is not set")))
}

fn number(name: &str) -> Result<usize> {
    let text = text(name)?;
    text.parse().map_err(|_| Error::Invalid(format!("{name} must be a whole number, not {text:?}")))
}

/// Hydra gives a job no name. Its proxy stands in: the nearest ancestor that is not itself a rank,
/// as a wrapper script is.
fn launching_process() -> Option<String> {
    let read = |pid: &str, file: &str| std::fs::read(format!("/proc/{pid}/{file}")).ok();
    let mut pid = std::os::unix::process::parent_id().to_string();
    loop {
        let stat = String::from_utf8_lossy(&read(&pid, "stat")?).into_owned();
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (parent, started) = (fields.get(1)?, fields.get(19)?);
        let environment = read(&pid, "environ").unwrap_or_default();
        if !environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(b"MPI_LOCALNRANKS=")) {
            return Some(format!("{pid} {started}"));
        }
        pid = parent.to_string();
    }
}

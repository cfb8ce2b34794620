//! Reads a process's place in its job from what its launcher has set.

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
    /// A name that all ranks of the job share, and no other job of this user that is starting on this host.
    pub job: String,
    /// What started it.
    pub launcher: Launcher,
}

struct Family {
    launcher: Launcher,
    /// Any of these shows that the launcher was at work.
    signs: &'static [&'static str],
    rank: &'static str,
    size: &'static str,
    local_size: Option<&'static str>,
    /// Together these tell the job from any other.
    identity: &'static [&'static str],
}

/// Launchers nest, so all values come from one of them: the first here, which is the innermost.
const FAMILIES: [Family; 5] = [
    Family {
        launcher: Launcher::Tutti,
        signs: &["TUTTI_RANK", "TUTTI_WORLD_SIZE"],
        rank: "TUTTI_RANK",
        size: "TUTTI_WORLD_SIZE",
        local_size: None,
        identity: &["TUTTI_ADDR", "TUTTI_JOB"],
    },
    Family {
        launcher: Launcher::Torchrun,
        signs: &["TORCHELASTIC_RUN_ID"],
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
        identity: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Family {
        launcher: Launcher::OpenMpi,
        signs: &["OMPI_COMM_WORLD_RANK"],
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2"],
    },
    Family {
        launcher: Launcher::Hydra,
        signs: &["MPI_LOCALNRANKS"],
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
        identity: &[],
    },
    // A batch script has SLURM_PROCID too, but only a step has these.
    Family {
        launcher: Launcher::Slurm,
        signs: &["SLURM_STEP_NUM_TASKS"],
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: None,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Placement {
    /// A place in a job that the program sets up itself.
    pub fn new(rank: usize, size: usize, job: impl Into<String>) -> Self {
        Self { rank, size, job: job.into(), launcher: Launcher::Tutti }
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
        let (rank, size) = (number(family.rank)?, number(family.size)?);
        let several_hosts = match (family.launcher, family.local_size) {
            (Launcher::Slurm, _) => number("SLURM_STEP_NUM_NODES")? > 1,
            (_, Some(local_size)) => number(local_size)? < size,
            (_, None) => false,
        };
        if several_hosts {
            let launcher = family.launcher;
            return Err(Error::Start(format!(
                "{launcher} spread the ranks over several hosts, and Tutti runs on one"
            )));
        }
        let identity: Vec<_> = match family.launcher {
            Launcher::Hydra => launching_process().into_iter().collect(),
            _ => family.identity.iter().filter_map(|name| text_of(name)).collect(),
        };
        if identity.is_empty() && size > 1 {
            let name = family.identity.first().unwrap_or(&"/proc");
            return Err(Error::Start(format!(
                "{} is set, but without {name} the ranks cannot find each other",
                family.rank
            )));
        }
        Ok(Some(Self { rank, size, job: identity.join(" "), launcher: family.launcher }))
    }
}

fn number(name: &str) -> Result<usize> {
    let text = text_of(name).ok_or_else(|| Error::Invalid(format!("{name} is not set")))?;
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

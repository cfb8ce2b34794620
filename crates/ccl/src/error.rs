use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_schedule::list_ranks;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// A failed communication call fails its communicator on every rank: all later calls return the
/// first error. What the failed call left in its output is unspecified.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// Two ranks made calls that do not go together.
    #[error("ranks disagree in call {sequence}: rank {} called {}, but rank {} called {}", ranks[0], calls[0], ranks[1], calls[1])]
    Mismatch {
        /// Which of the communicator's collective calls it was, from 1.
        sequence: u64,
        /// The two ranks.
        ranks: [usize; 2],
        /// What each of them called.
        calls: [String; 2],
    },
    /// A rank's process ended while others still needed it.
    #[error("rank {rank} died")]
    PeerDied {
        /// The rank.
        rank: usize,
    },
    /// A rank dropped its communicator while others still needed it.
    #[error("rank {rank} dropped its communicator while other ranks still needed it")]
    PeerLeft {
        /// The rank.
        rank: usize,
    },
    /// The connection to a rank could not be made, or broke.
    #[error("rank {rank} cannot be reached: {cause}")]
    Unreachable {
        /// The rank.
        rank: usize,
        /// What the network said.
        cause: String,
    },
    /// A wait took longer than [`Settings::timeout`](crate::Settings::timeout).
    #[error("rank {rank} waited {waited:?} for {} in {during}", list_ranks(missing))]
    Timeout {
        /// The rank that gave up.
        rank: usize,
        /// The ranks that it was waiting for.
        missing: Vec<usize>,
        /// For how long.
        waited: Duration,
        /// What it was doing.
        during: String,
    },
    /// A rank aborted the communicator, or met an error of its own.
    #[error("rank {rank} failed: {reason}")]
    Aborted {
        /// The rank.
        rank: usize,
        /// What went wrong there.
        reason: String,
    },
    /// An argument or a setting is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The ranks could not form a job.
    #[error("cannot start the job: {0}")]
    Start(String),
    /// The communicator was made before a `fork`, and this is the child.
    #[error("a communicator cannot be used in a forked child of the process that made it")]
    Forked,
    /// The program ended a wait; see [`set_interrupt_check`](crate::set_interrupt_check).
    #[error("it was interrupted")]
    Interrupted,
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// What the system said.
        cause: String,
    },
}

impl Error {
    /// For `map_err` on a system call.
    pub(crate) fn system<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.to_string(), cause: cause.to_string() }
    }

    /// The error as other ranks should report it, if `rank` met it.
    pub(crate) fn seen_from_afar(self, rank: usize) -> Self {
        match self {
            Self::Invalid(_) | Self::System { .. } | Self::Interrupted => {
                Self::Aborted { rank, reason: self.to_string() }
            }
            _ => self,
        }
    }
}

impl From<tutti_schedule::Error> for Error {
    fn from(error: tutti_schedule::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<tutti_vendor::Error> for Error {
    fn from(error: tutti_vendor::Error) -> Self {
        match error {
            tutti_vendor::Error::Failed(cause) => Self::System { action: "use the transport".into(), cause },
            _ => Self::Invalid(error.to_string()),
        }
    }
}

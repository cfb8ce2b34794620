//! Errors as messages and exit statuses.

use std::fmt::Display;
use std::io::Write;

pub const NEGATIVE: u8 = 1;
pub const USAGE: u8 = 2;
pub const OUT_OF_TIME: u8 = 3;
pub const INTERRUPTED: u8 = 130;

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub struct Failure {
    pub status: u8,
    /// `None` if it has been told already.
    pub message: Option<String>,
}

/// Prints a line in one piece, so that ranks do not mix theirs, and survives a closed pipe.
pub fn tell(message: impl Display) {
    _ = std::io::stderr().write_all(format!("tutti: {message}\n").as_bytes());
}

impl Failure {
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: Some(message.to_string()) }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    pub fn silent(status: u8) -> Self {
        Self { status, message: None }
    }

    /// Leaves the message to rank 0. A launcher may kill it as soon as another rank exits, so they give it a moment.
    pub fn said_once(self, rank: usize) -> Self {
        if rank == 0 {
            return self;
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
        Self::silent(self.status)
    }

    pub fn report(self) -> u8 {
        self.message.inspect(|message| tell(message));
        self.status
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        // A reader such as `head` has seen all that it wants.
        if error.kind() == std::io::ErrorKind::BrokenPipe {
            Self::silent(NEGATIVE)
        } else {
            Self::new(NEGATIVE, error)
        }
    }
}

impl From<tutti_schedule::Error> for Failure {
    fn from(error: tutti_schedule::Error) -> Self {
        Self::usage(error)
    }
}

impl From<tutti_ccl::Error> for Failure {
    fn from(error: tutti_ccl::Error) -> Self {
        let status = match error {
            tutti_ccl::Error::Invalid(_) => USAGE,
            tutti_ccl::Error::Timeout { .. } => OUT_OF_TIME,
            _ => NEGATIVE,
        };
        Self::new(status, error)
    }
}

impl From<tutti_bench::Error> for Failure {
    fn from(error: tutti_bench::Error) -> Self {
        match error {
            tutti_bench::Error::Tutti(error) | tutti_bench::Error::Gpu(tutti_cuda::Error::Ranks(error)) => {
                error.into()
            }
            tutti_bench::Error::Join(error) => error.into(),
            tutti_bench::Error::Output(error) => error.into(),
            tutti_bench::Error::Interrupted => Self::new(INTERRUPTED, error),
            _ if error.is_bad_request() => Self::usage(error),
            _ => Self::new(NEGATIVE, error),
        }
    }
}

/// This process's rank, if a launcher has started it, and otherwise 0.
pub fn launched_rank() -> usize {
    tutti_ccl::Placement::from_env().ok().flatten().map_or(0, |placement| placement.rank)
}

/// All ranks of a job have the same command line, so one speaks for them.
impl From<clap::Error> for Failure {
    fn from(error: clap::Error) -> Self {
        let rank = launched_rank();
        _ = (rank == 0).then(|| error.print());
        Self::silent(error.exit_code() as u8).said_once(rank)
    }
}

impl From<Failure> for std::io::Error {
    fn from(failure: Failure) -> Self {
        Self::other(failure.message.unwrap_or_default())
    }
}

impl From<tutti_join::Error> for Failure {
    fn from(error: tutti_join::Error) -> Self {
        match error {
            tutti_join::Error::Ranks(error) => error.into(),
            tutti_join::Error::Invalid(_) => Self::usage(error),
            _ => Self::new(NEGATIVE, error),
        }
    }
}

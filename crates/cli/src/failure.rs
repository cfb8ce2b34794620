//! Errors as messages and exit statuses.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

pub const NEGATIVE: u8 = 1;
pub const USAGE: u8 = 2;
pub const OUT_OF_TIME: u8 = 3;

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

    pub fn report(self) -> ExitCode {
        self.message.inspect(|message| tell(message));
        ExitCode::from(self.status)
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
            tutti_bench::Error::Output(error) => error.into(),
            _ if error.is_bad_request() => Self::usage(error),
            _ => Self::new(NEGATIVE, error),
        }
    }
}

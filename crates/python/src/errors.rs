//! The libraries' errors as the exceptions of `tutti_ccl._errors`.

use std::fmt::Display;

use pyo3::prelude::*;
use tutti_ccl::Error as Ranks;

mod class {
    pyo3::import_exception!(tutti_ccl._errors, Error);
    pyo3::import_exception!(tutti_ccl._errors, InvalidError);
    pyo3::import_exception!(tutti_ccl._errors, MismatchError);
    pyo3::import_exception!(tutti_ccl._errors, PeerError);
    pyo3::import_exception!(tutti_ccl._errors, ScheduleError);
    pyo3::import_exception!(tutti_ccl._errors, TimeoutError);
}

/// An error of one of the libraries.
pub trait Raise: Send {
    fn raise(self) -> PyErr;
}

pub fn invalid(problem: impl Display) -> PyErr {
    class::InvalidError::new_err(problem.to_string())
}

pub fn timeout(problem: impl Display) -> PyErr {
    class::TimeoutError::new_err(problem.to_string())
}

pub fn no_schedule(problem: impl Display) -> PyErr {
    class::ScheduleError::new_err(problem.to_string())
}

/// The variant that a name stands for.
pub fn named<T: strum::VariantArray + Display + Copy>(what: &str, name: &str) -> PyResult<T> {
    tutti_ccl::schedule::parse_name(what, name).map_err(invalid)
}

pub fn seconds(value: f64) -> PyResult<std::time::Duration> {
    std::time::Duration::try_from_secs_f64(value)
        .map_err(|_| invalid(format_args!("{value} is not a number of seconds")))
}

impl Raise for PyErr {
    fn raise(self) -> PyErr {
        self
    }
}

impl Raise for Ranks {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::Invalid(_) => invalid(message),
            Self::Mismatch { .. } => class::MismatchError::new_err(message),
            Self::Timeout { .. } => timeout(message),
            Self::PeerDied { rank }
            | Self::PeerLeft { rank }
            | Self::Unreachable { rank, .. }
            | Self::Aborted { rank, .. } => class::PeerError::new_err((message, rank)),
            _ => class::Error::new_err(message),
        }
    }
}

impl Raise for tutti_dynamic::Error {
    fn raise(self) -> PyErr {
        match self {
            Self::Ranks(error) => error.raise(),
            _ => class::Error::new_err(self.to_string()),
        }
    }
}

impl Raise for tutti_join::Error {
    fn raise(self) -> PyErr {
        match self {
            Self::Ranks(error) => error.raise(),
            Self::Invalid(problem) => invalid(problem),
            _ => class::Error::new_err(self.to_string()),
        }
    }
}

impl Raise for tutti_ccl::schedule::Error {
    fn raise(self) -> PyErr {
        match self {
            Self::Rejected(_) | Self::Faulty(_) => no_schedule(self),
            _ => invalid(self),
        }
    }
}

//! One measuring loop for Tutti and its peers. All back ends run on the same ranks, take turns, and
//! are checked against the same plain reference.

mod backend;
mod config;
mod data;
mod late;
mod measure;
mod report;
mod sizes;

pub use config::{Algo, Backend, Config, Memory};
pub use late::Late;
pub use measure::run;
pub use report::{CallTime, Environment, Format, LateRank, Printer, Report, Row};
pub use sizes::{parse_size, parse_sizes};

/// Why a benchmark could not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be met as it stands.
    #[error("{0}")]
    Usage(String),
    /// Tutti failed.
    #[error(transparent)]
    Tutti(#[from] tutti_ccl::Error),
    /// The GPU failed.
    #[error(transparent)]
    Gpu(#[from] tutti_cuda::Error),
    /// Another library failed.
    #[error(transparent)]
    Vendor(#[from] tutti_vendor::Error),
    /// The results could not be written.
    #[error("cannot write the results: {0}")]
    Output(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether the benchmark was asked for something that cannot be had, rather than failing at it.
    pub fn is_bad_request(&self) -> bool {
        use tutti_vendor::Error::{Unavailable, Unsupported};
        matches!(
            self,
            Self::Usage(_)
                | Self::Gpu(tutti_cuda::Error::Unavailable(_))
                | Self::Vendor(Unavailable(_) | Unsupported(_))
        )
    }
}

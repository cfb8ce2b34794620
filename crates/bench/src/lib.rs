//! One measuring loop for Tutti and its peers. All back ends run on the same ranks, take turns, and
//! are checked against the same plain reference. Their results can be stored, drawn and compared.

mod audience;
mod backend;
mod case;
mod compare;
mod config;
mod contestant;
mod data;
mod environment;
pub mod join;
mod late;
mod links;
mod measure;
mod page;
mod print;
mod results;
mod samples;
mod sizes;
mod sweep;
mod team;
mod timing;

pub use audience::{Audience, Report};
pub use case::{Case, Pattern};
pub use compare::Comparison;
pub use config::{Algo, Config};
pub use contestant::{Backend, Contestant, Memory};
pub use environment::{Environment, Place};
pub use late::Late;
pub use links::{LinkMatrix, LinkTest};
pub use measure::run;
pub use page::Page;
pub use print::Format;
pub use results::{CallTime, Document, LateRank, RankResult, Row};
pub use sizes::{Size, parse_size, parse_sizes, parse_sizes_with, parse_typed_sizes};
pub use sweep::{Operation, Sweep};
pub use timing::{Extent, Pace, Timing};

/// Why a benchmark could not run, or did not end well.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be met as it stands.
    #[error("{0}")]
    Usage(String),
    /// All was measured, but a library's results were wrong.
    #[error("{wrong} elements were wrong, the first in {first}")]
    Wrong {
        /// Over all ranks and checks.
        wrong: u64,
        /// The case, the rank and the element.
        first: String,
    },
    /// A rank was told to stop.
    #[error("interrupted; the results so far are kept")]
    Interrupted,
    /// Tutti failed.
    #[error(transparent)]
    Tutti(#[from] tutti_ccl::Error),
    /// The GPU failed.
    #[error(transparent)]
    Gpu(#[from] tutti_cuda::Error),
    /// A join failed.
    #[error(transparent)]
    Join(#[from] tutti_join::Error),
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

//! Joins and shuffles of Arrow tables whose rows are spread over the ranks of a communicator.
//!
//! ```
//! use std::sync::Arc;
//! use tutti_ccl::Communicator;
//! use tutti_join::arrow_array::{ArrayRef, Int64Array, RecordBatch};
//! use tutti_join::{How, Options, Table, join};
//!
//! let matches = Communicator::run_threads(2, |comm| {
//!     let multiples = |of: usize| {
//!         let own = (0..150).step_by(of).skip(comm.rank()).step_by(comm.size());
//!         let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(own));
//!         Table::from(RecordBatch::try_from_iter([("key", keys)]).unwrap())
//!     };
//!     let share = join(comm, multiples(3), multiples(5), &Options::on(["key"], How::Inner)).unwrap();
//!     Ok(share.rows())
//! });
//! assert_eq!(matches.unwrap().iter().sum::<usize>(), 10);
//! ```

mod buffer;
mod engine;
mod exchange;
pub mod files;
mod filter;
pub mod gpu;
mod hash_table;
mod hot;
mod join;
mod matcher;
mod options;
mod output;
mod partitioned;
mod plan;
mod rows;
mod schemas;
mod shuffle;
mod store;
mod summary;
mod table;
mod team;
mod terms;
mod text_keys;
mod waves;
mod widen;

pub use join::{Join, join};
pub use options::{Device, How, Options, Tuning};
pub use shuffle::{collect, distribute, shuffle_on};
pub use summary::{Phase, Summary};
pub use table::{Batches, Table};
pub use team::share;
pub use terms::installed_memory;
pub use text_keys::TextKeys;
pub use {arrow_array, arrow_schema};

/// Why a join or a shuffle has failed. Unless all ranks get [`Error::Invalid`], the communicator has failed too.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The tables or the options do not go together.
    #[error("{0}")]
    Invalid(String),
    /// An input could not be read or converted, or the output could not be taken.
    #[error(transparent)]
    Arrow(#[from] arrow_schema::ArrowError),
    /// There was no memory, or no room for spilling.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The GPU has failed, or has run out of memory.
    #[error(transparent)]
    Gpu(tutti_cuda::Error),
    /// Another rank has failed.
    #[error(transparent)]
    Ranks(#[from] tutti_ccl::Error),
}

/// The result of a join or a shuffle.
pub type Result<T> = std::result::Result<T, Error>;

impl From<tutti_cuda::Error> for Error {
    fn from(error: tutti_cuda::Error) -> Self {
        match error {
            tutti_cuda::Error::Ranks(error) => Self::Ranks(error),
            tutti_cuda::Error::Unavailable(why) => Self::Invalid(why),
            _ => Self::Gpu(error),
        }
    }
}

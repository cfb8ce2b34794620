//! Collective communication between processes and threads: fast, and right or an error.
//!
//! Every rank makes the same calls, in the same order, on its [`Communicator`]:
//!
//! ```
//! use tutti_ccl::{Communicator, Op};
//!
//! let sums = Communicator::run_threads(4, |comm| {
//!     let mut gradient = vec![comm.rank() as f32; 1000];
//!     comm.allreduce(&mut gradient, Op::Sum)?;
//!     Ok(gradient[0])
//! })?;
//! assert_eq!(sums, [6.0; 4]);
//! # Ok::<(), tutti_ccl::Error>(())
//! ```
//!
//! Ranks that are processes call [`Communicator::world`], and are started by `tutti run`, `mpirun`,
//! `srun` or `torchrun`.

mod call;
mod communicator;
mod engine;
mod error;
mod fork;
mod group;
mod interrupt;
mod late;
mod messages;
mod net;
pub mod offload;
mod protocol;
mod raw;
mod relay;
mod select;
mod settings;
mod shm;
mod start;
mod survey;
mod sync;
mod transport;

pub use communicator::{AbortHandle, Communicator, Request};
pub use error::{Error, Result};
pub use interrupt::set_interrupt_check;
pub use late::{LateRanks, Lateness};
pub use messages::{Direction, Message, Receipt};
pub use net::{JobId, TransportKind, open_mpi};
pub use raw::{RawBuffers, RawCall};
pub use select::Route;
pub use settings::{GpuTransport, Settings, SingleCopy};
pub use shm::{MAX_RANKS, SharedBuffer};
pub use start::{Launcher, Placement, Store};
pub use survey::Survey;
pub use tutti_kernels::{DType, Element, F8E4M3, F8E5M2, Isa, Op, bf16, f16, with_element};
pub use tutti_schedule as schedule;
pub use tutti_schedule::{Algorithm, Kind};

//! Calls whose buffers are described at run time: their type, and whether they lie on the host or on a GPU.
//! This is what the Python package, the PyTorch back end and the C library have in common.
//!
//! ```
//! use tutti_ccl::{Communicator, DType, Kind, Settings};
//! use tutti_dynamic::{Endpoint, Item, Operation, Region, Side};
//!
//! let endpoint = Endpoint::new(Communicator::threads(1, &Settings::default())?.remove(0));
//! let (input, mut output) = ([1i32, 2], [0i32; 2]);
//! let flat = |start: *const i32| Side::Flat(Region { address: start.expose_provenance() as u64, len: 2 });
//! let output_side = Some(flat(output.as_mut_ptr()));
//! let sum = Operation::new(Kind::Allreduce, Item::Number(DType::I32), flat(input.as_ptr()), output_side);
//! // SAFETY: both arrays outlive the call.
//! unsafe { endpoint.run(&sum) }?;
//! assert_eq!(output, input);
//! # Ok::<(), tutti_dynamic::Error>(())
//! ```

mod endpoint;
mod gpu;
mod item;
mod memory;
mod operation;
mod pending;
mod scatter;
mod slices;
mod transfer;

pub use endpoint::Endpoint;
pub use gpu::OnGpu;
pub use item::Item;
pub use memory::SharedMemory;
pub use operation::{Operation, Region, Shares, Side};
pub use pending::{Keep, Pending};
pub use transfer::{Arrived, Transfer};
pub use tutti_cuda::{Error, Result};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Fails the communicator, because the peers would wait for this rank. Returns the error to report.
#[cold]
fn fail(comm: &tutti_ccl::Communicator, error: Error) -> Error {
    error.spread(tutti_ccl::offload::Offload(comm))
}

/// A panic has failed the communicator, which then refuses whatever the lock guards.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

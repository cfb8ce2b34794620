//! Shared memory, and the executor for groups on one host.

mod buffer;
pub(crate) mod channel;
mod executor;
mod layout;
mod loan;
mod memory;
mod script;
mod waiting;

pub(crate) use buffer::Heap;
pub use buffer::SharedBuffer;
pub(crate) use executor::Executor;
pub use layout::MAX_RANKS;
pub(crate) use layout::{Layout, STAGE_BYTES, Status, Visitor};
pub(crate) use loan::{Loan, PeerMappings, read_process_memory};
pub(crate) use memory::{Extent, JobMemory, Mapping};
pub(crate) use script::{INLINE_BYTES, Script};
pub(crate) use waiting::{Awaited, NAP, Patience, YIELDING};

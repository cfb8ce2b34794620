//! The shared-memory transport.

mod buffer;
mod channel;
mod exchange;
mod group;
mod layout;
mod loan;
mod mailbox;
mod memory;
mod waiting;

pub use buffer::SharedBuffer;
pub(crate) use exchange::{Direction, Message, Ticket};
pub(crate) use group::{Abilities, Group, Member};
pub use layout::MAX_RANKS;
pub(crate) use layout::{Layout, STAGE_BYTES, Visitor};
pub(crate) use loan::{Loan, PeerMappings, read_process_memory};
pub(crate) use mailbox::Mailbox;
pub(crate) use memory::{Extent, JobMemory};

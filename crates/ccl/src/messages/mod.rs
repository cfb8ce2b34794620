//! Tagged messages between two ranks, over any transport.

mod exchange;
mod mailbox;

pub(crate) use exchange::Ticket;
pub use exchange::{Direction, Message, Receipt};
pub(crate) use mailbox::Mailbox;

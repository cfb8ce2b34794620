//! Tagged messages between two ranks, over any transport.

mod exchange;
mod mailbox;

pub(crate) use exchange::{Direction, Message, Ticket};
pub(crate) use mailbox::Mailbox;

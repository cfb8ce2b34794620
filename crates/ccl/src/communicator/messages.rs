//! Tagged messages between two ranks.

use super::{Communicator, Request};
use crate::messages::{Direction, Message};
use crate::{Element, Result};

fn message<T: Element>(direction: Direction, buffer: *mut [T], peer: usize, tag: u32) -> Message {
    Message {
        direction,
        peer,
        tag: tag.into(),
        dtype: T::DTYPE,
        buffer: buffer.cast(),
        bytes: buffer.len() * size_of::<T>(),
    }
}

fn outgoing<T: Element>(data: &[T], to: usize, tag: u32) -> Message {
    message(Direction::Out, std::ptr::from_ref(data).cast_mut(), to, tag)
}

/// # Messages
///
/// Messages from one rank with one tag arrive in the order of sending. They are independent of
/// collective calls, and do not wait for those in the background.
impl Communicator {
    /// Sends `data` to rank `to`, and returns when `data` may be changed again.
    ///
    /// A large send waits for its receive. If ranks wait for each other in a cycle of blocking calls on
    /// this communicator, as when all of a ring send before they receive, the receiver keeps the message in
    /// its own memory. [`sendrecv`](Self::sendrecv) does without that copy.
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        // SAFETY: `data` is borrowed for the call, and a send only reads it.
        unsafe { self.mailbox.transfer([outgoing(data, to, tag)]) }.map(drop)
    }

    /// Receives the next message from rank `from` with this tag, and returns its number of elements.
    /// A message of another type, or a longer one than `buffer`, is an error.
    pub fn recv<T: Element>(&self, buffer: &mut [T], from: usize, tag: u32) -> Result<usize> {
        // SAFETY: `buffer` is borrowed for the call.
        let [receipt] = unsafe { self.mailbox.transfer([message(Direction::In, buffer, from, tag)]) }?;
        Ok(receipt.bytes / size_of::<T>())
    }

    /// A [`recv`](Self::recv) from whichever other rank sends first. Returns that rank, and the number of elements.
    pub fn recv_any<T: Element>(&self, buffer: &mut [T], tag: u32) -> Result<(usize, usize)> {
        // SAFETY: `buffer` is borrowed for the call.
        let [receipt] =
            unsafe { self.mailbox.transfer([message(Direction::In, buffer, Message::ANY_RANK, tag)]) }?;
        Ok((receipt.peer, receipt.bytes / size_of::<T>()))
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at the same time.
    pub fn sendrecv<T: Element>(
        &self,
        data: &[T],
        to: usize,
        buffer: &mut [T],
        from: usize,
        tag: u32,
    ) -> Result<usize> {
        let both = [outgoing(data, to, tag), message(Direction::In, buffer, from, tag)];
        // SAFETY: both are borrowed for the call, and a send only reads its buffer.
        let [_, receipt] = unsafe { self.mailbox.transfer(both) }?;
        Ok(receipt.bytes / size_of::<T>())
    }

    /// Starts a [`send`](Self::send) that goes on in the background. The request gives `data` back.
    pub fn isend<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        data: B,
        to: usize,
        tag: u32,
    ) -> Request<B> {
        // SAFETY: the message's buffer is a borrow of the value that the request owns.
        unsafe {
            Request::message(&self.mailbox, data, |data| outgoing((*data).as_ref(), to, tag), |data, _| data)
        }
    }

    /// Starts a [`recv`](Self::recv) that goes on in the background. The request gives `buffer`
    /// back, with the number of elements received.
    pub fn irecv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        from: usize,
        tag: u32,
    ) -> Request<(B, usize)> {
        let describe = |buffer: &mut B| message(Direction::In, buffer.as_mut(), from, tag);
        // SAFETY: the message's buffer is a borrow of the value that the request owns.
        unsafe {
            Request::message(&self.mailbox, buffer, describe, |buffer, receipt| {
                (buffer, receipt.bytes / size_of::<T>())
            })
        }
    }
}

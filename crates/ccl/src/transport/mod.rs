//! Transports carry messages from rank to rank, in order and without ever waiting.
//!
//! A group has one set of them for its collectives and one for its tagged messages, so each stream
//! has a single reader and nothing needs buffering. tests/ccl/transports.rs holds all to one suite.

mod batched;
mod channels;
mod mpi;
mod tcp;
mod ucx;

use std::os::fd::RawFd;

use bytemuck::{Pod, Zeroable};
use rustix::event::PollFlags;

use crate::Result;
use crate::group::Group;
use crate::net::Carrier;
use crate::shm::Visitor;
use batched::Batched;
use channels::Channels;

/// What comes before each message.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub bytes: usize,
    /// For the layer above.
    pub words: [u64; 4],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    Idle,
    Moved,
    Done,
}

/// What to sleep on until a transport may have something to do.
#[derive(Default)]
pub(crate) struct Wakers {
    pub sockets: Vec<(RawFd, PollFlags)>,
    /// Whether something is awaited that can only be found by looking.
    pub must_poll: bool,
}

/// There is one send and one receive at a time for each peer. Each is repeated, with the same
/// arguments, until it is done or the transport is cancelled.
pub(crate) trait Transport: Send {
    /// A send that is done has let go of its payload, but may need a [`flush`](Self::flush) to arrive.
    ///
    /// # Safety
    /// The payload must be valid for `envelope.bytes`, and unchanged, for as long as the send lasts.
    unsafe fn send(
        &mut self,
        group: &Group,
        peer: usize,
        envelope: &Envelope,
        payload: *const u8,
    ) -> Result<Progress>;

    fn flush(&mut self, group: &Group, peer: usize) -> Result<Progress>;

    /// Whether a [`peek`](Self::peek) is worth it. Unlike that, this is no error if the peer has hung up.
    fn may_have_mail(&mut self, _group: &Group, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// The envelope of the next message, which stays the next until it has been received.
    fn peek(&mut self, group: &Group, peer: usize) -> Result<Option<Envelope>>;

    /// Receives the payload of the message that [`peek`](Self::peek) has shown.
    ///
    /// # Safety
    /// `to` must be valid for its bytes, and left alone, for as long as the receive lasts.
    unsafe fn receive(&mut self, group: &Group, peer: usize, to: *mut u8) -> Result<Progress>;

    /// Adds what the operations since the last call have been held up by.
    fn add_wakers(&mut self, wakers: &mut Wakers);

    /// Ends all operations, after the group has failed. Returns false if some may yet use their buffers.
    fn cancel(&mut self, group: &Group) -> bool;
}

/// Shared memory for the ranks of this host, and the job's network for the rest.
pub(crate) struct Router {
    channels: Channels,
    network: Option<Box<dyn Transport>>,
}

impl Router {
    pub fn new(group: &Group, user: Visitor) -> Self {
        let network = group.team.as_ref().map(|team| -> Box<dyn Transport> {
            match team.carrier() {
                Carrier::Tcp => Box::new(Batched::new(tcp::Tcp::new(user))),
                Carrier::Mpi(mpi) => Box::new(Batched::new(mpi::MpiWire::new(mpi, user))),
                Carrier::Ucx(_) => Box::new(Batched::new(ucx::UcxWire::new(user))),
            }
        });
        Self { channels: Channels::new(group, user), network }
    }

    #[inline]
    pub fn to(&mut self, group: &Group, peer: usize) -> &mut dyn Transport {
        match &mut self.network {
            Some(network) if group.seat_of(peer).is_none() => &mut **network,
            _ => &mut self.channels,
        }
    }

    pub fn wakers(&mut self) -> Wakers {
        let mut wakers = Wakers::default();
        self.channels.add_wakers(&mut wakers);
        self.network.iter_mut().for_each(|network| network.add_wakers(&mut wakers));
        wakers
    }

    /// See [`Transport::cancel`].
    pub fn cancel(&mut self, group: &Group) -> bool {
        self.channels.cancel(group) & self.network.as_mut().is_none_or(|network| network.cancel(group))
    }
}

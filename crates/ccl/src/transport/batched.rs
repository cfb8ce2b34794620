//! Messages over a network. Envelopes and small payloads are gathered into batches, so that many
//! cost one system call; a large payload follows its batch straight from the caller's buffer.

use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use rustc_hash::FxHashMap;

use super::{Envelope, Progress, Transport, Wakers};
use crate::Result;
use crate::group::Group;

/// MPI and UCX show no progress within a message, so a long payload goes in pieces of this size.
/// Otherwise a busy rank would take itself for stalled.
pub(super) const MAX_MESSAGE: usize = 4 << 20;

/// The outcome of a read or a write.
#[derive(Clone, Copy)]
pub(super) enum Io {
    Bytes(usize),

    Blocked,
}

/// Bytes to and from each peer. It may keep the boundaries of writes or not. A call that returns
/// no bytes is repeated with the same first buffer, which it may go on using until then.
pub(super) trait Wire: Send {
    /// The largest payload that is worth copying into a batch.
    const INLINE: usize;

    /// False if a read would find nothing, or only the end of the connection.
    fn may_be_readable(&mut self, _group: &Group, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Writes some of the buffers, in order. The first is not empty.
    unsafe fn write(&mut self, group: &Group, peer: usize, buffers: [*const [u8]; 2]) -> Result<Io>;
    unsafe fn read(&mut self, group: &Group, peer: usize, buffer: *mut [u8]) -> Result<Io>;
    fn add_wakers(&mut self, wakers: &mut Wakers);
    /// Ends all reads and writes, at once if the group has `failed`. Returns false if some may yet use their buffers.
    fn close(&mut self, failed: bool) -> bool;
}

#[derive(Default)]
struct Peer {
    batch: Vec<u8>,
    /// How much of the batch is written, once its writing has begun.
    batch_written: Option<usize>,
    /// How much of a large payload is written, once its envelope is in the batch.
    payload_written: Option<usize>,
    inbox: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// The message that was shown, and how much of it has been received.
    arriving: Option<(Envelope, usize)>,
}

pub(super) struct Batched<W: Wire> {
    wire: W,
    peers: FxHashMap<usize, Peer>,
    birthplace: crate::fork::Birthplace,
}

impl<W: Wire> Batched<W> {
    const BATCH: usize = W::INLINE + 1024;

    pub fn new(wire: W) -> Self {
        Self { wire, peers: FxHashMap::default(), birthplace: crate::fork::Birthplace::here() }
    }

    /// Writes the batch, and then the rest of a large payload if one is given.
    unsafe fn write(&mut self, group: &Group, rank: usize, payload: *const [u8]) -> Result<Progress> {
        let peer = self.peers.entry(rank).or_default();
        let mut progress = Progress::Idle;
        loop {
            let batch = &peer.batch[peer.batch_written.unwrap_or(0)..];
            let done = peer.payload_written.unwrap_or(0).min(payload.len());
            let rest = slice_from_raw_parts(payload.cast::<u8>().wrapping_add(done), payload.len() - done);
            let buffers = match (batch.is_empty(), rest.is_empty()) {
                (true, true) => return Ok(Progress::Done),
                (true, false) => [rest, &raw const *batch],
                (false, _) => [&raw const *batch, rest],
            };
            // SAFETY: the batch does not change while `batch_written` is set; the payload is the caller's promise.
            let outcome = unsafe { self.wire.write(group, rank, buffers) }?;
            let written = if let Io::Bytes(written) = outcome { written } else { 0 };
            let of_batch = written.min(batch.len());
            peer.payload_written = peer.payload_written.map(|done| done + written - of_batch);
            peer.batch_written = (of_batch < batch.len()).then(|| peer.batch_written.unwrap_or(0) + of_batch);
            if peer.batch_written.is_none() {
                peer.batch.clear();
            }
            match outcome {
                Io::Bytes(_) => progress = Progress::Moved,

                Io::Blocked => return Ok(progress),
            }
        }
    }

    fn close(&mut self, failed: bool) -> bool {
        let released = self.wire.close(failed);
        if !released {
            std::mem::forget(std::mem::take(&mut self.peers));
        }
        released
    }
}

impl<W: Wire> Transport for Batched<W> {
    unsafe fn send(
        &mut self,
        group: &Group,
        rank: usize,
        envelope: &Envelope,
        payload: *const u8,
    ) -> Result<Progress> {
        let inline = if envelope.bytes <= W::INLINE { envelope.bytes } else { 0 };
        let mut peer = self.peers.entry(rank).or_default();
        if peer.payload_written.is_none() {
            if peer.batch_written.is_some() || peer.batch.len() + size_of::<Envelope>() + inline > Self::BATCH
            {
                let flushed = self.flush(group, rank)?;
                if flushed != Progress::Done {
                    return Ok(flushed);
                }
                peer = self.peers.entry(rank).or_default();
            }
            peer.batch.extend_from_slice(bytemuck::bytes_of(envelope));
            if inline == envelope.bytes {
                // SAFETY: the caller's promise.
                peer.batch.extend_from_slice(unsafe { std::slice::from_raw_parts(payload, inline) });
                return Ok(Progress::Done);
            }
            peer.payload_written = Some(0);
        }
        // SAFETY: the caller's promise.
        let progress = unsafe { self.write(group, rank, slice_from_raw_parts(payload, envelope.bytes)) }?;
        if progress == Progress::Done {
            self.peers.entry(rank).or_default().payload_written = None;
        }
        Ok(progress)
    }

    fn flush(&mut self, group: &Group, rank: usize) -> Result<Progress> {
        // SAFETY: there is no payload.
        unsafe { self.write(group, rank, &[]) }
    }

    fn may_have_mail(&mut self, group: &Group, rank: usize) -> Result<bool> {
        let has_begun =
            self.peers.get(&rank).is_some_and(|peer| peer.arriving.is_some() || !peer.unread.is_empty());
        Ok(has_begun || self.wire.may_be_readable(group, rank)?)
    }

    fn peek(&mut self, group: &Group, rank: usize) -> Result<Option<Envelope>> {
        let peer = self.peers.entry(rank).or_default();
        while peer.arriving.is_none() {
            if let Some(bytes) = peer.inbox[peer.unread.clone()].get(..size_of::<Envelope>()) {
                peer.arriving = Some((bytemuck::pod_read_unaligned(bytes), 0));
                peer.unread.start += size_of::<Envelope>();
                break;
            }
            peer.inbox.resize(Self::BATCH, 0);
            peer.inbox.copy_within(peer.unread.clone(), 0);
            peer.unread = 0..peer.unread.len();
            // SAFETY: the inbox stays where it is, and this part of it is not used until the read has ended.
            match unsafe { self.wire.read(group, rank, &raw mut peer.inbox[peer.unread.end..]) }? {
                Io::Bytes(read) => peer.unread.end += read,
                Io::Blocked => break,
            }
        }
        Ok(peer.arriving.map(|(envelope, _)| envelope))
    }

    unsafe fn receive(&mut self, group: &Group, rank: usize, to: *mut u8) -> Result<Progress> {
        let peer = self.peers.entry(rank).or_default();
        let Some((Envelope { bytes, .. }, received)) = &mut peer.arriving else { return Ok(Progress::Idle) };
        let buffered = peer.unread.len().min(*bytes - *received);
        // SAFETY: `to` has room for the whole message.
        unsafe {
            to.add(*received).copy_from_nonoverlapping(peer.inbox[peer.unread.clone()].as_ptr(), buffered)
        };
        peer.unread.start += buffered;
        *received += buffered;
        let mut progress = if buffered > 0 { Progress::Moved } else { Progress::Idle };
        if received < bytes {
            // SAFETY: as above.
            match unsafe {
                self.wire.read(group, rank, slice_from_raw_parts_mut(to.add(*received), *bytes - *received))
            }? {
                Io::Bytes(read) => (*received, progress) = (*received + read, Progress::Moved),

                Io::Blocked => {}
            }
        }
        Ok(peer
            .arriving
            .take_if(|(envelope, received)| *received == envelope.bytes)
            .map_or(progress, |_| Progress::Done))
    }

    fn add_wakers(&mut self, wakers: &mut Wakers) {
        self.wire.add_wakers(wakers);
    }

    fn cancel(&mut self, _: &Group) -> bool {
        self.close(true)
    }
}

impl<W: Wire> Drop for Batched<W> {
    fn drop(&mut self) {
        if self.birthplace.is_here() {
            self.close(false);
        }
    }
}

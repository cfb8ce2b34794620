//! The transport within a host. A small message is copied through a ring of cells. A large one is
//! lent, and the receiver copies it straight from the sender's buffer.

use tutti_kernels::{OneWayWriter, copy, prefetch, prefetch_for_write};

use super::{Envelope, Progress, Transport, Wakers};
use crate::group::Group;
use crate::protocol::ring::{Reader, Writer};
use crate::select::{lending_pays, stores_for};
use crate::shm::channel::{CELLS, Label};
use crate::shm::{Loan, PeerMappings, Visitor, read_process_memory};
use crate::{Result, SingleCopy};

#[derive(Default)]
struct Peer {
    writer: Writer,
    cell_writer: OneWayWriter,
    /// How much of the current send is in cells, and the position of its loan if it has one.
    sent: usize,
    lent_at: Option<u64>,
    reader: Reader,
    received: usize,
}

pub(super) struct Channels {
    user: Visitor,
    /// By seat.
    peers: Vec<Peer>,
    mappings: PeerMappings,
    held_up: bool,
}

fn seat_of(group: &Group, peer: usize) -> usize {
    group.seat_of(peer).expect("the router sends only members here")
}

fn loan_for(group: &Group, payload: *const u8, bytes: usize) -> Option<Loan> {
    let always = group.one_process || group.settings.single_copy == SingleCopy::Always;
    let as_ordinary = group.abilities().single_copy && (always || lending_pays(bytes, true));
    let loan = lending_pays(bytes, false).then(|| group.heap.loan(payload.cast_mut()));
    loan.filter(|loan| loan.position != 0 || as_ordinary)
}

impl Channels {
    pub fn new(group: &Group, user: Visitor) -> Self {
        let peers = group.members.iter().map(|_| Peer::default()).collect();
        Self { user, peers, mappings: PeerMappings::default(), held_up: false }
    }

    fn label(&mut self, group: &Group, from: usize) -> Option<Label> {
        let (channel, reader) = (group.layout.channel(self.user, from, group.seat), &self.peers[from].reader);
        let cell = reader.next_cell(CELLS);
        prefetch(channel.data(cell, 0).wrapping_add(64));
        let filled = reader.is_filled(channel.stamp(cell));
        self.held_up |= !filled;
        // SAFETY: a filled cell is this side's until it is released.
        filled.then(|| unsafe { channel.label(cell).read() })
    }

    /// Copies from a lent buffer, unless the group has failed and its owner may have taken it back.
    ///
    /// # Safety
    /// `to` must be valid for writing `bytes`, and the loan be of so many.
    unsafe fn fetch(
        &mut self,
        group: &Group,
        from: usize,
        loan: Loan,
        to: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let (alarm, visit) =
            (&group.layout.notice().alarm, &group.status(group.seat).visits[self.user as usize]);
        let frame = if self.user == Visitor::Collective { group.next_frame() } else { u64::MAX };
        self.mappings.trim();
        let source = match group.one_process || from == group.seat {
            true => std::ptr::with_exposed_provenance_mut(loan.address),
            false => self.mappings.address(&group.heap.memory, &loan)?,
        };
        visit.begin();
        let mut outcome = Ok(());
        if alarm.admits(frame) {
            // SAFETY: the owner keeps the buffer valid while an admitted visit is under way.
            unsafe {
                if source.is_null() {
                    outcome = read_process_memory(group.members[from].pid, loan.address, to, bytes);
                } else {
                    copy(source, to, bytes, stores_for(2 * bytes, group.members.len()));
                }
            }
        }
        let trusted = alarm.admits(frame);
        visit.end();
        if trusted {
            outcome.map_err(|error| group.explain(group.members[from].rank, error))
        } else {
            group.check(frame)
        }
    }
}

impl Transport for Channels {
    unsafe fn send(
        &mut self,
        group: &Group,
        peer: usize,
        envelope: &Envelope,
        payload: *const u8,
    ) -> Result<Progress> {
        let (to, bytes) = (seat_of(group, peer), envelope.bytes);
        let (peer, channel) = (&mut self.peers[to], group.layout.channel(self.user, group.seat, to));
        let mut progress = Progress::Idle;
        while progress != Progress::Done
            && peer.lent_at.is_none()
            && let Some(cell) = peer.writer.next_cell(channel.receipt(), CELLS)
        {
            let loan = if peer.sent == 0 { loan_for(group, payload, bytes) } else { None };
            let len = channel.capacity().min(bytes - peer.sent);
            // SAFETY: the cell is free and has room for `len` bytes or a loan; the payload is the caller's promise.
            unsafe {
                match loan {
                    Some(loan) => channel.data(cell, size_of::<Loan>()).cast::<Loan>().write(loan),
                    None => peer.cell_writer.copy(payload.add(peer.sent), channel.data(cell, len), len),
                }
                channel.label(cell).write(Label { envelope: *envelope, lent: loan.is_some() });
            }
            peer.lent_at = loan.and(Some(peer.writer.publish(channel.stamp(cell))));
            peer.sent += len;
            progress = if loan.is_none() && peer.sent == bytes { Progress::Done } else { Progress::Moved };
        }
        if progress != Progress::Idle {
            group.layout.desk(to).mail.ring();
        }
        if peer.lent_at.take_if(|position| peer.writer.is_released(channel.receipt(), *position)).is_some() {
            progress = Progress::Done;
        }
        if progress == Progress::Done {
            peer.sent = 0;
            // The next message is likely to be like this one, and will find its lines ready.
            if let Some(next) =
                peer.writer.next_cell(channel.receipt(), CELLS).filter(|_| (128..4096).contains(&bytes))
            {
                let data = channel.data(next, bytes);
                (0..bytes.min(channel.capacity()))
                    .step_by(64)
                    .for_each(|at| prefetch_for_write(data.wrapping_add(at)));
            }
        }
        self.held_up |= progress != Progress::Done;
        Ok(progress)
    }

    fn flush(&mut self, _: &Group, _: usize) -> Result<Progress> {
        Ok(Progress::Done)
    }

    fn peek(&mut self, group: &Group, peer: usize) -> Result<Option<Envelope>> {
        Ok(self.label(group, seat_of(group, peer)).map(|label| label.envelope))
    }

    unsafe fn receive(&mut self, group: &Group, peer: usize, to: *mut u8) -> Result<Progress> {
        let from = seat_of(group, peer);
        let channel = group.layout.channel(self.user, from, group.seat);
        let mut progress = Progress::Idle;
        // Not more than a channelful, so that sends get their turn.
        for _ in 0..CELLS {
            let Some(Label { envelope: Envelope { bytes, .. }, lent }) = self.label(group, from) else {
                break;
            };
            let (cell, received) = (self.peers[from].reader.next_cell(CELLS), self.peers[from].received);
            let len = if lent { bytes } else { channel.capacity().min(bytes - received) };
            // SAFETY: `to` has room for the whole message, and the cell holds what its label says.
            unsafe {
                if lent {
                    self.fetch(
                        group,
                        from,
                        channel.data(cell, size_of::<Loan>()).cast::<Loan>().read(),
                        to,
                        len,
                    )?;
                } else {
                    copy(
                        channel.data(cell, len),
                        to.add(received),
                        len,
                        stores_for(2 * bytes, group.members.len()),
                    );
                }
            }
            let peer = &mut self.peers[from];
            peer.reader.release(channel.receipt());
            group.layout.desk(from).mail.ring();
            if received + len == bytes {
                peer.received = 0;
                return Ok(Progress::Done);
            }
            (peer.received, progress) = (received + len, Progress::Moved);
        }
        Ok(progress)
    }

    fn add_wakers(&mut self, wakers: &mut Wakers) {
        wakers.must_poll |= std::mem::take(&mut self.held_up);
    }

    fn cancel(&mut self, group: &Group) -> bool {
        if self.peers.iter_mut().filter_map(|peer| peer.lent_at.take()).count() > 0 {
            group.take_back(self.user, None);
        }
        true
    }
}

//! Moves and matches tagged messages, without ever waiting.
//!
//! A small message is copied through the channel's cells. A large one is lent, and the receiver
//! copies it straight from the sender's buffer. A message is kept in the receiver's own memory only
//! if it blocks one with another tag, or if the ranks would otherwise wait for each other forever.

use std::any::Any;
use std::collections::VecDeque;

use strum::Display;
use tutti_kernels::{DType, OneWayWriter, Stores, copy, prefetch, prefetch_for_write};

use super::channel::{CELLS, Envelope};
use super::group::Group;
use super::layout::Visitor;
use super::loan::{Loan, PeerMappings, read_process_memory};
use crate::protocol::ring::{Reader, Writer};
use crate::select::{lending_pays, stores_for};
use crate::{Error, Result, SingleCopy};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub(crate) enum Direction {
    #[strum(to_string = "send")]
    Out,
    #[strum(to_string = "recv")]
    In,
}

/// A send or a receive, as the caller describes it.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub direction: Direction,
    pub peer: usize,
    pub tag: u32,
    pub dtype: DType,
    pub buffer: *mut u8,
    pub bytes: usize,
}

// SAFETY: the pointer is used only under the mailbox's lock, while its owner has lent the buffer.
unsafe impl Send for Message {}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

/// The buffer of a non-blocking operation, which must outlive it whatever the caller does.
pub(crate) type Keep = Option<Box<dyn Any + Send>>;

struct Operation {
    ticket: Ticket,
    message: Message,
    stage: Stage,
    keep: Keep,
    /// Whether nobody will ask for the outcome.
    abandoned: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// A send with this many bytes in cells, or a receive without a message.
    Open(usize),
    /// A send whose loan is in the cell at this position.
    Lent(u64),
    /// A receive whose message is arriving.
    Matched,
    /// Finished, with this many bytes.
    Done(usize),
}

enum Destination {
    Receive(Ticket, Message),
    Kept(Vec<u8>, Message),
}

#[derive(Default)]
struct Peer {
    writer: Writer,
    cell_writer: OneWayWriter,
    reader: Reader,
    /// The last round of progress in which a send found the channel full. Later sends must not pass it.
    blocked_in_round: u64,
    /// The message that is arriving, and how many of its bytes have.
    arriving: Option<(Destination, usize)>,
    /// Whole messages that no receive has asked for yet.
    kept: VecDeque<(Envelope, Vec<u8>)>,
}

pub(super) struct Exchange {
    peers: Vec<Peer>,
    /// In the order of posting.
    operations: Vec<Operation>,
    tickets: u64,
    round: u64,
    mappings: PeerMappings,
}

impl Destination {
    fn message(&self) -> Message {
        let (Self::Receive(_, message) | Self::Kept(_, message)) = self;
        *message
    }
}

impl Operation {
    fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done(_))
    }

    fn is_open_receive(&self, peer: usize) -> bool {
        self.message.direction == Direction::In && self.message.peer == peer && self.stage == Stage::Open(0)
    }
}

impl Exchange {
    pub fn new(ranks: usize) -> Self {
        let peers = std::iter::repeat_with(Peer::default).take(ranks).collect();
        Self { peers, operations: Vec::new(), tickets: 0, round: 0, mappings: PeerMappings::default() }
    }

    /// # Safety
    /// The buffer must stay valid, and be left alone, until the operation is collected or cancelled.
    pub unsafe fn post(&mut self, message: Message, keep: Keep) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.operations.push(Operation { ticket, message, stage: Stage::Open(0), keep, abandoned: false });
        ticket
    }

    fn index_of(&self, ticket: Ticket) -> usize {
        let found = self.operations.binary_search_by_key(&ticket.0, |operation| operation.ticket.0);
        found.expect("an operation stays until its ticket is used up")
    }

    /// The message of an operation that is not done.
    pub fn unfinished(&self, ticket: Ticket) -> Option<Message> {
        let operation = &self.operations[self.index_of(ticket)];
        (!operation.is_done()).then_some(operation.message)
    }

    pub fn is_busy(&self) -> bool {
        !self.operations.iter().all(Operation::is_done)
    }

    /// The peers of the operations that are not done.
    pub fn awaited_peers(&self) -> std::collections::BTreeSet<usize> {
        self.operations
            .iter()
            .filter(|operation| !operation.is_done())
            .map(|operation| operation.message.peer)
            .collect()
    }

    /// Uses up a ticket, and returns the bytes that were moved. An unfinished operation is cancelled,
    /// which only a failed group can bear.
    pub fn collect(&mut self, ticket: Ticket) -> (usize, Keep) {
        let operation = self.operations.remove(self.index_of(ticket));
        if operation.stage == Stage::Matched {
            self.peers[operation.message.peer].arriving = None;
        }
        (if let Stage::Done(bytes) = operation.stage { bytes } else { 0 }, operation.keep)
    }

    pub fn abandon(&mut self, ticket: Ticket) {
        let index = self.index_of(ticket);
        self.operations[index].abandoned = true;
    }

    /// The buffers of abandoned operations that are done, to be dropped outside the lock.
    pub fn sweep(&mut self) -> Vec<Keep> {
        let finished = self.operations.extract_if(.., |operation| operation.abandoned && operation.is_done());
        finished.map(|operation| operation.keep).collect()
    }

    /// Does a round of whatever can be done at once, and says whether there was anything.
    pub fn progress(&mut self, group: &Group) -> Result<bool> {
        let mut moved = self.progress_sends(group);
        for index in 0..self.operations.len() {
            let Operation { message, .. } = self.operations[index];
            if message.direction == Direction::In {
                moved |= self.take_kept(index)?;
                // Not more than a channelful, so that sends get their turn.
                for _ in 0..CELLS {
                    if self.operations[index].is_done() || !self.receive_cell(group, message.peer)? {
                        break;
                    }
                    moved = true;
                    self.take_kept(index)?;
                }
            }
        }
        Ok(moved)
    }

    pub fn progress_sends(&mut self, group: &Group) -> bool {
        self.round += 1;
        let mut moved = false;
        for index in 0..self.operations.len() {
            if self.operations[index].message.direction == Direction::Out {
                moved |= self.send(group, index);
            }
        }
        moved
    }

    fn send(&mut self, group: &Group, index: usize) -> bool {
        let operation = &mut self.operations[index];
        let Message { peer: to, tag, dtype, buffer, bytes, .. } = operation.message;
        let (peer, channel) = (&mut self.peers[to], group.layout.channel(group.rank, to));
        let before = operation.stage;
        while let Stage::Open(sent) = operation.stage {
            let free_cell = peer.writer.next_cell(channel.receipt(), CELLS);
            let Some(cell) = free_cell.filter(|_| peer.blocked_in_round != self.round) else {
                peer.blocked_in_round = self.round;
                break;
            };
            let loan = (sent == 0 && lending_pays(bytes, false)).then(|| group.loans([buffer])[0]);
            let always = group.one_process || group.settings.single_copy == SingleCopy::Always;
            let loan = loan.filter(|loan| {
                loan.position != 0 || group.abilities().single_copy && (always || lending_pays(bytes, true))
            });
            let len = channel.capacity().min(bytes - sent);
            // SAFETY: the cell is free and has room for `len` bytes or a loan; `post` vouches for the buffer.
            unsafe {
                match loan {
                    Some(loan) => channel.data(cell, size_of::<Loan>()).cast::<Loan>().write(loan),
                    None => peer.cell_writer.copy(buffer.add(sent), channel.data(cell, len), len),
                }
                channel.envelope(cell).write(Envelope { bytes, tag, dtype, lent: loan.is_some() });
            }
            let position = peer.writer.publish(channel.stamp(cell));
            operation.stage = match loan {
                Some(_) => Stage::Lent(position),
                None if sent + len == bytes => Stage::Done(bytes),
                None => Stage::Open(sent + len),
            };
        }
        if operation.stage != before {
            group.layout.desk(to).mail.ring();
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
        if let Stage::Lent(position) = operation.stage
            && peer.writer.is_released(channel.receipt(), position)
        {
            operation.stage = Stage::Done(bytes);
        }
        operation.stage != before
    }

    /// Gives an open receive the oldest kept message with its tag, unless an earlier receive wants it.
    fn take_kept(&mut self, index: usize) -> Result<bool> {
        let message = self.operations[index].message;
        let kept = &mut self.peers[message.peer].kept;
        let Some(position) = kept.iter().position(|(envelope, _)| envelope.tag == message.tag) else {
            return Ok(false);
        };
        let wants =
            |other: &Operation| other.is_open_receive(message.peer) && other.message.tag == message.tag;
        if self.operations.iter().position(wants) != Some(index) {
            return Ok(false);
        }
        let (envelope, data) = kept.remove(position).expect("it was just found");
        check_fit(&envelope, &message)?;
        // SAFETY: the message fits the buffer, for which `post` vouches.
        unsafe { copy(data.as_ptr(), message.buffer, data.len(), Stores::Cached) };
        self.operations[index].stage = Stage::Done(data.len());
        Ok(true)
    }

    pub fn has_mail_from(&self, group: &Group, from: usize) -> bool {
        let reader = &self.peers[from].reader;
        reader.is_filled(group.layout.channel(from, group.rank).stamp(reader.next_cell(CELLS)))
    }

    /// What a peer's half-arrived message is, as a receive of it would describe it.
    pub fn arriving_from(&self, peer: usize) -> Option<Message> {
        self.peers[peer].arriving.as_ref().map(|(destination, _)| destination.message())
    }

    /// Takes the next cell from a peer, if there is one.
    pub fn receive_cell(&mut self, group: &Group, from: usize) -> Result<bool> {
        let channel = group.layout.channel(from, group.rank);
        let cell = self.peers[from].reader.next_cell(CELLS);
        prefetch(channel.data(cell, 0).wrapping_add(64));
        if !self.has_mail_from(group, from) {
            return Ok(false);
        }
        // SAFETY: the cell is filled, and this side's until it is released.
        let envelope = unsafe { channel.envelope(cell).read() };
        let (destination, arrived) = match self.peers[from].arriving.take() {
            Some(arriving) => arriving,
            None => (self.destination(from, &envelope)?, 0),
        };
        let len =
            if envelope.lent { envelope.bytes } else { channel.capacity().min(envelope.bytes - arrived) };
        let (target, stores) = (destination.message().buffer, stores_for(2 * envelope.bytes, group.size()));
        // SAFETY: the destination has room for the whole message, and the cell holds what the envelope says.
        unsafe {
            if envelope.lent {
                self.fetch(
                    group,
                    from,
                    channel.data(cell, size_of::<Loan>()).cast::<Loan>().read(),
                    target,
                    len,
                )?;
            } else {
                copy(channel.data(cell, len), target.add(arrived), len, stores);
            }
        }
        self.peers[from].reader.release(channel.receipt());
        group.layout.desk(from).mail.ring();

        match destination {
            _ if arrived + len < envelope.bytes => {
                self.peers[from].arriving = Some((destination, arrived + len))
            }
            Destination::Kept(data, _) => self.peers[from].kept.push_back((envelope, data)),
            Destination::Receive(ticket, _) => {
                let index = self.index_of(ticket);
                self.operations[index].stage = Stage::Done(envelope.bytes);
            }
        }
        Ok(true)
    }

    /// The earliest receive for a new message, or else memory to keep it in.
    fn destination(&mut self, from: usize, envelope: &Envelope) -> Result<Destination> {
        let overtakes = self.peers[from].kept.iter().any(|(kept, _)| kept.tag == envelope.tag);
        let wants = |operation: &&mut Operation| {
            operation.is_open_receive(from) && operation.message.tag == envelope.tag
        };
        if let Some(operation) = self.operations.iter_mut().find(wants).filter(|_| !overtakes) {
            check_fit(envelope, &operation.message)?;
            operation.stage = Stage::Matched;
            return Ok(Destination::Receive(operation.ticket, operation.message));
        }
        let Envelope { bytes, tag, dtype, .. } = *envelope;
        let action = format_args!("keep an early message of {bytes} bytes from rank {from}");
        let mut data =
            bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::system(action)("out of memory"))?;
        let message =
            Message { direction: Direction::In, peer: from, tag, dtype, buffer: data.as_mut_ptr(), bytes };
        Ok(Destination::Kept(data, message))
    }

    /// Copies from a lent buffer, unless the group has failed and its owner may have taken it back.
    ///
    /// # Safety
    /// `target` must be valid for writing `bytes`, and the loan be of so many.
    unsafe fn fetch(
        &mut self,
        group: &Group,
        from: usize,
        loan: Loan,
        target: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let (alarm, visit) =
            (&group.layout.notice().alarm, &group.status(group.rank).visits[Visitor::Message as usize]);
        self.mappings.trim();
        let source = match group.one_process || from == group.rank {
            true => std::ptr::with_exposed_provenance_mut(loan.address),
            false => self.mappings.address(group.memory(), &loan)?,
        };
        visit.begin();
        let mut outcome = Ok(());
        if alarm.admits(u64::MAX) {
            // SAFETY: the owner keeps the buffer valid while an admitted visit is under way.
            unsafe {
                if source.is_null() {
                    outcome = read_process_memory(group.members[from].pid, loan.address, target, bytes);
                } else {
                    copy(source, target, bytes, stores_for(2 * bytes, group.size()));
                }
            }
        }
        let trusted = alarm.admits(u64::MAX);
        visit.end();
        if trusted {
            outcome.map_err(|error| group.explain_failed_read(from, error))
        } else {
            group.check(u64::MAX)
        }
    }
}

fn check_fit(envelope: &Envelope, receive: &Message) -> Result<()> {
    if envelope.dtype == receive.dtype && envelope.bytes <= receive.bytes {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "rank {} sent {} x {} with tag {}, but the receive has room for {} x {}",
        receive.peer,
        envelope.bytes / envelope.dtype.size(),
        envelope.dtype,
        envelope.tag,
        receive.bytes / receive.dtype.size(),
        receive.dtype
    )))
}

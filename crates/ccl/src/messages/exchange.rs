//! Moves and matches tagged messages, without ever waiting.
//!
//! A message is kept in the receiver's own memory only if it blocks one with another tag, or if the
//! ranks would otherwise wait for each other forever.

use std::any::Any;
use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;
use strum::{Display, VariantArray};
use tutti_kernels::{DType, Stores, copy};

use crate::group::Group;
use crate::shm::Visitor;
use crate::transport::{Envelope, Progress, Router};
use crate::{Error, Result};

/// Which way a message goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub enum Direction {
    /// It is sent.
    #[strum(to_string = "send")]
    Out,
    /// It is received.
    #[strum(to_string = "recv")]
    In,
}

/// A send or a receive on a raw address.
#[derive(Debug, Clone, Copy)]
pub struct Message {
    /// Which of the two it is.
    pub direction: Direction,
    /// The other rank or, for a receive, [`ANY_RANK`](Self::ANY_RANK).
    pub peer: usize,
    /// A receive takes only messages with its tag. Those past 32 bits are for Tutti's own crates.
    pub tag: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// A send only reads it.
    pub buffer: *mut u8,
    /// The size of the buffer.
    pub bytes: usize,
}

impl Message {
    /// Receives from whichever other rank sends first.
    pub const ANY_RANK: usize = usize::MAX;

    /// The ranks that could be at the other end.
    pub(super) fn peers(&self, group: &Group) -> impl Iterator<Item = usize> + Clone + use<> {
        let (ranks, own) = if self.peer == Self::ANY_RANK {
            (0..group.size(), Some(group.rank))
        } else {
            (self.peer..self.peer + 1, None)
        };
        ranks.filter(move |&rank| Some(rank) != own)
    }
}

/// What a send or a receive has moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    /// The other rank.
    pub peer: usize,
    /// The size of the message.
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
    /// A send that the transport has not finished with, or a receive without a message.
    Open,
    /// A send that is yet to be flushed, or a receive whose message is arriving.
    Moving,
    /// Finished, with this many bytes.
    Done(usize),
}

/// A message on its way in, or kept: where it goes, with its real length, and whose memory that is.
struct Arrival {
    message: Message,
    owner: Owner,
}

enum Owner {
    Receive(Ticket),
    Exchange { _memory: Vec<u8> },
}

#[derive(Default)]
struct Peer {
    /// The last round of progress in which a send was held up. Later sends must not pass it.
    blocked_in_round: u64,
    arriving: Option<Arrival>,
    /// Whole messages that no receive has asked for yet.
    kept: VecDeque<Arrival>,
}

pub(super) struct Exchange {
    pub router: Router,
    peers: FxHashMap<usize, Peer>,
    /// In the order of posting.
    operations: Vec<Operation>,
    tickets: u64,
    round: u64,
}

impl Operation {
    fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done(_))
    }

    fn wants(&self, sent: &Message) -> bool {
        let Message { direction, peer, tag, .. } = self.message;
        (self.stage, direction, tag) == (Stage::Open, Direction::In, sent.tag)
            && [sent.peer, Message::ANY_RANK].contains(&peer)
    }
}

impl Exchange {
    pub fn new(group: &Group) -> Self {
        let router = Router::new(group, Visitor::Message);
        Self { router, peers: FxHashMap::default(), operations: Vec::new(), tickets: 0, round: 0 }
    }

    /// # Safety
    /// The buffer must stay valid, and be left alone, until the operation is done or cancelled.
    pub unsafe fn post(&mut self, message: Message, keep: Keep) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.operations.push(Operation { ticket, message, stage: Stage::Open, keep, abandoned: false });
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

    /// The named peers of the operations that are not done.
    pub fn awaited_peers(&self) -> BTreeSet<usize> {
        self.operations
            .iter()
            .filter(|operation| !operation.is_done())
            .map(|operation| operation.message.peer)
            .filter(|&peer| peer != Message::ANY_RANK)
            .collect()
    }

    /// Uses up the ticket of an operation that is done or cancelled, and returns what it moved.
    pub fn collect(&mut self, ticket: Ticket) -> (Receipt, Keep) {
        let operation = self.operations.remove(self.index_of(ticket));
        let bytes = if let Stage::Done(bytes) = operation.stage { bytes } else { 0 };
        (Receipt { peer: operation.message.peer, bytes }, operation.keep)
    }

    /// Stops all operations of a group that has failed here. What a transport cannot give back is leaked.
    pub fn cancel(&mut self, group: &Group) {
        let arriving: Vec<_> = self.peers.values_mut().filter_map(|peer| peer.arriving.take()).collect();
        if !self.router.cancel(group) {
            let unfinished = self.operations.iter_mut().filter(|operation| !operation.is_done());
            std::mem::forget((
                arriving,
                unfinished.map(|operation| operation.keep.take()).collect::<Vec<_>>(),
            ));
        }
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
        let mut moved = self.progress_sends(group)?;
        for index in 0..self.operations.len() {
            let Operation { message, .. } = self.operations[index];
            for peer in message.peers(group).filter(|_| message.direction == Direction::In) {
                moved |= self.take_kept(index, peer)?;
                // A receive from any rank is not harmed by one that has left.
                moved |= !self.operations[index].is_done()
                    && (message.peer == peer || self.router.to(group, peer).may_have_mail(group, peer)?)
                    && self.receive(group, peer)? != Progress::Idle;
            }
        }
        Ok(moved)
    }

    pub fn progress_sends(&mut self, group: &Group) -> Result<bool> {
        self.round += 1;
        let mut moved = false;
        for operation in
            self.operations.iter_mut().filter(|operation| operation.message.direction == Direction::Out)
        {
            let Message { peer, tag, dtype, buffer, bytes, .. } = operation.message;
            let blocked_in_round = &mut self.peers.entry(peer).or_default().blocked_in_round;
            while !operation.is_done() && *blocked_in_round != self.round {
                let (transport, envelope) =
                    (self.router.to(group, peer), Envelope { bytes, words: [tag, dtype as u64, 0, 0] });
                let (progress, next) = match operation.stage {
                    Stage::Open => {
                        // SAFETY: `post` vouches for the buffer.
                        (unsafe { transport.send(group, peer, &envelope, buffer) }?, Stage::Moving)
                    }
                    _ => (transport.flush(group, peer)?, Stage::Done(bytes)),
                };
                moved |= progress != Progress::Idle;
                if progress == Progress::Done {
                    operation.stage = next
                } else {
                    *blocked_in_round = self.round
                }
            }
        }
        Ok(moved)
    }

    /// Gives an open receive a peer's oldest kept message with its tag, unless an earlier receive wants it.
    fn take_kept(&mut self, index: usize, peer: usize) -> Result<bool> {
        let receive = Message { peer, ..self.operations[index].message };
        let kept = &mut self.peers.entry(receive.peer).or_default().kept;
        let Some(position) = kept.iter().position(|arrival| arrival.message.tag == receive.tag) else {
            return Ok(false);
        };
        if self.operations.iter().position(|operation| operation.wants(&receive)) != Some(index) {
            return Ok(false);
        }
        let arrival = kept.remove(position).expect("it was just found");
        check_fit(&arrival.message, &receive)?;
        // SAFETY: the message fits the buffer, for which `post` vouches.
        unsafe { copy(arrival.message.buffer, receive.buffer, arrival.message.bytes, Stores::Cached) };
        let operation = &mut self.operations[index];
        (operation.stage, operation.message.peer) = (Stage::Done(arrival.message.bytes), peer);
        Ok(true)
    }

    /// A peer's half-arrived message, as a receive of it would describe it.
    pub fn arriving_from(&self, peer: usize) -> Option<Message> {
        self.peers.get(&peer)?.arriving.as_ref().map(|arrival| arrival.message)
    }

    /// Takes what there is of a peer's next message.
    pub fn receive(&mut self, group: &Group, from: usize) -> Result<Progress> {
        let (arrival, begun) = match self.peers.entry(from).or_default().arriving.take() {
            Some(arrival) => (arrival, Progress::Idle),
            None => match self.router.to(group, from).peek(group, from)? {
                Some(envelope) => (self.admit(from, &envelope)?, Progress::Moved),
                None => return Ok(Progress::Idle),
            },
        };
        let peer = self.peers.entry(from).or_default();
        let buffer = peer.arriving.insert(arrival).message.buffer;
        // SAFETY: the buffer has room for the message, and stays until that has arrived or is cancelled.
        let progress = unsafe { self.router.to(group, from).receive(group, from, buffer) }?;
        match peer.arriving.take_if(|_| progress == Progress::Done) {
            Some(Arrival { message, owner: Owner::Receive(ticket) }) => {
                let index = self.index_of(ticket);
                self.operations[index].stage = Stage::Done(message.bytes);
            }
            Some(kept) => peer.kept.push_back(kept),
            None => {}
        }
        Ok(progress.max(begun))
    }

    /// Finds the earliest receive for a new message, or else memory to keep it in.
    fn admit(
        &mut self,
        peer: usize,
        &Envelope { bytes, words: [tag, dtype, ..] }: &Envelope,
    ) -> Result<Arrival> {
        let dtype = DType::VARIANTS[dtype as usize % DType::VARIANTS.len()];
        let sent =
            Message { direction: Direction::In, peer, tag, dtype, buffer: std::ptr::null_mut(), bytes };
        let overtakes = self.peers[&peer].kept.iter().any(|kept| kept.message.tag == sent.tag);
        if let Some(operation) =
            self.operations.iter_mut().find(|operation| operation.wants(&sent)).filter(|_| !overtakes)
        {
            check_fit(&sent, &operation.message)?;
            (operation.stage, operation.message.peer) = (Stage::Moving, peer);
            return Ok(Arrival {
                message: Message { buffer: operation.message.buffer, ..sent },
                owner: Owner::Receive(operation.ticket),
            });
        }
        let action = format_args!("keep an early message of {bytes} bytes from rank {peer}");
        let mut data =
            bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::system(action)("out of memory"))?;
        Ok(Arrival {
            message: Message { buffer: data.as_mut_ptr(), ..sent },
            owner: Owner::Exchange { _memory: data },
        })
    }
}

fn check_fit(sent: &Message, receive: &Message) -> Result<()> {
    if sent.dtype == receive.dtype && sent.bytes <= receive.bytes {
        return Ok(());
    }
    let size = |message: &Message| format!("{} x {}", message.bytes / message.dtype.size(), message.dtype);
    let Message { peer, tag, .. } = sent;
    Err(Error::Invalid(format!(
        "rank {peer} sent {} with tag {tag}, but the receive has room for {}",
        size(sent),
        size(receive)
    )))
}

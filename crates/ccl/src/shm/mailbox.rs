//! Waits for tagged messages, on the caller's thread or, for non-blocking ones, on a courier thread.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::exchange::{Direction, Exchange, Keep, Message, Ticket};
use super::group::Group;
use super::layout::Visitor;
use super::waiting::{Awaited, Patience};
use crate::sync::lock;
use crate::{Error, Result};

/// A rank's end of a group, shared by the threads that work for it.
pub(crate) struct Mailbox {
    pub group: Group,
    state: Mutex<State>,
    courier_bell: Condvar,
}

struct State {
    exchange: Exchange,
    has_courier: bool,
    closed: bool,
}

impl Mailbox {
    pub fn new(group: Group) -> Arc<Self> {
        let state = State { exchange: Exchange::new(group.size()), has_courier: false, closed: false };
        Arc::new(Self { group, state: Mutex::new(state), courier_bell: Condvar::new() })
    }

    /// Locks the mailbox for a new operation, unless it must be refused.
    fn admit(&self, messages: &[Message]) -> Result<MutexGuard<'_, State>> {
        let group = &self.group;
        group.birthplace.check()?;
        if let Some(Message { direction, peer, .. }) =
            messages.iter().find(|message| message.peer >= group.size())
        {
            let last = group.size() - 1;
            return Err(group.fail(Error::Invalid(format!(
                "{direction}: rank {peer} is out of range: ranks are 0 to {last}"
            ))));
        }
        // A receive may still get what a peer sent before that peer failed.
        if group.has_failed_here() || messages.iter().any(|message| message.direction == Direction::Out) {
            group.check(u64::MAX)?;
        }
        Ok(lock(&self.state))
    }

    /// Sends and receives the messages, all at once, and returns the bytes that each has moved.
    ///
    /// # Safety
    /// The buffers must be valid, and left alone, during the call.
    pub unsafe fn transfer<const N: usize>(&self, messages: [Message; N]) -> Result<[usize; N]> {
        let mut state = self.admit(&messages)?;
        // SAFETY: the caller's promise holds until `finish` has collected the operations.
        let tickets = messages.map(|message| unsafe { state.exchange.post(message, None) });
        Ok(self.finish(state, tickets)?.map(|(bytes, _)| bytes))
    }

    /// Starts an operation that goes on in the background.
    ///
    /// # Safety
    /// The buffer must be owned by `keep`.
    pub unsafe fn start(self: &Arc<Self>, message: Message, keep: Keep) -> Result<Ticket> {
        let mut state = self.admit(&[message])?;
        if !state.has_courier {
            let mailbox = self.clone();
            let courier =
                std::thread::Builder::new().name("tutti-courier".into()).spawn(move || mailbox.serve());
            courier.map_err(|error| self.group.fail(Error::system("start a thread")(error)))?;
            state.has_courier = true;
        }
        // SAFETY: the operation holds on to `keep`.
        let ticket = unsafe { state.exchange.post(message, keep) };
        // Receives are left to the courier, so that this call does not spend its time copying.
        state.exchange.progress_sends(&self.group);
        if state.exchange.unfinished(ticket).is_some() {
            self.courier_bell.notify_one();
            self.group.layout.desk(self.group.rank).mail.ring();
        }
        Ok(ticket)
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.group.check(u64::MAX).is_err() || lock(&self.state).exchange.unfinished(ticket).is_none()
    }

    pub fn wait(&self, ticket: Ticket) -> Result<(usize, Keep)> {
        self.group.birthplace.check()?;
        self.finish(lock(&self.state), [ticket]).map(|[outcome]| outcome)
    }

    /// Lets an operation finish unobserved.
    pub fn abandon(&self, ticket: Ticket) {
        if self.group.birthplace.is_here() {
            let mut state = lock(&self.state);
            state.exchange.abandon(ticket);
            let finished = state.exchange.sweep();
            drop((state, finished));
        }
    }

    /// Ends the courier, and says whether operations were still under way.
    pub fn close(&self) -> bool {
        let mut state = lock(&self.state);
        state.closed = true;
        self.courier_bell.notify_one();
        state.exchange.is_busy()
    }

    fn finish<const N: usize>(
        &self,
        state: MutexGuard<State>,
        tickets: [Ticket; N],
    ) -> Result<[(usize, Keep); N]> {
        let unfinished =
            |exchange: &mut Exchange| Ok(tickets.iter().find_map(|&ticket| exchange.unfinished(ticket)));
        let mut state = match self.drive(state, unfinished) {
            Ok(state) => state,
            Err(error) => {
                let error = self.group.fail(error);
                self.group.take_back(Visitor::Message, (std::ptr::null_mut(), 0));
                let cancelled = tickets.map(|ticket| lock(&self.state).exchange.collect(ticket));
                drop(cancelled);
                return Err(error);
            }
        };
        Ok(tickets.map(|ticket| state.exchange.collect(ticket)))
    }

    /// Makes progress until `unfinished` names nothing more to wait for.
    fn drive<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        mut unfinished: impl FnMut(&mut Exchange) -> Result<Option<Message>>,
    ) -> Result<MutexGuard<'a, State>> {
        let group = &self.group;
        let mut patience = Patience::default();
        let mut last_straw = None;
        loop {
            let moved = self.progress(&mut state)?;
            let Some(Message { direction, peer, tag, .. }) = unfinished(&mut state.exchange)? else {
                return Ok(state);
            };
            if moved {
                (patience, last_straw) = (Patience::default(), None);
            } else if let Some(error) = last_straw {
                // Only now, because what the peer sent before it went is still good.
                return Err(error);
            } else if !patience.spin(group) {
                drop(state);
                let awaited = Awaited { rank: peer, to_receive: direction == Direction::Out };
                let waited = self.rest_or_unblock(awaited, || {
                    self.rest_for_mail(&mut patience, |exchange| !matches!(unfinished(exchange), Ok(Some(_))))
                })?;
                let timeout = || Error::Timeout {
                    rank: group.rank,
                    missing: vec![peer],
                    waited: group.settings.timeout,
                    during: format!("{direction} with tag {tag}"),
                };
                last_straw = group.check(u64::MAX).err().or_else(|| {
                    let late = waited? >= group.settings.timeout;
                    group.loss_of(peer).or_else(|| late.then(timeout))
                });
                state = lock(&self.state);
            }
        }
    }

    /// A round of progress. An error in it may concern any operation, so it fails the group at once.
    fn progress(&self, state: &mut State) -> Result<bool> {
        if self.group.has_failed_here() {
            return Ok(false);
        }
        state.exchange.progress(&self.group).map_err(|error| self.group.fail(error))
    }

    fn rest_for_mail(
        &self,
        patience: &mut Patience,
        finished: impl FnOnce(&mut Exchange) -> bool,
    ) -> Option<std::time::Duration> {
        let group = &self.group;
        patience.rest(group, &group.layout.desk(group.rank).mail, || {
            let mut state = lock(&self.state);
            self.progress(&mut state) != Ok(false)
                || finished(&mut state.exchange)
                || group.layout.notice().alarm.covers(u64::MAX)
        })
    }

    pub(super) fn has_mail_from(&self, sender: usize) -> bool {
        lock(&self.state).exchange.has_mail_from(&self.group, sender)
    }

    /// Takes the whole of the next message from `sender`, whether or not a receive wants it yet.
    pub(super) fn keep_next_from(&self, sender: usize) -> Result<()> {
        self.group.check(u64::MAX)?;
        let mut begun = false;
        let rest_of_message = |exchange: &mut Exchange| {
            while (!begun || exchange.arriving_from(sender).is_some())
                && exchange.receive_cell(&self.group, sender)?
            {
                begun = true;
            }
            begun = true;
            Ok(exchange.arriving_from(sender))
        };
        self.drive(lock(&self.state), rest_of_message).map(drop)
    }

    /// The courier's life. It has no deadline of its own: that belongs to whoever waits.
    fn serve(&self) {
        let mut patience = Patience::default();
        loop {
            let idle = |state: &mut State| !state.closed && !state.exchange.is_busy();
            let mut state =
                self.courier_bell.wait_while(lock(&self.state), idle).unwrap_or_else(PoisonError::into_inner);
            if state.closed || self.group.check(u64::MAX).is_err() {
                return;
            }
            let moved = self.progress(&mut state) != Ok(false);
            let (finished, awaited) = (state.exchange.sweep(), state.exchange.awaited_peers());
            drop((state, finished));
            if moved {
                patience = Patience::default();
            } else if self.rest_for_mail(&mut patience, |exchange| !exchange.is_busy()).is_some()
                && let Some((peer, loss)) =
                    awaited.into_iter().find_map(|peer| Some((peer, self.group.loss_of(peer)?)))
            {
                let mut state = lock(&self.state);
                if self.progress(&mut state) == Ok(false) && state.exchange.awaited_peers().contains(&peer) {
                    self.group.fail(loss);
                }
            }
        }
    }
}

impl Drop for Mailbox {
    /// Operations that are left over drop their buffers now, so no peer may be reading them.
    fn drop(&mut self) {
        if self.group.birthplace.is_here() && lock(&self.state).exchange.is_busy() {
            self.group.fail(Error::PeerLeft { rank: self.group.rank });
            self.group.take_back(Visitor::Message, (std::ptr::null_mut(), 0));
        }
    }
}

//! Waits for tagged messages, on the caller's thread or, for non-blocking ones, on a courier thread.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::exchange::{Direction, Exchange, Keep, Message, Receipt, Ticket};
use crate::group::Group;
use crate::net::{Team, Vigil, Wait};
use crate::shm::{Awaited, NAP, Patience};
use crate::sync::{lock, see_out};
use crate::transport::Progress;
use crate::{Error, Result, interrupt};

/// A rank's end of a group, shared by the threads that work for it.
pub(crate) struct Mailbox {
    /// Before the group, so that its transports close while the job's network is still there.
    state: Mutex<State>,
    courier_bell: Condvar,
    pub group: Group,
}

struct State {
    exchange: Exchange,
    courier: Option<JoinHandle<()>>,
    closed: bool,
}

/// How long a wait for messages has gone without progress, on one host or on several.
#[derive(Default)]
struct Stall<'a> {
    patience: Patience,
    vigil: Vigil<'a>,
    /// Returned if one more round brings nothing: what a peer sent before it went is still good.
    verdict: Option<Error>,
}

impl Mailbox {
    pub fn new(group: Group) -> Arc<Self> {
        let state = State { exchange: Exchange::new(&group), courier: None, closed: false };
        Arc::new(Self { group, state: Mutex::new(state), courier_bell: Condvar::new() })
    }

    /// Locks the mailbox for a new operation, unless it must be refused.
    fn admit(&self, messages: &[Message]) -> Result<MutexGuard<'_, State>> {
        let group = &self.group;
        group.birthplace.check()?;
        let is_any =
            |message: &Message| (message.direction, message.peer) == (Direction::In, Message::ANY_RANK);
        if group.size() == 1 && messages.iter().any(is_any) {
            return Err(group.fail(Error::Invalid("recv: there is no other rank to receive from".into())));
        }
        if let Some(Message { direction, peer, .. }) =
            messages.iter().find(|message| message.peer >= group.size() && !is_any(message))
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

    /// Sends and receives the messages, all at once, and returns what each has moved.
    ///
    /// # Safety
    /// The buffers must be valid, and left alone, during the call.
    pub unsafe fn transfer<const N: usize>(&self, messages: [Message; N]) -> Result<[Receipt; N]> {
        let mut state = self.admit(&messages)?;
        // SAFETY: the caller's promise holds until `finish` has collected the operations.
        let tickets = messages.map(|message| unsafe { state.exchange.post(message, None) });
        Ok(self.finish(state, tickets)?.map(|(receipt, _)| receipt))
    }

    /// The same for any number of messages. `meanwhile` runs once the sends have begun, and must not panic.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer).
    pub unsafe fn transfer_all(
        &self,
        messages: impl IntoIterator<Item = Message>,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let messages: Vec<_> = messages.into_iter().collect();
        let mut state = self.admit(&messages)?;
        // SAFETY: the caller's promise holds until the operations are collected below.
        let tickets: Vec<_> =
            messages.into_iter().map(|message| unsafe { state.exchange.post(message, None) }).collect();
        _ = self.progress(&mut state, None);
        drop(state);
        meanwhile();
        let (mut state, outcome) = self.see_through(lock(&self.state), &tickets);
        tickets.into_iter().for_each(|ticket| drop(state.exchange.collect(ticket)));
        outcome
    }

    /// Starts an operation that goes on in the background.
    ///
    /// # Safety
    /// The buffer must be owned by `keep`.
    pub unsafe fn start(self: &Arc<Self>, message: Message, keep: Keep) -> Result<Ticket> {
        let (group, mut state) = (&self.group, self.admit(&[message])?);
        if state.courier.is_none() {
            let mailbox = self.clone();
            let spawn =
                || std::thread::Builder::new().name("tutti-courier".into()).spawn(move || mailbox.serve());
            let courier = group
                .check_threads()
                .and_then(|()| spawn().map_err(Error::system("start a thread")))
                .map_err(|error| group.fail(error))?;
            state.courier = Some(courier);
        }
        // SAFETY: the operation holds on to `keep`.
        let ticket = unsafe { state.exchange.post(message, keep) };
        // Receives are left to the courier, so that this call does not spend its time copying.
        if !group.has_failed_here() {
            _ = state.exchange.progress_sends(group).map_err(|error| group.fail(error));
        }
        if state.exchange.unfinished(ticket).is_some() {
            self.courier_bell.notify_one();
            group.layout.desk(group.seat).mail.ring();
        }
        Ok(ticket)
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.group.check(u64::MAX).is_err() || lock(&self.state).exchange.unfinished(ticket).is_none()
    }

    pub fn wait(&self, ticket: Ticket) -> Result<(Receipt, Keep)> {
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
        let (is_busy, courier) = (state.exchange.is_busy(), state.courier.take());
        drop(state);
        self.group.layout.desk(self.group.seat).mail.ring();
        see_out(courier.filter(|_| !is_busy));
        is_busy
    }

    fn finish<const N: usize>(
        &self,
        state: MutexGuard<State>,
        tickets: [Ticket; N],
    ) -> Result<[(Receipt, Keep); N]> {
        let (mut state, outcome) = self.see_through(state, &tickets);
        let collected = tickets.map(|ticket| state.exchange.collect(ticket));
        drop(state);
        outcome.map(|()| collected)
    }

    /// Returns when the operations are done or cancelled.
    fn see_through<'a>(
        &'a self,
        state: MutexGuard<'a, State>,
        tickets: &[Ticket],
    ) -> (MutexGuard<'a, State>, Result<()>) {
        let unfinished = |exchange: &Exchange| tickets.iter().find_map(|&ticket| exchange.unfinished(ticket));
        match self.drive(state, None, unfinished) {
            Ok(state) => (state, Ok(())),
            Err(error) => {
                let (error, mut state) = (self.group.fail(error), lock(&self.state));
                state.exchange.cancel(&self.group);
                (state, Err(error))
            }
        }
    }

    /// Makes progress, also with a message that is arriving from `sender`, until `unfinished` names
    /// nothing more to wait for.
    fn drive<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        sender: Option<usize>,
        unfinished: impl Fn(&Exchange) -> Option<Message>,
    ) -> Result<MutexGuard<'a, State>> {
        let mut stall = Stall::default();
        loop {
            let moved = self.progress(&mut state, sender)?;
            let Some(message) = unfinished(&state.exchange) else { return Ok(state) };
            if moved {
                stall = Stall::default();
            } else if let Some(error) = stall.verdict {
                return Err(error);
            } else if !stall.patience.spin(&self.group) {
                drop(state);
                stall.verdict = self
                    .rest(&mut stall, &message, sender, &unfinished)
                    .and(self.group.check(u64::MAX))
                    .err();
                state = lock(&self.state);
            }
        }
    }

    fn rest<'a>(
        &'a self,
        stall: &mut Stall<'a>,
        message @ &Message { direction, peer, tag, .. }: &Message,
        sender: Option<usize>,
        unfinished: impl Fn(&Exchange) -> Option<Message>,
    ) -> Result<()> {
        let group = &self.group;
        if peer == Message::ANY_RANK {
            return self.rest_for_anyone(stall, message, unfinished);
        }
        let awaited = Awaited { rank: peer, to_receive: direction == Direction::Out };
        let during = || format!("{direction} with tag {tag}");
        if group.team.is_some() {
            return stall.vigil.rest(self, Wait { awaited, call: None, during: &during }, || self.wakers());
        }
        let rest =
            || self.rest_for_mail(&mut stall.patience, sender, |exchange| unfinished(exchange).is_none());
        let Some(waited) = self.rest_or_unblock(awaited, rest)? else { return Ok(()) };
        interrupt::check()?;
        let timeout = || Error::Timeout {
            rank: group.rank,
            missing: vec![self.holding_up(peer)],
            waited: group.settings.timeout,
            during: during(),
        };
        group.loss_of(peer).or_else(|| (waited >= group.settings.timeout).then(timeout)).map_or(Ok(()), Err)
    }

    /// Such a wait names no peer, so no cycle is found through it. It outlasts peers that leave in good order.
    fn rest_for_anyone(
        &self,
        stall: &mut Stall,
        message: &Message,
        unfinished: impl Fn(&Exchange) -> Option<Message>,
    ) -> Result<()> {
        let group = &self.group;
        let waited = match &group.team {
            Some(_) => stall.vigil.sleep(group, || self.wakers()),
            None => self.rest_for_mail(&mut stall.patience, None, |exchange| unfinished(exchange).is_none()),
        };
        let Some(waited) = waited.filter(|&waited| waited >= NAP.min(group.settings.timeout)) else {
            return Ok(());
        };
        interrupt::check()?;
        let loss = |peer| group.loss_of(group.seat_of(peer)?);
        let mut losses =
            message.peers(group).filter_map(loss).chain(group.team.as_ref().and_then(Team::death));
        let missing: Vec<_> = message.peers(group).filter(|&peer| loss(peer).is_none()).collect();
        if let Some(loss) = losses.find(|loss| missing.is_empty() || matches!(loss, Error::PeerDied { .. })) {
            return Err(loss);
        }
        if waited < group.settings.timeout {
            return Ok(());
        }
        let during = format!("recv from any rank with tag {}", message.tag);
        Err(Error::Timeout { rank: group.rank, missing, waited: group.settings.timeout, during })
    }

    /// Another thread may take what this one sleeps for, or post something new, so it must poll too.
    fn wakers(&self) -> crate::transport::Wakers {
        let mut state = lock(&self.state);
        let mut wakers = state.exchange.router.wakers();
        wakers.must_poll |= state.courier.is_some();
        wakers
    }

    /// A round of progress. An error in it may concern any operation, so it fails the group at once.
    fn progress(&self, State { exchange, .. }: &mut State, sender: Option<usize>) -> Result<bool> {
        let group = &self.group;
        if group.has_failed_here() {
            return Ok(false);
        }
        let sender = sender.filter(|&sender| exchange.arriving_from(sender).is_some());
        let extra = sender.map_or(Ok(Progress::Idle), |sender| exchange.receive(group, sender));
        extra
            .and_then(|extra| Ok(exchange.progress(group)? || extra != Progress::Idle))
            .map_err(|error| group.fail(error))
    }

    fn rest_for_mail(
        &self,
        patience: &mut Patience,
        sender: Option<usize>,
        finished: impl FnOnce(&Exchange) -> bool,
    ) -> Option<Duration> {
        let (group, mut moved) = (&self.group, false);
        let waited = patience.rest(group, &group.layout.desk(group.seat).mail, || {
            let mut state = lock(&self.state);
            moved = self.progress(&mut state, sender) != Ok(false);
            moved || finished(&state.exchange) || group.has_failed_by(u64::MAX)
        });
        if moved {
            *patience = Patience::default();
        }
        waited.filter(|_| !moved)
    }

    /// Takes the whole of the next message from `sender`, whether or not a receive wants it yet.
    /// Returns its bytes, or `None` if there is none.
    pub fn keep_next_from(&self, sender: usize) -> Result<Option<usize>> {
        let (group, mut state) = (&self.group, lock(&self.state));
        group.check(u64::MAX)?;
        let Some(envelope) = state.exchange.router.to(group, sender).peek(group, sender)? else {
            return Ok(None);
        };
        state.exchange.receive(group, sender)?;
        self.drive(state, Some(sender), |exchange| exchange.arriving_from(sender))
            .map(|_| Some(envelope.bytes))
    }

    /// The courier's life. It has no deadline of its own: that belongs to whoever waits.
    fn serve(&self) {
        let (group, mut stall) = (&self.group, Stall::default());
        loop {
            let idle = |state: &mut State| !state.closed && !state.exchange.is_busy();
            let mut state =
                self.courier_bell.wait_while(lock(&self.state), idle).unwrap_or_else(PoisonError::into_inner);
            let moved = self.progress(&mut state, None) != Ok(false);
            if state.closed || group.has_failed_here() || !moved && group.check(u64::MAX).is_err() {
                return;
            }
            let (finished, awaited) = (state.exchange.sweep(), state.exchange.awaited_peers());
            if moved {
                stall = Stall::default();
            } else if let Some(loss) = stall.verdict.take() {
                group.fail(loss);
            }
            drop((state, finished));
            let napped = match &group.team {
                _ if moved => false,
                Some(_) => stall.vigil.sleep(group, || self.wakers()).is_some(),
                None => {
                    self.rest_for_mail(&mut stall.patience, None, |exchange| !exchange.is_busy()).is_some()
                }
            };
            if napped && lock(&self.state).exchange.awaited_peers() == awaited {
                let loss = |peer| {
                    group
                        .seat_of(peer)
                        .map_or_else(|| group.team.as_ref()?.death(), |seat| group.loss_of(seat))
                };
                stall.verdict = awaited.into_iter().find_map(loss);
            }
        }
    }
}

impl Drop for Mailbox {
    /// Operations that are left over drop their buffers now, so nothing may be using them.
    fn drop(&mut self) {
        let exchange = &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).exchange;
        if self.group.birthplace.is_here() && (exchange.is_busy() || self.group.has_failed_here()) {
            self.group.fail(Error::PeerLeft { rank: self.group.rank });
            exchange.cancel(&self.group);
        }
    }
}

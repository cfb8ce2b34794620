//! The executor for groups that span hosts. It runs a rank's [`Relay`](tutti_schedule::plan::relay::Relay)
//! as a flow of messages: each is sent as soon as its value is there, and each sum is made as soon
//! as its operands are.
//!
//! Large data is cut into segments, and a *batch* of them is under way at a time, each in a *lane*.
//! On every link, messages go in the order of step, then lane. So while a rank waits for one lane
//! of a step, its links carry the others.

mod itinerary;
mod values;

pub(crate) use itinerary::{Itinerary, NamedRelay};

use std::sync::atomic::Ordering;

use tutti_schedule::Kind;
use tutti_schedule::plan::relay::Link;

use crate::Result;
use crate::call::{Buffers, Call};
use crate::group::Group;
use crate::messages::Mailbox;
use crate::net::{Team, Vigil, Wait};
use crate::protocol::frames::{Frame, Signature};
use crate::shm::{Awaited, Visitor};
use crate::transport::{Envelope, Progress, Router};
use values::{Cargo, Values};

/// After this much from one peer, or of own work, the sends get their turn again.
const TURN_BYTES: usize = 64 << 10;
/// Rounds without progress before a rank starts to yield.
const SPINS: u32 = 30;

/// A position in the messages of one direction of a link.
#[derive(Default, Clone, Copy)]
struct Queue {
    group: usize,
    lane: usize,
    index: usize,
}

impl Queue {
    /// The next message's step, lane and value.
    fn head(&self, messages: &[(usize, Vec<usize>)]) -> Option<(usize, usize, usize)> {
        messages.get(self.group).map(|(step, values)| (*step, self.lane, values[self.index]))
    }

    fn pop(&mut self, messages: &[(usize, Vec<usize>)], lanes: usize) {
        self.index = (self.index + 1) % messages[self.group].1.len();
        self.lane = (self.lane + usize::from(self.index == 0)) % lanes;
        self.group += usize::from(self.index == 0 && self.lane == 0);
    }
}

#[derive(Default, Clone, Copy)]
struct Traffic {
    sends: Queue,
    unflushed: bool,
    receives: Queue,
    /// Where the message that is arriving goes.
    landing: Option<*mut u8>,
}

/// In the collectives whose results do not depend on all ranks, ranks also pass empty messages
/// at doubling distances. Then none can finish unless all have made the same call. Such a message
/// comes before any other on its link.
#[derive(Default)]
struct RollCall {
    /// The distances of the next ones to send and to receive.
    to_send: usize,
    to_receive: usize,
    unflushed: bool,
}

pub(crate) struct Relayer {
    router: Router,
    frame: Frame,
    values: Values,
    traffic: Vec<Traffic>,
    roll_call: RollCall,
}

// SAFETY: the pointers are only used during a call, which sets them first.
unsafe impl Send for Relayer {}

impl Relayer {
    pub fn new(group: &Group) -> Self {
        let router = Router::new(group, Visitor::Collective);
        Self {
            router,
            frame: Frame::default(),
            values: Values::default(),
            traffic: Vec::new(),
            roll_call: RollCall::default(),
        }
    }

    /// Stops all transfers after a failure.
    pub fn cancel(&mut self, group: &Group) {
        if !self.router.cancel(group) {
            std::mem::forget(std::mem::take(&mut self.values));
        }
    }

    /// # Safety
    /// The itinerary must be this rank's for the call, bound to the lengths of `own`. Those buffers
    /// must be valid and left alone until this has succeeded, or [`Self::cancel`] has been called.
    pub unsafe fn run(
        &mut self,
        mailbox: &Mailbox,
        (sequence, signature): (u64, Signature),
        plan: &Itinerary,
        own: &Buffers,
    ) -> Result<()> {
        let (group, kind) = (&mailbox.group, plan.relay().collective.kind());
        self.frame = Frame { number: group.next_frame(), sequence, signature };
        Team::of(group).note_call(self.frame);
        let first =
            if kind.is_rooted() || matches!(kind, Kind::Scan | Kind::Sendrecv) { 1 } else { group.size() };
        self.roll_call = RollCall { to_send: first, to_receive: first, unflushed: false };
        for first in (0..plan.segments).step_by(plan.window) {
            self.values.begin(plan, own, group.rank, first..plan.segments.min(first + plan.window));
            self.traffic.clear();
            self.traffic.resize(plan.relay().links.len(), Traffic::default());
            // SAFETY: the caller's promise.
            unsafe { self.run_batch(mailbox, plan) }?;
        }
        Team::of(group).note_finished(self.frame.number);
        group.status(group.seat).finished.store(self.frame.number, Ordering::Release);
        Ok(())
    }

    unsafe fn run_batch(&mut self, mailbox: &Mailbox, plan: &Itinerary) -> Result<()> {
        let (group, links) = (&mailbox.group, &plan.relay().links);
        let (mut vigil, mut spins) = (Vigil::default(), 0);
        loop {
            // SAFETY: the values point into the caller's buffers, or into their own memory.
            let mut moved = unsafe { self.send_all(group, links)? | self.values.work(plan, TURN_BYTES)? };
            moved |= self.receive_roll_call(group)?;
            let earliest = self.values.is_full().then(|| self.earliest(links)).flatten();
            for (index, link) in links.iter().enumerate() {
                // SAFETY: as above.
                moved |= unsafe { self.receive(group, plan, index, link, earliest.map(|(turn, _)| turn)) }?;
            }
            if moved {
                (vigil, spins) = (Vigil::default(), 0);
                if self.awaited(group, links).is_some() || self.values.has_work() {
                    continue;
                }
            }
            let Some(rank) = self.awaited(group, links) else { return Ok(()) };
            spins += 1;
            if spins > SPINS || group.abilities().crowded {
                let (frame, awaited) = (self.frame, Awaited { rank, to_receive: false });
                let during = || Call::during(frame.sequence, frame.signature);
                vigil.rest(mailbox, Wait { awaited, call: Some(frame), during: &during }, || {
                    self.router.wakers()
                })?;
            }
        }
    }

    /// The step and lane of the earliest message that is still to go or come, and its peer.
    fn earliest(&self, links: &[Link]) -> Option<((usize, usize), usize)> {
        let heads = links.iter().zip(&self.traffic).flat_map(|(link, traffic)| {
            [traffic.receives.head(&link.receives), traffic.sends.head(&link.sends)]
                .map(|head| Some((head?, link.peer)))
        });
        heads.flatten().map(|((step, lane, _), peer)| ((step, lane), peer)).min_by_key(|&(turn, _)| turn)
    }

    /// The peer that the batch waits for first, if it is not finished.
    fn awaited(&self, group: &Group, links: &[Link]) -> Option<usize> {
        let (RollCall { to_send, to_receive, .. }, n) = (&self.roll_call, group.size());
        let unflushed = || {
            links.iter().zip(&self.traffic).find(|(_, traffic)| traffic.unflushed).map(|(link, _)| link.peer)
        };
        let roll_call = (*to_receive < n)
            .then(|| group.rank + n - to_receive)
            .or((*to_send < n).then(|| group.rank + to_send));
        roll_call
            .map(|rank| rank % n)
            .or_else(|| self.earliest(links).map(|(_, peer)| peer))
            .or_else(unflushed)
    }

    fn envelope(&self, Cargo { bytes, contributions, lowest }: Cargo) -> Envelope {
        let Frame { number, signature, .. } = self.frame;
        let origin = number << 32 | u64::from(contributions - 1) << 16 | u64::from(lowest);
        Envelope { bytes, words: [signature as u64, (signature >> 64) as u64, origin] }
    }

    /// What the next message from a peer holds, if it has come. It must belong to this very call.
    fn peek(&mut self, group: &Group, peer: usize) -> Result<Option<Cargo>> {
        let Some(Envelope { bytes, words: [low, high, origin] }) =
            self.router.to(group, peer).peek(group, peer)?
        else {
            return Ok(None);
        };
        let (Frame { number, sequence, signature }, theirs) =
            (self.frame, Signature::from(low) | Signature::from(high) << 64);
        if theirs != signature || (origin >> 32) as u32 != number as u32 {
            return Err(Call::mismatch(sequence, [(group.rank, signature), (peer, theirs)]));
        }
        Ok(Some(Cargo {
            bytes,
            contributions: u32::from((origin >> 16) as u16) + 1,
            lowest: (origin as u16).into(),
        }))
    }

    /// Whether the roll call has yet to use the link over this distance.
    fn is_reserved(next: usize, distance: usize, ranks: usize) -> bool {
        next < ranks && distance >= next && distance.is_power_of_two()
    }

    unsafe fn send_all(&mut self, group: &Group, links: &[Link]) -> Result<bool> {
        let (n, mut moved) = (group.size(), false);
        while self.roll_call.to_send < n && self.roll_call.to_send <= self.roll_call.to_receive {
            let (peer, empty) = (
                (group.rank + self.roll_call.to_send) % n,
                self.envelope(Cargo { bytes: 0, contributions: 1, lowest: 0 }),
            );
            let transport = self.router.to(group, peer);
            // SAFETY: there is no payload.
            let mut send = || unsafe { transport.send(group, peer, &empty, std::ptr::dangling()) };
            if !self.roll_call.unflushed && send()? != Progress::Done {
                break;
            }
            // If data follows on this link, the two leave together.
            match links.iter().position(|link| link.peer == peer) {
                Some(index) => self.traffic[index].unflushed = true,
                None => self.roll_call.unflushed = transport.flush(group, peer)? != Progress::Done,
            }
            if self.roll_call.unflushed {
                break;
            }
            (self.roll_call.to_send, moved) = (2 * self.roll_call.to_send, true);
        }

        for (index, link) in links.iter().enumerate() {
            let peer = link.peer;
            while !Self::is_reserved(self.roll_call.to_send, (peer + n - group.rank) % n, n)
                && let Some((_, lane, value)) = self.traffic[index].sends.head(&link.sends)
                && let Some((payload, cargo)) = self.values.get(value, lane)
            {
                let envelope = self.envelope(cargo);
                // SAFETY: the value stays as it is until it is released below.
                let progress = unsafe { self.router.to(group, peer).send(group, peer, &envelope, payload) }?;
                moved |= progress != Progress::Idle;
                if progress != Progress::Done {
                    break;
                }
                self.values.release(value, lane);
                self.traffic[index].sends.pop(&link.sends, self.values.lanes());
                self.traffic[index].unflushed = true;
            }
            if self.traffic[index].unflushed {
                let progress = self.router.to(group, peer).flush(group, peer)?;
                self.traffic[index].unflushed = progress != Progress::Done;
                moved |= progress != Progress::Idle;
            }
        }
        Ok(moved)
    }

    fn receive_roll_call(&mut self, group: &Group) -> Result<bool> {
        let (n, distance) = (group.size(), self.roll_call.to_receive);
        if distance >= n {
            return Ok(false);
        }
        let peer = (group.rank + n - distance) % n;
        let Some(cargo) = self.peek(group, peer)? else { return Ok(false) };
        cargo.check(0)?;
        // SAFETY: there is no payload.
        unsafe { self.router.to(group, peer).receive(group, peer, std::ptr::dangling_mut()) }?;
        self.roll_call.to_receive *= 2;
        Ok(true)
    }

    /// If memory is short, only the message whose turn is `only` is let in. The earliest message of
    /// the whole group is always such a one, so there is no deadlock.
    unsafe fn receive(
        &mut self,
        group: &Group,
        plan: &Itinerary,
        index: usize,
        link: &Link,
        only: Option<(usize, usize)>,
    ) -> Result<bool> {
        let (n, peer) = (group.size(), link.peer);
        let (mut moved, mut bytes) = (false, 0);
        while bytes < TURN_BYTES
            && !Self::is_reserved(self.roll_call.to_receive, (group.rank + n - peer) % n, n)
            && let Some((step, lane, value)) = self.traffic[index].receives.head(&link.receives)
        {
            let landing = match self.traffic[index].landing {
                Some(landing) => landing,
                None if only.is_some_and(|turn| turn < (step, lane)) => break,
                None => match self.peek(group, peer)? {
                    Some(cargo) => {
                        *self.traffic[index].landing.insert(self.values.expect(plan, value, lane, cargo)?)
                    }
                    None => break,
                },
            };
            // SAFETY: `expect` has made room for the message.
            let progress = unsafe { self.router.to(group, peer).receive(group, peer, landing) }?;
            moved |= progress != Progress::Idle;
            if progress != Progress::Done {
                break;
            }
            bytes += self.values.arrived(plan, value, lane);
            self.traffic[index].landing = None;
            self.traffic[index].receives.pop(&link.receives, self.values.lanes());
            // Summed while it is in the cache.
            // SAFETY: the caller's promise.
            unsafe { self.values.work(plan, TURN_BYTES) }?;
        }
        Ok(moved)
    }
}

//! The executor for groups that span hosts, and for early ranks that work without the others.
//! It runs a rank's [`Relay`](tutti_schedule::plan::relay::Relay)
//! as a flow of messages: each is sent as soon as its value is there, and each sum is made as soon
//! as its operands are.
//!
//! Large data is cut into segments, and a *batch* of them is under way at a time, each in a *lane*.
//! On every link, messages go in the order of step, then lane. So while a rank waits for one lane
//! of a step, its links carry the others.

mod courier;
mod itinerary;
mod values;

pub(crate) use courier::{Courier, Turn};
pub(crate) use itinerary::{Itinerary, NamedRelay, Pace};
pub(crate) use values::Cargo;

use tutti_schedule::Kind;
use tutti_schedule::plan::relay::Link;

use crate::Result;
use crate::call::Buffers;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::transport::Progress;
use values::Values;

/// After this much from one peer, or of own work, the sends get their turn again.
const TURN_BYTES: usize = 64 << 10;
/// How far a paced rank sends ahead.
const LANES_AHEAD: usize = 2;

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
    /// Whether the next send waits for its pace.
    ahead: bool,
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
    pub courier: Courier,
    batch: Batch,
}

#[derive(Default)]
struct Batch {
    values: Values,
    traffic: Vec<Traffic>,
    roll_call: RollCall,
}

// SAFETY: the pointers are only used during a call, which sets them first.
unsafe impl Send for Relayer {}

impl Relayer {
    pub fn new(group: &Group) -> Self {
        Self { courier: Courier::new(group), batch: Batch::default() }
    }

    /// Stops all transfers after a failure. Returns false if some may yet use their buffers.
    pub fn cancel(&mut self, group: &Group) -> bool {
        let stopped = self.courier.router.cancel(group);
        if !stopped {
            std::mem::forget(std::mem::take(&mut self.batch));
        }
        stopped
    }

    /// # Safety
    /// The itinerary must be this rank's for the courier's call, bound to the lengths of `own`. Those buffers
    /// must be valid and left alone until this has succeeded, or [`Self::cancel`] has been called.
    pub unsafe fn run(&mut self, mailbox: &Mailbox, plan: &Itinerary, own: &Buffers) -> Result<()> {
        let (group, kind, batch) = (&mailbox.group, plan.relay().collective.kind(), &mut self.batch);
        let first = if kind.is_rooted() || matches!(kind, Kind::Scan | Kind::Sendrecv | Kind::Custom) {
            1
        } else {
            group.size()
        };
        batch.roll_call = RollCall { to_send: first, to_receive: first, unflushed: false };
        for first in (0..plan.segments).step_by(plan.window) {
            batch.values.begin(plan, own, group.rank, first..plan.segments.min(first + plan.window));
            batch.traffic.clear();
            batch.traffic.resize(plan.relay().links.len(), Traffic::default());
            // SAFETY: the caller's promise.
            self.courier.drive(mailbox, |courier| unsafe { batch.turn(courier, group, plan) })?;
        }
        Ok(())
    }
}

impl Batch {
    unsafe fn turn(&mut self, courier: &mut Courier, group: &Group, plan: &Itinerary) -> Result<Turn> {
        let links = &plan.relay().links;
        // SAFETY: the values point into the caller's buffers, or into their own memory.
        let mut moved = unsafe { self.send_all(courier, group, plan)? | self.values.work(plan, TURN_BYTES)? };
        moved |= self.receive_roll_call(courier, group)?;
        let earliest = self.values.is_full().then(|| self.earliest(links)).flatten();
        for index in 0..links.len() {
            // SAFETY: as above.
            moved |= unsafe { self.receive(courier, group, plan, index, earliest.map(|(turn, _)| turn)) }?;
        }
        Ok(match self.awaited(group, links) {
            None if !self.values.has_work() => Turn::Done,
            Some(rank) if !moved => Turn::Awaits(rank),
            _ => Turn::Moved,
        })
    }

    /// The step and lane of the earliest message that is still to go or come, and its peer. Those that wait for their pace do not count.
    fn earliest(&self, links: &[Link]) -> Option<((usize, usize), usize)> {
        let heads = links.iter().zip(&self.traffic).flat_map(|(link, traffic)| {
            [
                traffic.receives.head(&link.receives),
                traffic.sends.head(&link.sends).filter(|_| !traffic.ahead),
            ]
            .map(|head| Some((head?, link.peer)))
        });
        heads.flatten().map(|((step, lane, _), peer)| ((step, lane), peer)).min_by_key(|&(turn, _)| turn)
    }

    /// The peer that the batch waits for first, if it is not finished.
    fn awaited(&self, group: &Group, links: &[Link]) -> Option<usize> {
        let (RollCall { to_send, to_receive, .. }, n) = (&self.roll_call, group.size());
        let unsent = || {
            links
                .iter()
                .zip(&self.traffic)
                .find(|(_, traffic)| traffic.unflushed || traffic.ahead)
                .map(|(link, _)| link.peer)
        };
        let roll_call = (*to_receive < n)
            .then(|| group.rank + n - to_receive)
            .or((*to_send < n).then(|| group.rank + to_send));
        roll_call.map(|rank| rank % n).or_else(|| self.earliest(links).map(|(_, peer)| peer)).or_else(unsent)
    }

    /// Whether the roll call has yet to use the link over this distance.
    fn is_reserved(next: usize, distance: usize, ranks: usize) -> bool {
        next < ranks && distance >= next && distance.is_power_of_two()
    }

    unsafe fn send_all(&mut self, courier: &mut Courier, group: &Group, plan: &Itinerary) -> Result<bool> {
        let links = &plan.relay().links;
        let (n, mut moved) = (group.size(), false);
        while self.roll_call.to_send < n && self.roll_call.to_send <= self.roll_call.to_receive {
            let (peer, empty) = (
                (group.rank + self.roll_call.to_send) % n,
                courier.envelope(Cargo { bytes: 0, contributions: 1, lowest: 0 }),
            );
            let transport = courier.router.to(group, peer);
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

        let is_paced = |link: &Link| plan.plan.pace != Pace::Free && group.seat_of(link.peer).is_none();
        let awaited_lanes = (links.iter().zip(&self.traffic).filter(|(link, _)| is_paced(link)))
            .filter_map(|(link, traffic)| traffic.receives.head(&link.receives));
        let slowest = awaited_lanes.min();
        let is_ahead = |step, lane| {
            slowest.is_some_and(|(awaited_step, awaited_lane, _)| {
                lane >= awaited_lane + LANES_AHEAD && (step == awaited_step || plan.plan.pace == Pace::Echo)
            })
        };
        for (index, link) in links.iter().enumerate() {
            let peer = link.peer;
            while !Self::is_reserved(self.roll_call.to_send, (peer + n - group.rank) % n, n)
                && let Some((step, lane, value)) = self.traffic[index].sends.head(&link.sends)
            {
                self.traffic[index].ahead = is_ahead(step, lane) && is_paced(link);
                let Some((payload, cargo)) =
                    self.values.get(value, lane).filter(|_| !self.traffic[index].ahead)
                else {
                    break;
                };
                let envelope = courier.envelope(cargo);
                // SAFETY: the value stays as it is until it is released below.
                let progress =
                    unsafe { courier.router.to(group, peer).send(group, peer, &envelope, payload) }?;
                moved |= progress != Progress::Idle;
                if progress != Progress::Done {
                    break;
                }
                self.values.release(value, lane);
                self.traffic[index].sends.pop(&link.sends, self.values.lanes());
                self.traffic[index].unflushed = true;
            }
            if self.traffic[index].unflushed {
                let progress = courier.router.to(group, peer).flush(group, peer)?;
                self.traffic[index].unflushed = progress != Progress::Done;
                moved |= progress != Progress::Idle;
            }
        }
        Ok(moved)
    }

    fn receive_roll_call(&mut self, courier: &mut Courier, group: &Group) -> Result<bool> {
        let (n, distance) = (group.size(), self.roll_call.to_receive);
        if distance >= n {
            return Ok(false);
        }
        let peer = (group.rank + n - distance) % n;
        let Some(cargo) = courier.peek(group, peer)? else { return Ok(false) };
        cargo.check(0)?;
        // SAFETY: there is no payload.
        unsafe { courier.router.to(group, peer).receive(group, peer, std::ptr::dangling_mut()) }?;
        self.roll_call.to_receive *= 2;
        Ok(true)
    }

    /// If memory is short, only the message whose turn is `only` is let in. The earliest message of
    /// the whole group is always such a one, so there is no deadlock.
    unsafe fn receive(
        &mut self,
        courier: &mut Courier,
        group: &Group,
        plan: &Itinerary,
        index: usize,
        only: Option<(usize, usize)>,
    ) -> Result<bool> {
        let link = &plan.relay().links[index];
        let (n, peer) = (group.size(), link.peer);
        let (mut moved, mut bytes) = (false, 0);
        while bytes < TURN_BYTES
            && !Self::is_reserved(self.roll_call.to_receive, (group.rank + n - peer) % n, n)
            && let Some((step, lane, value)) = self.traffic[index].receives.head(&link.receives)
        {
            let landing = match self.traffic[index].landing {
                Some(landing) => landing,
                None if only.is_some_and(|turn| turn < (step, lane)) => break,
                None => match courier.peek(group, peer)? {
                    Some(cargo) => {
                        *self.traffic[index].landing.insert(self.values.expect(plan, value, lane, cargo)?)
                    }
                    None => break,
                },
            };
            // SAFETY: `expect` has made room for the message.
            let progress = unsafe { courier.router.to(group, peer).receive(group, peer, landing) }?;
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

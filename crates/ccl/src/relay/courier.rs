//! The messages of one collective call: their envelopes, and the waiting for them.

use std::time::{Duration, SystemTime};

use super::values::Cargo;
use crate::Result;
use crate::call::Call;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::net::{Vigil, Wait};
use crate::protocol::frames::{Frame, Signature};
use crate::shm::{Awaited, Patience, Visitor, YIELDING};
use crate::transport::{Envelope, Router};

/// Turns without progress before a rank starts to yield.
const SPINS: u32 = 30;
const RANK_BITS: u32 = 16;
/// Until it is measured: 250 Mbit/s, because segments that are too long cost the most time.
const FIRST_SLOWNESS: u8 = 15;

/// The outcome of trying every transfer once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    Moved,
    Awaits(usize),
    /// Nothing has happened for this long, but the rank will soon go on regardless.
    Lingers(Duration),
    Done,
}

pub(crate) struct Courier {
    pub router: Router,
    pub frame: Frame,
    /// When this rank arrived, and the last that it has word from: microseconds of the wall clock, above the rank.
    arrived: u64,
    latest: u64,
    /// The time for a byte, as a power of two of picoseconds: as this rank has last measured it, the
    /// most that it has word of in this call, and the most in the call before, which all ranks know alike.
    own_slowness: u8,
    heard_slowness: u8,
    agreed_slowness: u8,
}

impl Courier {
    pub fn new(group: &Group) -> Self {
        Self {
            router: Router::new(group, Visitor::Collective),
            frame: Frame::default(),
            arrived: 0,
            latest: 0,
            own_slowness: FIRST_SLOWNESS,
            heard_slowness: FIRST_SLOWNESS,
            agreed_slowness: FIRST_SLOWNESS,
        }
    }

    pub fn begin(&mut self, group: &Group, frame: Frame) {
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.arrived = micros << RANK_BITS | group.rank as u64;
        (self.frame, self.latest) = (frame, self.arrived);
        self.agreed_slowness = std::mem::replace(&mut self.heard_slowness, self.own_slowness);
        group.team.iter().for_each(|team| team.note_call(frame));
    }

    pub fn note_speed(&mut self, bytes: usize, time: Duration) {
        self.own_slowness = (time.as_secs_f64() * 1e12 / bytes as f64).log2().round().min(40.0) as u8;
    }

    /// The same on all ranks of a group that spans hosts.
    pub fn seconds_per_byte(&self) -> f64 {
        f64::from(self.agreed_slowness).exp2() * 1e-12
    }

    /// Counts the last arrival, once there has been word from all.
    pub fn note_last_arrival(&self, group: &Group) {
        let waited = Duration::from_micros((self.latest - self.arrived) >> RANK_BITS);
        group.tally.note(&self.frame, usize::from(self.latest as u16), waited);
    }

    pub fn envelope(&self, Cargo { bytes, contributions, lowest }: Cargo) -> Envelope {
        let Frame { number, signature, .. } = self.frame;
        let origin = number << 40
            | u64::from(self.heard_slowness) << 32
            | u64::from(contributions - 1) << 16
            | u64::from(lowest);
        Envelope { bytes, words: [signature as u64, (signature >> 64) as u64, origin, self.latest] }
    }

    /// What the next message from a peer holds, if it has come. It must belong to this very call.
    pub fn peek(&mut self, group: &Group, peer: usize) -> Result<Option<Cargo>> {
        let Some(Envelope { bytes, words: [low, high, origin, latest] }) =
            self.router.to(group, peer).peek(group, peer)?
        else {
            return Ok(None);
        };
        let (Frame { number, sequence, signature, .. }, theirs) =
            (self.frame, Signature::from(low) | Signature::from(high) << 64);
        if theirs != signature || origin >> 40 != number << 40 >> 40 {
            return Err(Call::mismatch(sequence, [(group.rank, signature), (peer, theirs)]));
        }
        self.latest = self.latest.max(latest);
        self.heard_slowness = self.heard_slowness.max((origin >> 32) as u8);
        Ok(Some(Cargo {
            bytes,
            contributions: u32::from((origin >> 16) as u16) + 1,
            lowest: (origin as u16).into(),
        }))
    }

    /// Takes turns until one is the last, and rests while they bring nothing.
    pub fn drive(
        &mut self,
        mailbox: &Mailbox,
        mut turn: impl FnMut(&mut Self) -> Result<Turn>,
    ) -> Result<()> {
        let (group, frame) = (&mailbox.group, self.frame);
        let (mut vigil, mut patience, mut spins) = (Vigil::default(), Patience::default(), 0);
        // A turn that was taken on the way to sleep.
        let mut taken = None;
        loop {
            match taken.take().unwrap_or_else(|| turn(self))? {
                Turn::Done => return Ok(()),
                Turn::Moved => (vigil, patience, spins) = Default::default(),
                Turn::Lingers(waited) if waited < YIELDING => std::thread::yield_now(),
                Turn::Lingers(waited) => std::thread::sleep((waited / 16).min(YIELDING)),
                Turn::Awaits(_) if spins < SPINS && !group.abilities().crowded => spins += 1,
                Turn::Awaits(rank) if group.team.is_some() => {
                    let during = || Call::during(frame.sequence, frame.signature);
                    let awaited = Awaited { rank, to_receive: false };
                    vigil.rest(mailbox, Wait { awaited, call: Some(frame), during: &during }, || {
                        self.router.wakers()
                    })?;
                }
                Turn::Awaits(rank) => mailbox.rest_for_relay(&mut patience, &frame, rank, || {
                    taken = taken
                        .take()
                        .or_else(|| Some(turn(self)).filter(|turn| !matches!(turn, Ok(Turn::Awaits(_)))));
                    taken.is_some()
                })?,
            }
        }
    }
}

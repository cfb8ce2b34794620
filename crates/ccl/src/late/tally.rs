//! Counts whom a rank has waited for.

use std::sync::Mutex;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::call::Call;
use crate::protocol::frames::Frame;
use crate::sync::lock;

/// Ranks that come closer together than this count as on time.
const NOTICEABLE: Duration = Duration::from_micros(50);

/// How late one rank has been.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lateness {
    /// The collective calls in which it came last, by 50 us or more.
    pub times_last: u64,
    /// How long before it another rank had come to those calls, in all, for the rank for which that is most.
    pub others_waited: Duration,
}

#[derive(Default)]
struct Counts {
    by_rank: FxHashMap<usize, Lateness>,
    /// The latest call, whose last rank may yet turn out to be another: its sequence, that rank, and the wait.
    open: Option<(u64, usize, Duration)>,
}

impl Counts {
    fn settle(&mut self) {
        if let Some((_, rank, waited)) = self.open.take() {
            let lateness = self.by_rank.entry(rank).or_default();
            lateness.times_last += 1;
            lateness.others_waited += waited;
        }
    }
}

#[derive(Default)]
pub(crate) struct Tally(Mutex<Counts>);

impl Tally {
    /// Notes that `rank` had not come to a call when this one had been there for `waited`.
    pub fn note(&self, frame: &Frame, rank: usize, waited: Duration) {
        if waited < NOTICEABLE || !Call::is_the_programs(frame.signature) {
            return;
        }
        let mut counts = lock(&self.0);
        match counts.open {
            Some((sequence, _, longer)) if sequence == frame.sequence && longer > waited => return,
            Some((sequence, ..)) if sequence == frame.sequence => {}
            _ => counts.settle(),
        }
        counts.open = Some((frame.sequence, rank, waited));
    }

    /// This rank's view of another, between calls.
    pub fn of(&self, rank: usize) -> Lateness {
        let mut counts = lock(&self.0);
        counts.settle();
        counts.by_rank.get(&rank).copied().unwrap_or_default()
    }

    pub fn clear(&self) {
        *lock(&self.0) = Counts::default();
    }
}

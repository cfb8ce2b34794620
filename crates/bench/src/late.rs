//! Ranks that come late on purpose, and the clock that tells when.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};

use tutti_ccl::Communicator;

use crate::Result;

/// A rank that sleeps before each call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Late {
    /// The rank, or `None` for another one in each call.
    pub rank: Option<usize>,
    /// How long it sleeps.
    pub delay: Duration,
}

impl FromStr for Late {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let parse = || {
            let lower = text.to_ascii_lowercase();
            let (rank, millis) = lower.split_once(':')?;
            let millis: f64 = millis.trim().trim_end_matches("ms").trim().parse().ok()?;
            let rank = if rank.trim() == "random" { None } else { Some(rank.trim().parse().ok()?) };
            Some(Self { rank, delay: Duration::try_from_secs_f64(millis / 1e3).ok()? })
        };
        parse()
            .ok_or_else(|| format!("{text:?} is not a late rank; write RANK:MS or random:MS, such as 3:20"))
    }
}

impl fmt::Display for Late {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank.map_or("random".into(), |rank| rank.to_string());
        write!(f, "{rank}:{}", self.delay.as_nanos() as f64 / 1e6)
    }
}

impl Late {
    /// The rank of each of `late` in one call, of so many ranks. The random ones depend on `call` alone.
    pub fn ranks(late: &[Self], ranks: usize, call: usize) -> std::result::Result<Vec<usize>, String> {
        let mut free: Vec<_> = (0..ranks).collect();
        for rank in late.iter().filter_map(|late| late.rank) {
            match free.binary_search(&rank) {
                Ok(index) => free.remove(index),
                Err(_) if rank < ranks => return Err(format!("late rank {rank} is named twice")),
                Err(_) => {
                    return Err(format!("late rank {rank} is out of range: ranks are 0 to {}", ranks - 1));
                }
            };
        }
        if late.len() >= ranks {
            return Err(format!("of {ranks} rank(s), at least one must be on time"));
        }
        fastrand::Rng::with_seed(call as u64).shuffle(&mut free);
        Ok(late.iter().filter_map(|late| late.rank.or_else(|| free.pop())).collect())
    }
}

/// Nanoseconds on rank 0's clock.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    base: Instant,
    at_base: i64,
}

impl Clock {
    /// No rank leaves a barrier before another has entered it. The wall clocks are trusted as far as they agree with that.
    pub fn synchronize(comm: &Communicator) -> Result<Self> {
        let (base, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut clock = Self { base, at_base: wall.as_nanos() as i64 };
        let (mut least, mut most) = (i64::MIN, i64::MAX);
        for _ in 0..20 {
            let entered = clock.now();
            comm.barrier()?;
            let left = clock.now();
            let mut on_rank_0 = [entered, left];
            comm.broadcast(&mut on_rank_0, 0)?;
            (least, most) = (least.max(on_rank_0[0] - left), most.min(on_rank_0[1] - entered));
        }
        clock.at_base += least.max(most.min(0));
        Ok(clock)
    }

    pub fn now(&self) -> i64 {
        self.at_base + self.base.elapsed().as_nanos() as i64
    }
}

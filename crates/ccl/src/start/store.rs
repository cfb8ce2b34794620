//! Starts a job through a key-value store that the program already has, such as PyTorch's.
//!
//! Each rank tells rank 0 its host, and is told where to meet. Whoever reads an entry removes it, so the
//! same store can start another job.

use std::time::{Duration, Instant};

use super::{Placement, check_place};
use crate::net::{self, Invitation};
use crate::shm::NAP;
use crate::{Communicator, Error, Result, Settings, interrupt};

/// A store that all ranks of a job can reach, and that no other job uses at the same time.
pub trait Store {
    /// Makes an entry.
    fn put(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Removes and returns an entry, if it is there yet.
    fn take(&self, key: &str) -> Result<Option<Vec<u8>>>;
}

struct Counter<'a> {
    store: &'a dyn Store,
    rank: usize,
    size: usize,
    timeout: Duration,
}

impl Counter<'_> {
    /// The entry of each of the ranks under a topic. If some never come, `from` names their authors.
    fn collect(&self, topic: &str, mut ranks: Vec<usize>, from: fn(usize) -> usize) -> Result<Vec<Vec<u8>>> {
        let (began, mut entries) = (Instant::now(), Vec::new());
        loop {
            for rank in std::mem::take(&mut ranks) {
                match self.store.take(&format!("{topic}/{rank}"))? {
                    Some(entry) => entries.push(entry),
                    None => ranks.push(rank),
                }
            }
            if ranks.is_empty() {
                return Ok(entries);
            }
            if began.elapsed() >= self.timeout {
                let missing = ranks.into_iter().map(from).collect();
                return Err(Error::Timeout {
                    rank: self.rank,
                    missing,
                    waited: self.timeout,
                    during: "start-up".into(),
                });
            }
            interrupt::check()?;
            std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(500), 5 * NAP));
        }
    }

    /// Gives all ranks the value of rank 0.
    fn announce(&self, topic: &str, value: &mut Vec<u8>) -> Result<()> {
        if self.rank == 0 {
            return (1..self.size).try_for_each(|rank| self.store.put(&format!("{topic}/{rank}"), value));
        }
        *value = self.collect(topic, vec![self.rank], |_| 0)?.remove(0);
        Ok(())
    }
}

pub(crate) fn through(
    store: &dyn Store,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Communicator> {
    check_place(rank, size)?;
    let (counter, host) =
        (Counter { store, rank, size, timeout: settings.timeout }, net::host_identity(settings));
    // Only a job on one host gets a name.
    let mut name = Vec::new();
    if rank != 0 {
        store.put(&format!("host/{rank}"), host.as_bytes())?;
    } else if counter
        .collect("host", (1..size).collect(), |rank| rank)?
        .iter()
        .all(|other| other == host.as_bytes())
    {
        name.extend(net::random::<16>().map_err(Error::system("get random bytes"))?);
    }
    counter.announce("name", &mut name)?;
    let share = |card: &mut Vec<u8>| counter.announce("card", card);
    let invitation =
        name.is_empty().then(|| Invitation::passed_round(rank == 0, None, None, share)).transpose()?;
    super::process(&Placement::new(rank, size, format!("{name:x?}")), settings, invitation)
}

//! Tests of the library through its public API, with threads and with real processes.

mod allocations;
mod failures;
mod hosts;
#[path = "../../../../tests/support/job.rs"]
mod job;
mod late;
mod messages;
mod mismatches;
mod neighbours;
mod nonblocking;
mod numerics;
#[path = "../../../../tests/support/peers.rs"]
mod peers;
#[path = "../../../../tests/support/random_schedule.rs"]
mod random_schedule;
mod reference;
mod results;
#[path = "../../../../tests/support/skip.rs"]
mod skip;
mod start;
mod stress;
mod transports;

use std::time::Duration;

use tutti_ccl::{Communicator, Settings};

/// Short enough that a hang is a failure, and long enough for a busy machine.
fn settings() -> Settings {
    Settings::default().with_timeout(Duration::from_secs(60))
}

fn threads_with<R: Send>(
    ranks: usize,
    settings: &Settings,
    rank: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let comms = Communicator::threads(ranks, settings).unwrap();
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(|| rank(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn threads<R: Send>(ranks: usize, rank: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    threads_with(ranks, &settings(), rank)
}

//! Model-checks the lock-free protocols. The library's own source files are compiled here against
//! loom, which tries every interleaving and every reordering that the memory model allows, and
//! fails on a data race or on a sleeper that nobody wakes.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/protocol/mod.rs"]
mod protocol;

mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = Default::default();
    }

    /// Without a time limit, so that a lost wake-up is a deadlock.
    pub fn futex_wait(word: &AtomicU32, expected: u32, _limit: std::time::Duration) {
        let guard = KERNEL.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(KERNEL.1.wait(guard));
        }
    }

    pub fn futex_wake(_word: &AtomicU32) {
        let _guard = KERNEL.0.lock().unwrap();
        KERNEL.1.notify_all();
    }

    /// Makes the lock before any thread starts, so that making it orders nothing.
    pub fn boot() {
        drop(KERNEL.0.lock());
    }
}

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use protocol::alarm::{Alarm, Visit};
use protocol::bell::Bell;
use protocol::frames::{Board, Cursor, DEPTH, Frame, Header, Signature};
use protocol::ring::{Reader, Receipt, Stamp, Writer};

/// Runs `rank` on so many threads, in every execution with at most `preemptions`.
fn explore<S: 'static>(ranks: usize, preemptions: usize, shared: fn() -> S, rank: fn(&S, usize)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.max_branches = 10_000;
    model.check(move || {
        sync::boot();
        let shared = Arc::new(shared());
        let spawn = |(index, shared): (usize, Arc<S>)| loom::thread::spawn(move || rank(&shared, index));
        let others: Vec<_> = (1..ranks).map(|index| (index, shared.clone())).map(spawn).collect();
        rank(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Plain memory, whose races loom reports.
#[derive(Default)]
struct Plain(UnsafeCell<u64>);

impl Plain {
    fn set(&self, value: u64) {
        // SAFETY: loom checks that no other access is concurrent.
        self.0.with_mut(|cell| unsafe { *cell = value });
    }

    fn get(&self) -> u64 {
        // SAFETY: loom checks that no write is concurrent.
        self.0.with(|cell| unsafe { *cell })
    }
}

#[derive(Default)]
struct Group {
    slots: [[(Header, Plain); DEPTH]; 3],
    bells: [Bell; 3],
    lanes: [Plain; 2],
}

impl Group {
    fn stage(&self, rank: usize, frame: u64) -> &Plain {
        &self.slots[rank][frame as usize % DEPTH].1
    }
}

impl Board for Group {
    type Error = (u64, usize);
    type Patience = ();

    fn header(&self, rank: usize, frame: u64) -> &Header {
        &self.slots[rank][frame as usize % DEPTH].0
    }

    fn bell(&self, rank: usize) -> &Bell {
        &self.bells[rank]
    }

    fn spin(&self, (): &mut ()) -> bool {
        false
    }

    fn rest(
        &self,
        (): &mut (),
        _: &Frame,
        rank: usize,
        changed: impl Fn() -> bool,
    ) -> Result<(), Self::Error> {
        self.bells[rank].sleep(Duration::MAX, changed);
        Ok(())
    }

    fn mismatch(&self, frame: &Frame, rank: usize, _: Signature) -> Self::Error {
        (frame.sequence, rank)
    }
}

/// One frame of a broadcast from rank 0, as the executor runs it.
fn broadcast(
    group: &Group,
    cursor: &mut Cursor,
    rank: usize,
    signature: Signature,
) -> Result<(), (u64, usize)> {
    let frame = cursor.frame() + 1;
    cursor.open(frame, signature);
    if rank == 0 {
        group.stage(0, frame).set(frame);
        cursor.signal(group, 1);
    } else {
        cursor.signal(group, 0);
        cursor.wait(group, [(0, 1)].into_iter(), |_| ())?;
        assert_eq!(group.stage(0, frame).get(), frame);
        cursor.meet_all(group, |_| ())?;
    }
    cursor.close(group)
}

#[test]
fn a_root_that_runs_ahead_never_overwrites_what_is_still_read() {
    explore(2, 2, Group::default, |group, rank| {
        let mut cursor = Cursor::new(rank, 2);
        (0..DEPTH as Signature + 2).for_each(|call| broadcast(group, &mut cursor, rank, call).unwrap());
    });
}

#[test]
fn three_ranks_lose_no_wake_up() {
    explore(3, 2, Group::default, |group, rank| {
        broadcast(group, &mut Cursor::new(rank, 3), rank, 7).unwrap()
    });
}

#[test]
fn traded_lanes_need_no_further_synchronization() {
    explore(2, 3, Group::default, |group, rank| {
        let mut cursor = Cursor::new(rank, 2);
        for frame in 1..=3 {
            cursor.open(frame, 7);
            let outgoing = (rank + frame as usize) % 2;
            group.lanes[outgoing].set(frame * 10 + rank as u64);
            cursor.signal(group, 1);
            cursor.wait(group, [(1 - rank, 1)].into_iter(), |_| ()).unwrap();
            assert_eq!(group.lanes[1 - outgoing].get(), frame * 10 + 1 - rank as u64);
            cursor.close(group).unwrap();
        }
    });
}

#[test]
fn a_mismatch_reaches_the_receiver_at_once_and_the_sender_in_its_next_call() {
    explore(2, 4, Group::default, |group, rank| {
        let mut cursor = Cursor::new(rank, 2);
        let first = broadcast(group, &mut cursor, rank, (rank as Signature) << 64);
        let outcome = first.and_then(|()| broadcast(group, &mut cursor, rank, 7));
        assert_eq!((first.is_ok(), outcome), (rank == 0, Err((1, 1 - rank))));
        // Failing a group rings its bells.
        group.bells[rank].ring();
    });
}

#[test]
fn a_ring_delivers_in_order_and_reuses_no_cell_early() {
    type Channel = ([(Stamp, Plain); 2], Receipt, [Bell; 2]);
    explore(2, 3, Channel::default, |(cells, receipt, bells), rank| {
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        for message in 1..=4 {
            if rank == 0 {
                while writer.next_cell(receipt, 2).is_none() {
                    bells[0].sleep(Duration::MAX, || writer.next_cell(receipt, 2).is_some());
                }
                let (stamp, data) = &cells[writer.next_cell(receipt, 2).unwrap()];
                data.set(message);
                writer.publish(stamp);
            } else {
                let (stamp, data) = &cells[reader.next_cell(2)];
                while !reader.is_filled(stamp) {
                    bells[1].sleep(Duration::MAX, || reader.is_filled(stamp));
                }
                assert_eq!(data.get(), message);
                reader.release(receipt);
            }
            bells[1 - rank].ring();
        }
    });
}

#[test]
fn a_buffer_that_was_taken_back_is_not_visited() {
    explore(2, 5, <(Alarm, Visit, Plain)>::default, |(alarm, visit, buffer), rank| {
        if rank == 0 {
            alarm.raise(1);
            while visit.is_under_way() {
                loom::thread::yield_now();
            }
            buffer.set(1);
        } else {
            visit.begin();
            if alarm.admits(1) {
                buffer.set(2);
            }
            visit.end();
        }
    });
}

//! Calls that go on in the background.

use std::time::{Duration, Instant};

use tutti_ccl::{Communicator, Error, Op};

use crate::threads;

pub fn work_finishes_while_the_caller_does_nothing(comm: Communicator) {
    let n = comm.size();
    let sum = comm.iallreduce(vec![1u32; 1 << 21], Op::Sum);
    let receive = comm.irecv(vec![0u8; 1 << 25], (comm.rank() + n - 1) % n, 0);
    let send = comm.isend(vec![5u8; 1 << 25], (comm.rank() + 1) % n, 0);
    // `is_done` only looks.
    let began = Instant::now();
    while !(sum.is_done() && receive.is_done() && send.is_done()) {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(sum.wait().unwrap().iter().all(|&element| element == n as u32));
    assert!(receive.wait().unwrap().0.iter().all(|&element| element == 5));
}

#[test]
fn calls_keep_their_order_however_each_rank_makes_them() {
    threads(4, |comm| {
        let mut pending = Vec::new();
        for call in 0..300u32 {
            let mut data = vec![call; call as usize * 20 + 1];
            match (call as usize / 3 + comm.rank()) % 4 {
                0 => {
                    comm.allreduce(&mut data, Op::Sum).unwrap();
                    assert_eq!(data[0], 4 * call);
                }
                1 => std::mem::forget(comm.iallreduce(data, Op::Sum)),
                2 => pending.push((call, comm.spawn(|comm| comm.iallreduce(data, Op::Sum).wait()))),
                _ => pending.push((call, comm.iallreduce(data, Op::Sum))),
            }
        }
        comm.barrier().unwrap();
        pending
            .into_iter()
            .rev()
            .for_each(|(call, request)| assert_eq!(request.wait().unwrap()[0], 4 * call));
    });
}

#[test]
fn a_dropped_send_still_arrives() {
    threads(2, |comm| {
        let mut buffer = vec![0u8; 1 << 22];
        if comm.rank() == 0 {
            drop(comm.isend(vec![9u8; 1 << 22], 1, 0));
        } else {
            comm.recv(&mut buffer, 0, 0).unwrap();
            assert!(buffer.iter().all(|&element| element == 9));
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_panic_in_the_background_is_an_error_on_all_ranks() {
    threads(2, |comm| {
        let outcome =
            comm.spawn(|comm| if comm.rank() == 1 { panic!("on purpose") } else { comm.barrier() }).wait();
        assert!(matches!(outcome, Err(Error::Aborted { rank: 1, .. })), "{outcome:?}");
    });
}

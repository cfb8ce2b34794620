//! Tagged sends and receives.

use fastrand::Rng;
use tutti_ccl::{Communicator, Error, SingleCopy};

use crate::{settings, threads, threads_with};

fn payload(rank: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| at.wrapping_mul(2_654_435_761) ^ rank as u32).collect()
}

pub fn all_patterns(comm: Communicator) {
    let (me, n) = (comm.rank(), comm.size());
    let (next, previous) = ((me + 1) % n, (me + n - 1) % n);
    for len in [0, 1, 26, 27, 4095, 4096, 70_001, 3_000_001] {
        let (mine, theirs) = (payload(me, len), payload(previous, len));
        let mut buffer = vec![0; len + 3];

        // Everybody sends first.
        comm.send(&mine, next, 1).unwrap();
        assert_eq!(comm.recv(&mut buffer, previous, 1), Ok(len));
        assert!(buffer[..len] == theirs && buffer[len..] == [0; 3]);

        let mut shared = comm.alloc(len).unwrap();
        shared.copy_from_slice(&mine);
        buffer.fill(0);
        assert_eq!(comm.sendrecv(&shared, next, &mut buffer, previous, 2), Ok(len));
        assert!(buffer[..len] == theirs);

        // The receive comes only after a collective that the sender has yet to join.
        if me == 0 {
            comm.send(&mine, next, 3).unwrap();
        }
        comm.barrier().unwrap();
        if previous == 0 {
            assert_eq!(comm.recv(&mut buffer, 0, 3), Ok(len));
        }

        let receive = comm.irecv(vec![0; len], previous, 4);
        let send = comm.isend(mine.clone(), next, 4);
        assert!(send.wait().unwrap() == mine && receive.wait().unwrap() == (theirs, len));
    }

    // Tags are taken in any order, and within a tag messages keep theirs.
    let mut rng = Rng::with_seed(5);
    let mut messages: Vec<_> =
        (0..200).map(|index| (rng.u32(..5), index, rng.usize(..60_000) >> rng.usize(..14))).collect();
    messages.iter().for_each(|&(tag, index, len)| comm.send(&payload(index, len), next, tag).unwrap());
    messages.sort_by_key(|&(tag, ..)| std::cmp::Reverse(tag));
    let receives: Vec<_> =
        messages.iter().map(|&(tag, _, len)| comm.irecv(vec![0; len], previous, tag)).collect();
    for (receive, (_, index, len)) in receives.into_iter().zip(messages).rev() {
        assert!(receive.wait().unwrap() == (payload(index, len), len));
    }
}

/// Rank 1 has left by the time that the others send.
pub fn from_any_rank(comm: Communicator) {
    let (me, n) = (comm.rank(), comm.size());
    if me != 0 {
        std::thread::sleep(std::time::Duration::from_millis(if me == 1 { 0 } else { 400 }));
        comm.send(&[me as u8], 0, 2).unwrap();
        return comm.send(&payload(me, 70_000 + me), 0, 1).unwrap();
    }
    let (mut buffer, mut heard) = (vec![0; 80_000], Vec::new());
    for _ in 1..n {
        let (source, len) = comm.recv_any(&mut buffer, 1).unwrap();
        assert!(buffer[..len] == payload(source, 70_000 + source));
        heard.push(source);
    }
    heard.extend((1..n).map(|_| comm.recv_any(&mut [0u8], 2).unwrap().0));
    heard.sort_unstable();
    assert_eq!(heard, Vec::from_iter((1..n).flat_map(|rank| [rank; 2])));
}

#[test]
fn a_receive_from_any_rank_outlasts_those_that_leave() {
    threads(4, from_any_rank);
    let lonely = threads(2, |comm| (comm.rank() == 0).then(|| comm.recv_any(&mut [0u8], 0)));
    assert_eq!(lonely[0], Some(Err(Error::PeerLeft { rank: 1 })));
}

#[test]
fn no_pattern_deadlocks_between_threads() {
    for ranks in [1, 2, 3, 6] {
        threads(ranks, all_patterns);
        threads_with(ranks, &settings().with_single_copy(SingleCopy::Never), all_patterns);
    }
}

#[test]
fn a_message_outlives_its_sender() {
    let mut comms = Communicator::threads(2, &settings()).unwrap();
    comms.pop().unwrap().send(&[7u8], 0, 0).unwrap();
    let mut buffer = [0u8];
    assert_eq!((comms[0].recv(&mut buffer, 1, 0), buffer), (Ok(1), [7]));
    assert_eq!(comms[0].recv(&mut buffer, 1, 0), Err(Error::PeerLeft { rank: 1 }));
}

#[test]
fn a_message_that_does_not_fit_is_an_error() {
    for (len, cause) in
        [(3, "rank 0 sent 3 x i32 with tag 9, but the receive has room for 2 x i32"), (2, "room for 2 x f32")]
    {
        let comm = Communicator::threads(1, &settings()).unwrap().remove(0);
        comm.send(&vec![1i32; len], 0, 9).unwrap();
        let error = if len == 3 { comm.recv(&mut [0i32; 2], 0, 9) } else { comm.recv(&mut [0f32; 2], 0, 9) }
            .unwrap_err();
        assert!(error.to_string().ends_with(cause), "{error}");
    }
}

//! Every collective gives the reference's result, on every path.

use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use tutti_ccl::{Communicator, Op, SingleCopy};

use crate::job::processes;
use crate::reference::random_call;
use crate::{settings, threads, threads_with};

pub fn random_calls(comm: &Communicator, calls: usize, seed: u64) {
    let mut rng = Rng::with_seed(seed * 100 + comm.size() as u64);
    (0..calls).for_each(|_| random_call(comm, &mut rng));
}

#[test]
fn threads_match_the_reference() {
    for ranks in 1..=9 {
        threads(ranks, |comm| random_calls(&comm, 300, 1));
        threads_with(ranks, &settings().with_single_copy(SingleCopy::Never), |comm| {
            random_calls(&comm, 200, 2)
        });
    }
}

#[test]
fn processes_match_the_reference() {
    processes(&[2, 3, 4, 5, 6, 7, 8, 9], &[], |comm| random_calls(&comm, 250, 3));
}

#[test]
fn processes_match_the_reference_with_single_copy() {
    processes(&[2, 3, 5, 8], &[("TUTTI_SINGLE_COPY", "on")], |comm| random_calls(&comm, 300, 4));
}

/// For 7 ranks.
pub fn sub_groups(comm: Communicator) {
    let group = comm.split(comm.rank() % 2, 100 - comm.rank()).unwrap();
    let mut members = vec![0; group.size()];
    group.allgather_into(&[comm.rank() as u32], &mut members).unwrap();
    assert_eq!(members, if comm.rank().is_multiple_of(2) { vec![6, 4, 2, 0] } else { vec![5, 3, 1] });
    let inner = group.split(group.rank() / 2, 0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || random_calls(&group, 40, 5));
        random_calls(&comm, 40, 6);
    });
    drop(comm);
    random_calls(&inner, 40, 7);
}

#[test]
fn many_ranks_work() {
    threads(70, |comm| {
        for len in [3, 5000] {
            let mut data = vec![comm.rank() as f32; len];
            comm.allreduce(&mut data, Op::Avg).unwrap();
            assert_eq!(data, vec![34.5; len]);
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    let entered = AtomicUsize::new(0);
    threads(5, |comm| {
        for round in 1..=300 {
            entered.fetch_add(1, Ordering::Relaxed);
            comm.barrier().unwrap();
            assert!(entered.load(Ordering::Relaxed) >= 5 * round);
        }
    });
}

/// For 2 ranks.
pub fn counts_past_two_to_the_31(comm: Communicator) {
    const LEN: usize = (1 << 31) + 7;
    let (me, other) = (comm.rank(), 1 - comm.rank());
    let marks = [0, 1 << 30, 1 << 31, LEN - 1];
    let mut data = vec![0u8; LEN];
    marks.iter().zip(1..).for_each(|(&at, value)| data[at] = value << me);
    comm.allreduce(&mut data, Op::Sum).unwrap();
    assert_eq!(marks.map(|at| data[at]), [3, 6, 9, 12]);

    data[LEN - 1] = me as u8;
    comm.alltoallv(&mut data, &[other, me].map(|own| if own == 1 { 0 } else { LEN })).unwrap();
    assert_eq!(marks.map(|at| data[at]), [3, 6, 9, other as u8]);

    if me == 0 {
        comm.send(&data, 1, 0).unwrap()
    } else {
        assert_eq!(comm.recv(&mut data, 0, 0), Ok(LEN))
    }
    assert_eq!(data[LEN - 1], 1);
}

#[test]
fn a_custom_collective_runs_also_where_it_is_a_built_in_one() {
    use tutti_ccl::schedule::{Collective, Multiroot};
    for roots in [&[2][..], &[2, 0]] {
        let collective = Collective::multiroot(Multiroot::Broadcast, 3, roots).unwrap();
        let schedule = crate::random_schedule::random_schedule(collective, &mut fastrand::Rng::with_seed(1))
            .verify()
            .unwrap();
        crate::threads(3, |comm| {
            comm.use_schedule(schedule.clone()).unwrap();
            let (input, mut output) =
                (vec![comm.rank(); 50 * collective.input_blocks(comm.rank())], vec![9u64; 50 * roots.len()]);
            comm.custom_into(
                &input.iter().map(|&rank| rank as u64).collect::<Vec<_>>(),
                &mut output,
                50,
                Op::Sum,
            )
            .unwrap();
            assert!(output.chunks(50).zip(roots).all(|(block, &root)| block == [root as u64; 50]));
        });
    }
}

//! Promise 1: right or an error.

use tutti_ccl::{Algorithm, Communicator, Error, Kind, Op, Result, bf16, f16};

use crate::threads;

/// Makes the last rank differ in the second call of a new group. Every rank must fail in that call.
fn expect(parent: &Communicator, usual: &str, odd: &str, call: impl Fn(&Communicator, bool) -> Result<()>) {
    let comm = parent.split(0, 0).unwrap();
    comm.barrier().unwrap();
    let last = comm.size() - 1;
    let error = call(&comm, comm.rank() == last).unwrap_err();
    let Error::Mismatch { sequence: 2, ranks, calls } = &error else { panic!("{error}") };
    assert!(ranks[1] == last && calls[0] == usual && calls[1].ends_with(odd), "{error}");
    assert_eq!(comm.barrier(), Err(error), "a failed communicator refuses further work");
}

pub fn all_mismatches(comm: Communicator) {
    let sum = |count: usize| format!("allreduce({count} x f32, sum)");
    // Neighbouring counts on both sides of every threshold, and counts that take different paths.
    let edges = (0..=18)
        .map(|power| 1usize << power)
        .chain([26, 683])
        .flat_map(|edge| [(edge, edge - 1), (edge, edge + 1)]);
    for (usual, odd) in edges.chain([(409_600, 409_598), (1, 1 << 20), (1 << 20, 1)]) {
        expect(&comm, &sum(usual), &sum(odd), |comm, differs| {
            comm.allreduce(&mut vec![1f32; if differs { odd } else { usual }], Op::Sum)
        });
        expect(&comm, &sum(usual), &sum(odd), |comm, differs| {
            comm.allreduce(&mut comm.alloc::<f32>(if differs { odd } else { usual })?, Op::Sum)
        });
    }
    expect(&comm, &sum(4), "allreduce(4 x i32, sum)", |comm, differs| match differs {
        true => comm.allreduce(&mut [1i32; 4], Op::Sum),
        false => comm.allreduce(&mut [1f32; 4], Op::Sum),
    });
    expect(&comm, "allreduce(4 x f16, sum)", "allreduce(4 x bf16, sum)", |comm, differs| match differs {
        true => comm.allreduce(&mut [bf16::ONE; 4], Op::Sum),
        false => comm.allreduce(&mut [f16::ONE; 4], Op::Sum),
    });
    expect(&comm, &sum(4), "allreduce(4 x f32, max)", |comm, differs| {
        comm.allreduce(&mut [1f32; 4], if differs { Op::Max } else { Op::Sum })
    });
    expect(&comm, "reduce(4 x u8, sum, root 1)", "reduce(4 x u8, sum, root 0)", |comm, differs| {
        comm.reduce(&mut [1u8; 4], Op::Sum, usize::from(!differs))
    });
    // Nobody sends, because each takes another for the root.
    expect(&comm, "broadcast(4 x u8, root 1)", "broadcast(4 x u8, root 0)", |comm, differs| {
        comm.broadcast(&mut [1u8; 4], usize::from(!differs)).and_then(|()| comm.barrier())
    });
    expect(&comm, &sum(6), "allgather(1 x f32 per rank)", |comm, differs| match differs {
        true => comm.allgather(&mut vec![1f32; comm.size()]),
        false => comm.allreduce(&mut [1f32; 6], Op::Sum),
    });
    expect(
        &comm,
        "barrier",
        "split",
        |comm, differs| if differs { comm.split(0, 0).map(drop) } else { comm.barrier() },
    );
    expect(&comm, &sum(9), "with another algorithm", |comm, differs| {
        comm.use_algorithm(Kind::Allreduce, if differs { Algorithm::Binomial } else { Algorithm::Ring })?;
        comm.allreduce(&mut [1f32; 9], Op::Sum)
    });
    expect(&comm, "allgatherv(5 x u8 in all)", "with other counts or another algorithm", |comm, differs| {
        let mut counts = vec![0; comm.size()];
        counts[usize::from(differs)] = 5;
        comm.allgatherv(&mut [0u8; 5], &counts)
    });
}

#[test]
fn every_thread_gets_an_error_that_names_both_calls() {
    threads(5, all_mismatches);
}

#[test]
fn a_rank_that_only_sends_hears_at_the_latest_in_its_next_call() {
    for len in [1, 1 << 20] {
        threads(2, |comm| {
            let both_are_roots = comm.broadcast(&mut vec![0u8; len], comm.rank());
            let error = both_are_roots.and_then(|()| comm.broadcast(&mut [0u8], comm.rank())).unwrap_err();
            let call = |root| format!("broadcast({len} x u8, root {root})");
            assert_eq!(error, Error::Mismatch { sequence: 1, ranks: [0, 1], calls: [call(0), call(1)] });
        });
    }
}

#[test]
fn alltoallv_names_the_pair_that_disagrees() {
    threads(3, |comm| {
        let expected = [1, 1, if comm.rank() == 1 { 2 } else { 1 }];
        let error = comm
            .alltoallv_into(&[0u8; 3], &[1; 3], &mut vec![0; expected.iter().sum()], &expected)
            .unwrap_err();
        let cause = "rank 2 called alltoallv sending 1 elements to rank 1, but rank 1 called alltoallv expecting 2 from rank 2";
        assert!(error.to_string().ends_with(cause), "{error}");
    });
}

#[test]
fn a_wrong_argument_on_one_rank_fails_all_with_its_cause() {
    type Call = fn(&Communicator) -> Result<()>;
    let calls: [(Call, &str); 8] = [
        (
            |comm| comm.allreduce_into(&[1; 4], &mut [0; 3], Op::Sum),
            "needs an output of 4 elements on this rank, not 3",
        ),
        (|comm| comm.allreduce(&mut [1.0], Op::Xor), "xor is a bitwise operator, and f64 is not an integer"),
        (|comm| comm.broadcast(&mut [1], 2), "root 2 is out of range"),
        (|comm| comm.reduce_into(&[1], &mut [1], Op::Sum, usize::MAX), "is out of range"),
        (|comm| comm.alltoall(&mut [1; 3]), "cannot cut 3 elements into 2 equal blocks"),
        (|comm| comm.allgatherv(&mut [1; 3], &[3]), "needs a count for each of the 2 ranks, not 1"),
        (|comm| comm.gatherv_into(&[1], &mut [], &[usize::MAX, 1], 0), "more elements than any memory holds"),
        (|comm| comm.send(&[1], 5, 0), "rank 5 is out of range"),
    ];
    for (call, cause) in calls {
        let errors = threads(2, |comm| {
            comm.barrier().unwrap();
            if comm.rank() == 1 { call(&comm) } else { comm.barrier() }.unwrap_err()
        });
        assert!(matches!(&errors[1], Error::Invalid(text) if text.contains(cause)), "{}", errors[1]);
        assert_eq!(errors[0], Error::Aborted { rank: 1, reason: errors[1].to_string() });
    }
}

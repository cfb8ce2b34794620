//! Working ahead of late ranks changes no bit.

use std::time::Duration;

use tutti_ccl::{Algorithm, DType, Kind, LateRanks, Op};

use crate::case::{Case, Floats};
use crate::rig::{Rank, on};

/// Returns the ranks that the others began without.
fn call(
    rank: &mut Rank,
    case: &Case,
    memory: &mut tutti_cuda::GpuBuffer<u8>,
    late: &[usize],
    delay_ms: u64,
) -> Vec<usize> {
    let (comm, stream) = (rank.comm, rank.stream.clone());
    case.check_after(rank, Some(memory), || {
        stream.synchronize().unwrap();
        comm.barrier().unwrap();
        std::thread::sleep(Duration::from_millis(if late.contains(&comm.rank()) { delay_ms } else { 0 }));
    });
    rank.gpu.last_route().unwrap().late_ranks
}

#[test]
fn ranks_find_out_who_is_late() {
    on(&["threads 8 on-1", "processes 4 on-1", "processes 4 on-1 apart", "threads 4 on-2"], |rank| {
        let (mut memory, ranks) = (rank.gpu.alloc::<u8>(40 << 20).unwrap(), rank.comm.size());
        let case = Case::new(Kind::Allreduce, DType::F32, Op::Sum, 4_200_001);
        call(rank, &case, &mut memory, &[], 0);
        // With few cores, another rank may really be late too.
        for (case, late) in [(&case, 0), (&Case { in_place: !0, skew: 1, ..case.clone() }, ranks - 2)] {
            assert!(call(rank, case, &mut memory, &[late], 500).contains(&late));
        }
        // These arrive in the middle of the early work, or before it.
        for (late, delay_ms) in [(&[1][..], 1), (&[3], 4), (&[1, 2], 30)] {
            call(rank, &Case { in_place: 6, ..case.clone() }, &mut memory, late, delay_ms);
        }
        call(rank, &Case::new(Kind::Allreduce, DType::Bf16, Op::Avg, 8_400_001), &mut memory, &[2], 100);
        assert!(rank.comm.lateness().unwrap()[0].times_last > 0);
    });
}

#[test]
fn named_ranks_and_late_schedules_run_in_halves() {
    on(&["threads 5 on-1", "processes 3 on-1", "processes 3 on-1 apart", "processes 5 on-2"], |rank| {
        let mut memory = rank.gpu.alloc::<u8>(4 << 20).unwrap();
        for (algorithm, late, in_halves) in [
            (Algorithm::TwoHop, 0, true),
            (Algorithm::Stragglar, 1, true),
            (Algorithm::LateBroadcast, 2, false),
        ] {
            rank.comm.use_algorithm(Kind::Allreduce, algorithm).unwrap();
            rank.comm.expect_late(LateRanks::Known(vec![late])).unwrap();
            for (dtype, op, in_place, delay_ms) in
                [(DType::F32, Op::Sum, 0, 20), (DType::Bf16, Op::Avg, !0, 0)]
            {
                let floats = if algorithm == Algorithm::TwoHop { Floats::Random } else { Floats::Whole };
                let case = Case { in_place, floats, ..Case::new(Kind::Allreduce, dtype, op, 300_007) };
                assert_eq!(
                    call(rank, &case, &mut memory, &[late], delay_ms) == [late],
                    in_halves,
                    "{algorithm}"
                );
            }
        }
    });
}

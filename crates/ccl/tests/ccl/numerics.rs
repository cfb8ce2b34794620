//! Promise 3: the same bits.

use std::time::Duration;

use fastrand::Rng;
use tutti_ccl::{Algorithm, Kind, Op, bf16, f16};

use crate::job::processes;
use crate::threads;

#[test]
fn sums_have_the_same_bits_at_any_size_and_offset_in_any_memory_whoever_is_late() {
    processes(&[3, 4, 8], &[], |comm| {
        let vector = |rank| {
            let mut rng = Rng::with_seed(rank as u64);
            [(); 13].map(|()| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-3..4)))
        };
        fn tree(terms: &[f32]) -> f32 {
            let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
            if left.is_empty() { right[0] } else { tree(left) + tree(right) }
        }
        let terms = |at: usize| (0..comm.size()).map(|rank| vector(rank)[at]).collect::<Vec<_>>();
        let expected: Vec<_> = (0..13).map(|at| tree(&terms(at)).to_bits()).collect();
        let mut delays = Rng::with_seed(comm.rank() as u64 + 99);
        for copies in [1, 5, 100, 3000, 400_000] {
            let mut at_root = vector(comm.rank()).repeat(copies);
            comm.reduce(&mut at_root, Op::Sum, 1).unwrap();
            assert!(comm.rank() != 1 || bytemuck::cast_slice::<f32, u32>(&at_root[..13]) == expected);
            let mut ordinary = vector(comm.rank()).repeat(copies);
            let mut shared = comm.alloc(ordinary.len()).unwrap();
            shared.copy_from_slice(&ordinary);
            for data in [&mut ordinary[..], &mut shared[..]] {
                std::thread::sleep(Duration::from_millis(delays.u64(..8)));
                comm.allreduce(data, Op::Sum).unwrap();
                assert!(data.chunks(13).all(|copy| bytemuck::cast_slice::<f32, u32>(copy) == expected));
            }
        }
    });
}

#[test]
fn narrow_types_are_rounded_once_under_every_algorithm() {
    threads(8, |comm| {
        for algorithm in Algorithm::all_for(Kind::Allreduce) {
            comm.use_algorithm(Kind::Allreduce, algorithm).unwrap();
            for large_rank in 0..8 {
                let mut sums = [bf16::from_f32(if comm.rank() == large_rank { 256.0 } else { 1.0 }); 333];
                comm.allreduce(&mut sums, Op::Sum).unwrap();
                assert_eq!(sums, [bf16::from_f32(264.0); 333], "{algorithm}");
            }
            let (mut halves, mut bytes) = ([f16::from_f32(60_000.0); 333], [250u8; 333]);
            comm.allreduce(&mut halves, Op::Avg).unwrap();
            comm.allreduce(&mut bytes, Op::Avg).unwrap();
            assert_eq!((halves, bytes), ([f16::from_f32(60_000.0); 333], [250; 333]), "{algorithm}");
        }
    });
}

#[test]
fn nan_and_the_sign_of_zero_win_from_any_rank() {
    threads(4, |comm| {
        for special_rank in 0..4 {
            let pick =
                |special: f32, plain: f32| [if comm.rank() == special_rank { special } else { plain }; 45];
            for (op, zero) in [(Op::Min, -0.0f32), (Op::Max, 0.0)] {
                let (mut nans, mut zeros) = (pick(f32::NAN, comm.rank() as f32), pick(zero, -zero));
                comm.allreduce(&mut nans, op).unwrap();
                comm.allreduce(&mut zeros, op).unwrap();
                assert!(nans.iter().all(|value| value.is_nan()));
                assert_eq!(zeros.map(f32::to_bits), [zero.to_bits(); 45]);
            }
        }
    });
}

//! Results against the host's, bit for bit.

use fastrand::Rng;
use strum::VariantArray;
use tutti_ccl::offload::Offload;
use tutti_ccl::schedule::Collective;
use tutti_ccl::{Algorithm, DType, GpuTransport, Kind, Op};
use tutti_cuda::cudarc::driver::DevicePtr;
use tutti_cuda::{Error, Variant};
use tutti_vendor::nccl::{Calling, Nccl, UniqueId};
use tutti_vendor::xccl::Dialect;

use crate::case::{Case, Floats, download};
use crate::random_schedule::random_schedule;
use crate::rig::{Rank, on};

fn reductions() -> impl Iterator<Item = (DType, Op)> {
    DType::VARIANTS
        .iter()
        .flat_map(|&dtype| Op::VARIANTS.iter().map(move |&op| (dtype, op)))
        .filter(|(dtype, op)| op.supports(*dtype))
}

#[test]
fn every_kernel_compiles() {
    let variants =
        reductions().flat_map(|(dtype, op)| [Variant::new(dtype, Some(op)), Variant::new(dtype, None)]);
    let for_others =
        [(7, 5), (8, 0), (10, 0)].map(|capability| (Variant::new(DType::Bf16, Some(Op::Avg)), capability));
    for (variant, capability) in variants.map(|variant| (variant, (9, 0))).chain(for_others) {
        match variant.module().compile(capability) {
            Err(Error::Unavailable(why)) => return crate::skip::skip("nvrtc", why),
            compiled => assert!(compiled.unwrap().starts_with(b"\x7fELF"), "{variant:?}"),
        }
    }
}

/// Random collectives, counts, memory and algorithms.
fn random_calls(rank: &mut Rank, calls: usize) {
    let (ranks, mut rng) =
        (rank.comm.size(), Rng::with_seed(rank.rig.len() as u64 * 100 + rank.comm.size() as u64));
    let mut registered = rank.gpu.alloc::<u8>(20 << 20).unwrap();
    for call in 0..calls {
        let (kind, root) = (Kind::BUILT_IN[call % Kind::BUILT_IN.len()], rng.usize(..ranks));
        let (dtype, op) = rng
            .choice([
                (DType::F32, Op::Sum),
                (DType::Bf16, Op::Avg),
                (DType::I64, Op::Max),
                (DType::U8, Op::Sum),
            ])
            .unwrap();
        let most = if kind == Kind::Barrier { 0 } else { rng.choice([3, 100, 3000, 3000, 70_000]).unwrap() };
        let mut case = Case {
            root,
            in_place: rng.choice([0, !0, 5]).unwrap(),
            seed: rng.u64(..),
            ..Case::new(kind, dtype, op, rng.usize(..=most))
        };
        case.skew = rng.choice([0, 0, 1, 2]).unwrap();
        if kind.has_block_per_rank() && ranks > 1 && rng.bool() {
            case.counts = (0..if kind == Kind::Alltoall { ranks * ranks } else { ranks })
                .map(|_| rng.usize(..=most) * usize::from(rng.u8(..5) > 0))
                .collect();
            case.in_place *= u32::from(kind != Kind::Alltoall);
        }
        let algorithm = rng.choice(Algorithm::all_for(kind).collect::<Vec<_>>()).filter(|_| rng.bool());
        rank.comm.use_algorithm(kind, algorithm).unwrap();
        if ranks < 6 && rng.u8(..5) == 0 {
            let schedule = random_schedule(Collective::rooted(kind, ranks, root).unwrap(), &mut rng);
            rank.comm.use_schedule(schedule.verify().unwrap()).unwrap();
        } else if algorithm
            .map_or(kind == Kind::Scan || rank.comm.hosts().count() > 1, Algorithm::expects_late_ranks)
        {
            // No order of adding is promised for these.
            case.floats = Floats::Whole;
        }
        case.check(rank, rng.bool().then_some(&mut registered));
    }
}

#[test]
fn threads_that_share_a_gpu() {
    on(
        &["threads 1 on-1", "threads 2 on-1", "threads 3 on-1", "threads 8 on-1", "threads 11 on-1"],
        |rank| random_calls(rank, 99),
    );
}

#[test]
fn threads_that_stage_their_data() {
    on(&["threads 2 on-1 staged", "threads 5 on-1 staged", "threads 16 on-1 staged"], |rank| {
        random_calls(rank, 99)
    });
}

#[test]
fn processes_that_share_a_gpu() {
    on(&["processes 3 on-1", "processes 2 on-1 staged"], |rank| random_calls(rank, 66));
}

#[test]
fn a_launch_for_each_rank() {
    on(
        &[
            "processes 3 on-1 apart",
            "processes 4 on-4",
            "threads 3 on-3",
            "threads 5 on-2",
            "processes 5 on-2",
        ],
        |rank| random_calls(rank, 88),
    );
}

#[test]
fn through_the_host() {
    on(&["threads 3 on-1 host", "processes 3 on-1 two-hosts", "threads 3 on-2 no-peers"], |rank| {
        assert_eq!(rank.gpu.transport().0, GpuTransport::Host);
        random_calls(rank, 55);
    });
}

#[test]
fn through_nccl() {
    on(
        &[
            "processes 3 on-1 nccl",
            "processes 4 on-4 no-peers",
            "threads 2 on-2 no-peers",
            "processes 4 on-1 two-hosts nccl",
        ],
        |rank| {
            assert_eq!(rank.gpu.transport().0, GpuTransport::Nccl);
            random_calls(rank, 55);
        },
    );
}

#[test]
fn every_type_and_operator() {
    on(&["threads 5 on-1"], |rank| {
        for ((dtype, op), algorithm) in reductions()
            .flat_map(|reduction| [None, Some(Algorithm::Ring)].map(|algorithm| (reduction, algorithm)))
        {
            rank.comm.use_algorithm(Kind::Allreduce, algorithm).unwrap();
            for (floats, skew) in [(Floats::Wild, 0), (Floats::Random, 0), (Floats::Wild, 1)] {
                Case { floats, skew, ..Case::new(Kind::Allreduce, dtype, op, 5003) }.check(rank, None);
            }
        }
    });
}

#[test]
fn more_data_than_any_window_stage_or_scratch_memory_holds() {
    on(
        &["processes 2 on-1", "threads 3 on-1 staged", "threads 2 on-1 host", "processes 2 on-1 nccl"],
        |rank| {
            let count = if rank.rig.contains("nccl") { 40_000_003 } else { 9_000_003 };
            Case { in_place: 1, ..Case::new(Kind::Allreduce, DType::F32, Op::Sum, count) }.check(rank, None);
            let counts = (0..rank.comm.size().pow(2)).map(|id| id * 700_001).collect();
            Case { counts, ..Case::new(Kind::Alltoall, DType::I64, Op::Sum, 0) }.check(rank, None);
        },
    );
}

#[test]
fn packets_stay_right_when_their_flags_come_round() {
    on(&["threads 2 on-1 staged"], |rank| {
        let mut data = rank.stream.clone_htod(&[1u8]).unwrap();
        // A wide call has the same frame number, less one period, as the last: stale packets would satisfy it.
        for seed in 0..3 {
            Case { seed, ..Case::new(Kind::Allreduce, DType::U8, Op::Sum, 200) }.check(rank, None);
            (1..4096).for_each(|_| rank.gpu.allreduce(&mut data, Op::Sum).unwrap());
        }
    });
}

#[test]
fn typed_calls_do_what_the_hosts_do() {
    on(&["threads 3 on-1"], |rank| {
        let (me, counts) = (rank.comm.rank(), [2, 0, 5]);
        let values = |len: usize| (0..len).map(|index| (100 * me + index) as u8).collect::<Vec<_>>();
        let at_root = |there, elsewhere| if me == 2 { there } else { elsewhere };
        macro_rules! compare {
            ($($name:ident / $into:ident ($($argument:expr),*): $input:expr => $output:expr;)*) => {$(
                let (input, mut output, mut data) = (values($input), values($output), values($input.max($output)));
                let [from, mut to, mut both] = [&input, &output, &data].map(|host| rank.stream.clone_htod(host).unwrap());
                rank.gpu.$into(&from, &mut to, $($argument),*).unwrap();
                rank.gpu.$name(&mut both, $($argument),*).unwrap();
                rank.comm.$into(&input, &mut output, $($argument),*).unwrap();
                rank.comm.$name(&mut data, $($argument),*).unwrap();
                assert_eq!((download(rank, &to), download(rank, &both)), (output, data), stringify!($name));
            )*};
        }
        compare! {
            allreduce / allreduce_into (Op::Sum): 4 => 4;
            reduce / reduce_into (Op::Sum, 2): 4 => 4;
            broadcast / broadcast_into (2): 4 => 4;
            allgather / allgather_into (): 2 => 6;
            reduce_scatter / reduce_scatter_into (Op::Sum): 6 => 2;
            alltoall / alltoall_into (): 6 => 6;
            gather / gather_into (2): 2usize => at_root(6, 1);
            scatter / scatter_into (2): at_root(6usize, 1) => 2;
            scan / scan_into (Op::Sum): 4 => 4;
            shift / shift_into (): 4 => 4;
            allgatherv / allgatherv_into (&counts): counts[me] => 7;
            reduce_scatterv / reduce_scatterv_into (&counts, Op::Sum): 7 => counts[me];
            gatherv / gatherv_into (&counts, 2): counts[me] => at_root(7, 0);
            scatterv / scatterv_into (&counts, 2): at_root(7usize, 0) => counts[me];
        }
        let pairs = [me, me + 1, me + 2];
        let (mut data, mut both) = (values(3 * me + 3), rank.stream.clone_htod(&values(3 * me + 3)).unwrap());
        let mut to = rank.gpu.alloc::<u8>(data.len()).unwrap();
        rank.gpu.alltoallv_into(&both, &pairs, &mut to, &pairs).unwrap();
        rank.gpu.alltoallv(&mut both, &pairs).unwrap();
        rank.gpu.barrier().unwrap();
        rank.comm.alltoallv(&mut data, &pairs).unwrap();
        assert_eq!([download(rank, &to), download(rank, &both)], [data.clone(), data]);
    });
}

#[test]
fn registered_memory_skips_staging_until_a_rank_lets_go_of_any() {
    on(&["processes 2 on-1", "processes 2 on-1 apart", "threads 2 on-2"], |rank| {
        let (mut first, second) = (rank.gpu.alloc::<u8>(1 << 20).unwrap(), rank.gpu.alloc::<u8>(0).unwrap());
        let case = Case::new(Kind::Allreduce, DType::F32, Op::Sum, 100_000);
        case.check(rank, Some(&mut first));
        assert_eq!(rank.gpu.last_route().unwrap().transfer, "zero-copy");
        let _kept_by_one = Some(second).filter(|_| rank.comm.rank() == 0);
        case.check(rank, Some(&mut first));
        assert_ne!(rank.gpu.last_route().unwrap().transfer, "zero-copy");

        let pooled = rank.stream.alloc_zeros::<u8>(100).unwrap();
        // SAFETY: it is refused.
        let refusal = unsafe { rank.gpu.register(pooled.device_ptr(&rank.stream).0) }.err().unwrap();
        assert!(refusal.to_string().contains("not from a pool"), "{refusal}");
        case.check(rank, None);
    });
}

#[test]
fn results_are_nccls() {
    on(&["processes 3 on-1"], |rank| {
        let (library, me) = (Nccl::open().unwrap(), rank.comm.rank());
        let id = Offload(rank.comm)
            .gather(&if me == 0 { library.unique_id().unwrap().0 } else { [0; 128] })
            .unwrap()[0];
        let theirs = library.join(UniqueId(id), me, 3, Calling::NonBlocking).unwrap();
        let settle = || while !theirs.is_ready().unwrap() {};
        settle();
        let mut rng = Rng::with_seed(me as u64);
        let input =
            rank.stream.clone_htod(&(0..30_003).map(|_| f32::from(rng.i8(..))).collect::<Vec<_>>()).unwrap();
        for (kind, count) in [
            (Kind::Allreduce, 30_003),
            (Kind::Reduce, 30_003),
            (Kind::Broadcast, 30_003),
            (Kind::ReduceScatter, 10_001),
            (Kind::Allgather, 10_001),
        ] {
            let [mut ours, reference] = [(); 2].map(|()| rank.stream.alloc_zeros::<f32>(30_003).unwrap());
            match kind {
                Kind::Allreduce => rank.gpu.allreduce_into(&input, &mut ours, Op::Sum),
                Kind::Reduce => rank.gpu.reduce_into(&input, &mut ours, Op::Sum, 1),
                Kind::Broadcast => rank.gpu.broadcast_into(&input, &mut ours, 1),
                Kind::ReduceScatter => {
                    rank.gpu.reduce_scatter_into(&input, &mut ours.slice_mut(..count), Op::Sum)
                }
                _ => rank.gpu.allgather_into(&input.slice(..count), &mut ours),
            }
            .unwrap();
            let (collective, buffers) = (
                Dialect::Nccl.collective(kind, count, DType::F32, Op::Sum, 1),
                [&input, &reference].map(|memory| memory.device_ptr(&rank.stream).0),
            );
            // SAFETY: both buffers are long enough, and outlive the download.
            unsafe { theirs.run(collective.unwrap(), buffers, rank.stream.cu_stream().cast()) }.unwrap();
            settle();
            assert!(download(rank, &ours) == download(rank, &reference), "{kind}");
        }
        rank.comm.barrier().unwrap();
    });
}

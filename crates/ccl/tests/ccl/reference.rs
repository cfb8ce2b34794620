//! Random calls, and what they must return by the textbook definitions. All ranks draw the same
//! numbers, so each knows everybody's input.

use std::ops::DerefMut;

use fastrand::Rng;
use strum::VariantArray;
use tutti_ccl::schedule::Collective;
use tutti_ccl::{
    Algorithm, Communicator, DType, Element, F8E4M3, F8E5M2, Kind, Op, Result, bf16, f16, with_element,
};

use crate::random_schedule::random_schedule;

/// Floats are small whole numbers, whose sums and products are exact in f32 in any order.
trait Number: Element + PartialEq + std::fmt::Debug {
    fn random(rng: &mut Rng) -> Self;
    fn whole(self) -> i128;
    fn quotient(value: i128, divisor: usize) -> Self;
}

macro_rules! numbers {
    ($($integer:ty),*; $($float:ty: $sum:ty, $narrow:expr),*) => {
        $(impl Number for $integer {
            fn random(rng: &mut Rng) -> Self {
                rng.u64(..) as Self | Self::from(rng.bool())
            }

            fn whole(self) -> i128 {
                self.into()
            }

            fn quotient(value: i128, divisor: usize) -> Self {
                (value / divisor as i128) as Self
            }
        })*
        $(impl Number for $float {
            fn random(rng: &mut Rng) -> Self {
                $narrow(rng.i8(-6..=6).into())
            }

            fn whole(self) -> i128 {
                (f64::from(self) as i64).into()
            }

            fn quotient(value: i128, divisor: usize) -> Self {
                $narrow(value as i64 as $sum / divisor as $sum)
            }
        })*
    };
}

numbers!(i8, u8, i16, u16, i32, u32, i64, u64;
    f16: f32, f16::from_f32, bf16: f32, bf16::from_f32, f32: f32, std::convert::identity, f64: f64, std::convert::identity,
    F8E4M3: f32, F8E4M3::from_f32, F8E5M2: f32, F8E5M2::from_f32);

fn reduce<T: Number>(op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    let apply = |a: i128, b: i128| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
    };
    let divisor = if op == Op::Avg { inputs.len() } else { 1 };
    (0..inputs[0].len())
        .map(|at| T::quotient(inputs.iter().map(|input| input[at].whole()).reduce(apply).unwrap(), divisor))
        .collect()
}

#[derive(Debug)]
struct Case {
    kind: Kind,
    op: Op,
    root: usize,
    uneven: bool,
    /// `counts[a][b]` goes from a to b in an alltoall. Other collectives use the first row.
    counts: Vec<Vec<usize>>,
    in_place: bool,
    shared: bool,
}

/// Makes one random call on a random path, and checks it. Ranks may differ in place and in memory.
pub fn random_call(comm: &Communicator, rng: &mut Rng) {
    let (n, me) = (comm.size(), comm.rank());
    let (kind, dtype) = (*rng.choice(Kind::BUILT_IN).unwrap(), *rng.choice(DType::VARIANTS).unwrap());
    let ops: Vec<_> = Op::VARIANTS.iter().copied().filter(|op| op.supports(dtype)).collect();
    let (op, root, uneven) =
        (ops[rng.usize(..ops.len())], rng.usize(..n), kind.has_block_per_rank() && rng.bool());
    let mut rank_by_rank = || {
        let (all, same) = (rng.u32(..), rng.usize(..4) > 0);
        (all >> if same { 0 } else { me % 32 } & 1 == 1, all != 0 && (!same || all & 1 == 1))
    };
    let ((in_place, any_in_place), (shared, _)) = (rank_by_rank(), rank_by_rank());
    let blocks = if kind.has_block_per_rank() { n } else { 1 };
    let most = [2, 20, 200, 3000, 20_000 / blocks, 600_000 / dtype.size() / blocks][rng.usize(..26) / 5];
    let even = rng.usize(..most);
    let mut counts: Vec<Vec<_>> = (0..n)
        .map(|_| {
            (0..n).map(|_| if uneven { rng.usize(..most) * rng.usize(..4).min(1) } else { even }).collect()
        })
        .collect();
    if any_in_place {
        counts = (0..n).map(|a| (0..n).map(|b| counts[a.min(b)][a.max(b)]).collect()).collect();
    }

    let algorithms: Vec<_> = Algorithm::all_for(kind).collect();
    match rng.usize(..4) {
        0 => comm
            .use_schedule(random_schedule(Collective::rooted(kind, n, root).unwrap(), rng).verify().unwrap()),
        1 => comm.use_algorithm(kind, None),
        _ => comm.use_algorithm(kind, algorithms[rng.usize(..algorithms.len())]),
    }
    .unwrap();
    let case = Case { kind, op, root, uneven, counts, in_place, shared };
    with_element!(dtype, T => check::<T>(comm, &case, rng));
}

fn check<T: Number>(comm: &Communicator, case: &Case, rng: &mut Rng) {
    let (n, me, Case { kind, op, root, counts, .. }) = (comm.size(), comm.rank(), case);
    let block =
        |counts: &[usize], index: usize| counts[..index].iter().sum()..counts[..=index].iter().sum::<usize>();
    let input_len = |rank: usize| match kind {
        Kind::Barrier => 0,
        Kind::Broadcast | Kind::Scatter if rank != *root => 0,
        Kind::ReduceScatter | Kind::Scatter => counts[0].iter().sum(),
        Kind::Alltoall => counts[rank].iter().sum(),
        _ => counts[0][rank],
    };
    let inputs: Vec<Vec<T>> =
        (0..n).map(|rank| (0..input_len(rank)).map(|_| T::random(rng)).collect()).collect();
    let own = block(&counts[0], me);
    let expected = match kind {
        Kind::Reduce | Kind::Gather if me != *root => Vec::new(),
        Kind::Allreduce | Kind::Reduce | Kind::Barrier => reduce(*op, &inputs),
        Kind::Scan => reduce(*op, &inputs[..=me]),
        Kind::ReduceScatter => reduce(*op, &inputs)[own.clone()].to_vec(),
        Kind::Broadcast => inputs[*root].clone(),
        Kind::Scatter => inputs[*root][own.clone()].to_vec(),
        Kind::Allgather | Kind::Gather => inputs.concat(),
        Kind::Alltoall => (0..n).flat_map(|from| inputs[from][block(&counts[from], me)].to_vec()).collect(),
        Kind::Sendrecv => inputs[(me + n - 1) % n].clone(),
        Kind::Custom => unreachable!("cases are built in"),
    };

    // Guards surround the data, and misalign it. Without them, peers may write to a shared buffer.
    let pad = usize::from(!case.shared || rng.clone().bool());
    let guard = T::quotient(99, 1);
    let buffer = |len: usize| {
        let mut buffer: Box<dyn DerefMut<Target = [T]>> = if case.shared {
            Box::new(comm.alloc(len + 2 * pad).unwrap())
        } else {
            Box::new(vec![guard; len + 2 * pad])
        };
        buffer.fill(guard);
        buffer
    };
    let mine = &inputs[me];
    let len = if case.in_place { mine.len().max(expected.len()) } else { expected.len() };
    let mut output = buffer(len);
    let found = if case.in_place {
        let start =
            if matches!(kind, Kind::Allgather | Kind::Gather) && len > mine.len() { own.start } else { 0 };
        output[pad + start..][..mine.len()].copy_from_slice(mine);
        let result = call_in_place(comm, case, &mut output[pad..pad + len]).unwrap().to_vec();
        if expected.is_empty() && matches!(kind, Kind::Reduce | Kind::Gather) {
            assert_eq!(&result, mine, "the input changed in {case:?}");
            Vec::new()
        } else {
            result
        }
    } else {
        let mut input = buffer(mine.len());
        input[pad..pad + mine.len()].copy_from_slice(mine);
        call_into(comm, case, &input[pad..pad + mine.len()], &mut output[pad..pad + len]).unwrap();
        assert_eq!(&input[pad..pad + mine.len()], mine, "the input changed in {case:?}");
        output[pad..pad + len].to_vec()
    };
    let wrong = found.iter().zip(&expected).position(|(found, right)| found != right);
    let route = comm.last_route().unwrap();
    assert_eq!(
        (found.len(), wrong),
        (expected.len(), None),
        "rank {me} of {n}, {}, {route}, {case:?}",
        T::DTYPE
    );
    assert!(output[..pad].iter().chain(&output[pad + len..]).all(|&element| element == guard), "{case:?}");
}

fn call_in_place<'a, T: Element>(comm: &Communicator, case: &Case, data: &'a mut [T]) -> Result<&'a mut [T]> {
    let (&Case { op, root, .. }, counts) = (case, &case.counts[0]);
    match (case.kind, case.uneven) {
        (Kind::ReduceScatter, false) => return comm.reduce_scatter(data, op),
        (Kind::ReduceScatter, true) => return comm.reduce_scatterv(data, counts, op),
        (Kind::Scatter, false) => return comm.scatter(data, root),
        (Kind::Scatter, true) => return comm.scatterv(data, counts, root),
        (Kind::Allgather, false) => comm.allgather(data),
        (Kind::Allgather, true) => comm.allgatherv(data, counts),
        (Kind::Alltoall, false) => comm.alltoall(data),
        (Kind::Alltoall, true) => comm.alltoallv(data, &case.counts[comm.rank()]),
        (Kind::Gather, false) => comm.gather(data, root),
        (Kind::Gather, true) => comm.gatherv(data, counts, root),
        (Kind::Allreduce, _) => comm.allreduce(data, op),
        (Kind::Reduce, _) => comm.reduce(data, op, root),
        (Kind::Broadcast, _) => comm.broadcast(data, root),
        (Kind::Sendrecv, _) => comm.shift(data),
        (Kind::Scan, _) => comm.scan(data, op),
        (Kind::Barrier, _) => comm.barrier(),
        (Kind::Custom, _) => unreachable!("cases are built in"),
    }?;
    Ok(data)
}

fn call_into<T: Element>(comm: &Communicator, case: &Case, input: &[T], output: &mut [T]) -> Result<()> {
    let (&Case { op, root, .. }, counts) = (case, &case.counts[0]);
    let incoming: Vec<_> = case.counts.iter().map(|row| row[comm.rank()]).collect();
    match (case.kind, case.uneven) {
        (Kind::ReduceScatter, false) => comm.reduce_scatter_into(input, output, op),
        (Kind::ReduceScatter, true) => comm.reduce_scatterv_into(input, output, counts, op),
        (Kind::Scatter, false) => comm.scatter_into(input, output, root),
        (Kind::Scatter, true) => comm.scatterv_into(input, output, counts, root),
        (Kind::Allgather, false) => comm.allgather_into(input, output),
        (Kind::Allgather, true) => comm.allgatherv_into(input, output, counts),
        (Kind::Alltoall, false) => comm.alltoall_into(input, output),
        (Kind::Alltoall, true) => comm.alltoallv_into(input, &case.counts[comm.rank()], output, &incoming),
        (Kind::Gather, false) => comm.gather_into(input, output, root),
        (Kind::Gather, true) => comm.gatherv_into(input, output, counts, root),
        (Kind::Allreduce, _) => comm.allreduce_into(input, output, op),
        (Kind::Reduce, _) => comm.reduce_into(input, output, op, root),
        (Kind::Broadcast, _) => comm.broadcast_into(input, output, root),
        (Kind::Sendrecv, _) => comm.shift_into(input, output),
        (Kind::Scan, _) => comm.scan_into(input, output, op),
        (Kind::Barrier, _) => comm.barrier(),
        (Kind::Custom, _) => unreachable!("cases are built in"),
    }
}

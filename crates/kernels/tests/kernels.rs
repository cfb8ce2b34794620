//! Every kernel, in every instruction set of this processor, against scalar arithmetic.

use fastrand::Rng;
use strum::VariantArray;
use tutti_kernels::{
    DType, Element, F8E4M3, F8E5M2, Isa, OneWayWriter, Op, Reducer, Span, Stores, bf16, copy, f16,
    with_element,
};

trait Reference: Element + std::fmt::Debug {
    fn random(rng: &mut Rng) -> Self;
    fn reduce(op: Op, values: &[Self]) -> Self;
    fn same(self, other: Self) -> bool;
}

fn tree<A: Copy>(values: &[A], apply: &impl Fn(A, A) -> A) -> A {
    let [_, _, ..] = values else { return values[0] };
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    apply(tree(left, apply), tree(right, apply))
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Reference for $type {
            fn random(rng: &mut Rng) -> Self {
                rng.u64(..) as Self | Self::from(rng.usize(..8) > 0)
            }

            fn reduce(op: Op, values: &[Self]) -> Self {
                let apply = match op {
                    Op::Sum => Self::wrapping_add,
                    Op::Prod => Self::wrapping_mul,
                    Op::Min => Self::min,
                    Op::Max => Self::max,
                    Op::And => |a, b| a & b,
                    Op::Or => |a, b| a | b,
                    Op::Xor => |a, b| a ^ b,
                    Op::Avg => return (values.iter().map(|&value| i128::from(value)).sum::<i128>() / values.len() as i128) as Self,
                };
                tree(values, &apply)
            }

            fn same(self, other: Self) -> bool {
                self == other
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $sum:ty, $narrow:expr);*) => {$(
        impl Reference for $type {
            fn random(rng: &mut Rng) -> Self {
                let special = [<$sum>::NAN, -<$sum>::NAN, <$sum>::INFINITY, 0.0, -0.0, 0.0, -0.0, 60000.0, 1e-7];
                $narrow(special.get(rng.usize(..120)).copied().unwrap_or((rng.f64() * 4.0 - 2.0) as $sum))
            }

            fn reduce(op: Op, values: &[Self]) -> Self {
                let wide: Vec<$sum> = values.iter().map(|&value| value.into()).collect();
                let result = tree(&wide, &|a: $sum, b: $sum| match op {
                    Op::Sum | Op::Avg => a + b,
                    Op::Prod => a * b,
                    _ if a.is_nan() || b.is_nan() => <$sum>::NAN,
                    Op::Min => std::cmp::min_by(a, b, <$sum>::total_cmp),
                    _ => std::cmp::max_by(a, b, <$sum>::total_cmp),
                });
                $narrow(if op == Op::Avg { result / values.len() as $sum } else { result })
            }

            fn same(self, other: Self) -> bool {
                self.to_bits() == other.to_bits() || <$sum>::from(self).is_nan() && <$sum>::from(other).is_nan()
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);
floats!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, f32::from; f64: f64, f64::from;
F8E4M3: f32, F8E4M3::from_f32; F8E5M2: f32, |value: f32| match value.is_infinite() {
    true => F8E5M2::from_bits((f16::from_f32(value).to_bits() >> 8) as u8),
    false => F8E5M2::from_f32(value),
});

fn span<T>(elements: &mut [T]) -> Span {
    Span::new(elements.as_mut_ptr().cast())
}

fn check<T: Reference>(reducer: &Reducer, op: Op, ranks: usize, count: usize, rng: &mut Rng) {
    let mut inputs: Vec<Vec<T>> = (0..ranks).map(|_| (0..count).map(|_| T::random(rng)).collect()).collect();
    let expected: Vec<_> = (0..count)
        .map(|at| T::reduce(op, &inputs.iter().map(|input| input[at]).collect::<Vec<_>>()))
        .collect();
    let mut sources: Vec<_> = inputs.iter_mut().map(|input| span(input)).collect();
    let (skew, guard) = (rng.usize(..9), T::random(rng));
    let mut output = vec![guard; skew + count + 1];
    let stores = rng.choice([Stores::Cached, Stores::Streaming]).unwrap();
    let mut targets = vec![Span { stores, ..span(&mut output[skew..]) }];
    let (in_place, mut subtotal, mut total) = (rng.bool(), vec![0i128; count], vec![0i128; count]);
    targets.extend(in_place.then_some(sources[ranks - 1]));
    targets.extend((ranks > 1 && rng.bool()).then(|| Span { partial: true, ..span(&mut total) }));
    // SAFETY: every span has room for `count` elements or accumulators, and is equal to or apart from the others.
    unsafe {
        // The left subtree can come as a partial sum without changing a bit.
        if ranks > 2 && ranks <= 4 && rng.bool() {
            let partial = Span { partial: true, ..span(&mut subtotal) };
            reducer.fold(&sources[..2], &[partial], count, 2);
            sources.splice(..2, [partial]);
            if ranks == 4 {
                reducer.fold(&sources[1..], &[Span { partial: true, ..span(&mut total) }], count, 2);
                sources.splice(1.., [Span { partial: true, ..span(&mut total) }]);
            }
        }
        reducer.fold(&sources, &targets, count, ranks as u32);
    }
    for (at, &right) in expected.iter().enumerate() {
        let found = output[skew + at];
        assert!(
            found.same(right),
            "{op} of {ranks} x {count} {}: {found:?} at {at} is not {right:?}",
            T::DTYPE
        );
        assert!(!in_place || inputs[ranks - 1][at].same(right));
    }
    assert!(output[..skew].iter().chain(output.last()).all(|element| element.same(guard)));
}

#[test]
fn folds_match_the_scalar_tree_bit_for_bit() {
    let mut rng = Rng::with_seed(3);
    for isa in Isa::available() {
        println!("{isa}");
        for (&dtype, &op) in
            DType::VARIANTS.iter().flat_map(|dtype| Op::VARIANTS.iter().map(move |op| (dtype, op)))
        {
            let reducer = Reducer::new(dtype, op, isa);
            assert_eq!(reducer.is_some(), op.supports(dtype));
            for (reducer, ranks) in reducer
                .iter()
                .flat_map(|reducer| [1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 17, 70].map(|n| (reducer, n)))
            {
                for count in [0, rng.usize(1..40), rng.usize(128..300), 9000 / ranks] {
                    with_element!(dtype, T => check::<T>(reducer, op, ranks, count, &mut rng));
                }
            }
        }
    }
}

#[test]
fn copies_of_any_size_and_alignment_touch_exactly_their_bytes() {
    let mut rng = Rng::with_seed(4);
    let source: Vec<u8> = (0..20_000).map(|_| rng.u8(1..)).collect();
    let mut writer = OneWayWriter::default();
    for round in 0..3000 {
        let (from, to, bytes) = (rng.usize(..70), rng.usize(..70), rng.usize(..19_000) >> rng.usize(..8));
        let mut target = vec![0u8; to + bytes + 70];
        // SAFETY: both vectors have room, and are apart.
        unsafe {
            let (from, to) = (source[from..].as_ptr(), target[to..].as_mut_ptr());
            match round % 3 {
                0 => copy(from, to, bytes, Stores::Cached),
                1 => copy(from, to, bytes, Stores::Streaming),
                _ => writer.copy(from, to, bytes),
            }
        }
        assert_eq!(target, [&vec![0; to], &source[from..from + bytes], &[0; 70]].concat());
    }
}

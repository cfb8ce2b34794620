//! Random tables, cut into random shares.

use std::sync::Arc;

use arrow_cast::cast;
use arrow_select::take::take;
use fastrand::Rng;
use tutti_ccl::Communicator;
use tutti_join::arrow_array::types::Int32Type;
use tutti_join::arrow_array::*;
use tutti_join::arrow_schema::DataType::{self, *};
use tutti_join::arrow_schema::{Field, TimeUnit};
use tutti_join::{Batches, Join, Options, Summary};

/// Pairs of types that can be joined.
pub fn key_types() -> Vec<[DataType; 2]> {
    let alike = [
        Int8,
        UInt16,
        Int64,
        Float32,
        Float64,
        Utf8,
        Binary,
        Boolean,
        Date32,
        Decimal128(20, 2),
        Time64(TimeUnit::Microsecond),
    ];
    let dictionary = Dictionary(Int16.into(), Utf8.into());
    let unlike = [
        [Int32, Int64],
        [UInt64, Int16],
        [Int16, Float64],
        [Decimal128(9, 1), Decimal128(12, 3)],
        [Utf8View, LargeUtf8],
        [dictionary.clone(), Utf8],
        [dictionary.clone(), dictionary],
        [Timestamp(TimeUnit::Second, None), Timestamp(TimeUnit::Microsecond, None)],
    ];
    alike.into_iter().map(|same| [same.clone(), same]).chain(unlike).collect()
}

/// The same numbers give equal keys in both types of a pair.
pub fn column(numbers: &[Option<i32>], to: &DataType) -> ArrayRef {
    let plain: ArrayRef = Arc::new(Int32Array::from(numbers.to_vec()));
    let through = |steps: &[DataType]| {
        steps.iter().chain([to]).fold(plain.clone(), |array, step| cast(&array, step).unwrap())
    };
    match to {
        Utf8 | LargeUtf8 | Utf8View | Binary | Dictionary(..) => {
            let text = |number: i32| number.to_string().repeat(number as usize % 9);
            cast(&numbers.iter().map(|number| number.map(text)).collect::<StringArray>(), to).unwrap()
        }
        Timestamp(..) => through(&[Int64, Timestamp(TimeUnit::Second, None)]),
        Null => Arc::new(NullArray::new(numbers.len())),
        Time64(_) => through(&[Int64]),
        List(_) => Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
            numbers.iter().map(|number| number.map(|number| vec![Some(number); number as usize % 3])),
        )),
        Struct(fields) => Arc::new(StructArray::new(
            fields.clone(),
            fields.iter().map(|field| column(numbers, field.data_type())).collect(),
            plain.nulls().cloned(),
        )),
        FixedSizeBinary(_) => {
            let values = numbers.iter().map(|number| number.map(|number| [number as u8; 3]));
            Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(values, 3).unwrap())
        }
        _ => through(&[]),
    }
}

pub fn payload_types() -> Vec<DataType> {
    let pair = Struct(vec![Field::new("a", Int64, true), Field::new("b", Utf8, true)].into());
    [List(Field::new_list_field(Int32, true).into()), pair, FixedSizeBinary(3)]
        .into_iter()
        .chain(key_types().into_iter().flatten())
        .collect()
}

/// Keys `k0` and on from `values` different numbers, of which one may be most; payloads; and an `id`.
pub fn random_table(
    rng: &mut Rng,
    rows: usize,
    keys: &[DataType],
    payloads: &[DataType],
    values: i32,
) -> RecordBatch {
    let (nulls, hot) = (rng.choice([0.0, 0.0, 0.2]).unwrap(), rng.choice([0.0, 0.0, 0.6]).unwrap());
    let mut random = |name: String, to: &DataType, hot: f64| {
        let number = |_| {
            (rng.f64() >= nulls)
                .then(|| if rng.f64() < hot { 1 } else { rng.i32(..values).rem_euclid(values) })
        };
        let column = column(&(0..rows).map(number).collect::<Vec<_>>(), to);
        let is_nullable = column.logical_null_count() > 0 || rng.bool();
        (name, column, is_nullable)
    };
    let mut columns: Vec<_> = keys
        .iter()
        .enumerate()
        .map(|(index, to)| random(format!("k{index}"), to, if rows > 500 { hot } else { 0.0 }))
        .collect();
    columns.extend(payloads.iter().enumerate().map(|(index, to)| random(format!("p{index}"), to, 0.0)));
    columns.push(("id".into(), Arc::new(UInt32Array::from_iter_values(0..rows as u32)), false));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// Uneven runs in uneven batches, of which some are empty.
pub fn shares(rng: &mut Rng, table: &RecordBatch, ranks: usize) -> Vec<Batches> {
    let mut cuts: Vec<_> =
        (0..2 * ranks).map(|_| rng.usize(..=table.num_rows())).chain([0, table.num_rows()]).collect();
    cuts.sort_unstable();
    let mut shares = vec![Batches { schema: table.schema(), batches: Vec::new() }; ranks];
    cuts.windows(2)
        .for_each(|cut| shares[rng.usize(..ranks)].batches.push(table.slice(cut[0], cut[1] - cut[0])));
    shares
}

pub fn pick(column: &ArrayRef, rows: &[Option<u32>]) -> ArrayRef {
    take(column, &UInt32Array::from(rows.to_vec()), None).unwrap()
}

/// The result from all ranks, and their summaries.
pub fn join_shares([left, right]: [&[Batches]; 2], options: &Options) -> (Batches, Vec<Summary>) {
    let rank = |comm: &Communicator| {
        let join =
            Join::new(comm, left[comm.rank()].clone().into(), right[comm.rank()].clone().into(), options)
                .unwrap();
        let mut share = Batches { schema: join.schema(), batches: Vec::new() };
        let summary = join.run(|batch| Ok(_ = share.batches.push_mut(batch))).unwrap();
        Ok((share, summary))
    };
    let (shares, summaries): (Vec<_>, _) =
        Communicator::run_threads(left.len(), rank).unwrap().into_iter().unzip();
    (
        Batches {
            schema: shares[0].schema.clone(),
            batches: shares.into_iter().flat_map(|share| share.batches).collect(),
        },
        summaries,
    )
}

use std::sync::Arc;

use fastrand::Rng;
use strum::VariantArray;
use tutti_ccl::Communicator;
use tutti_join::arrow_array::*;
use tutti_join::arrow_schema::{ArrowError, DataType};
use tutti_join::{Batches, Device, How, Join, Options, Summary, Table, Tuning, join};

use crate::devices::on_both;
use crate::reference::{self, rows_of, sorted};
use crate::tables::{column, join_shares, key_types, payload_types, random_table, shares};

fn table(columns: &[(&str, ArrayRef)]) -> RecordBatch {
    RecordBatch::try_from_iter(columns.iter().cloned()).unwrap()
}

pub fn keyed(keys: impl IntoIterator<Item = i64>) -> RecordBatch {
    let keys = Int64Array::from_iter_values(keys);
    let ids = Arc::new(Int64Array::from_iter_values(0..keys.len() as i64));
    table(&[("k0", Arc::new(keys)), ("id", ids)])
}

fn evenly(table: &RecordBatch, ranks: usize) -> Vec<Batches> {
    let cut = |rank| table.num_rows() * rank / ranks;
    (0..ranks)
        .map(|rank| Batches {
            schema: table.schema(),
            batches: vec![table.slice(cut(rank), cut(rank + 1) - cut(rank))],
        })
        .collect()
}

fn checked(tables: [&RecordBatch; 2], shares: [&[Batches]; 2], options: &Options) -> Vec<Summary> {
    let empty = tables.map(|table| evenly(&table.slice(0, 0), 1));
    let inner = join_shares([&empty[0], &empty[1]], &Options { how: How::Inner, ..options.clone() }).0.schema;
    let ((result, summaries), expected) =
        (join_shares(shares, options), reference::join(tables, options, &inner));
    let found = sorted(rows_of(&result));
    let first_wrong = found.iter().zip(&expected).find(|(found, expected)| found != expected);
    assert_eq!(
        (found.len(), first_wrong),
        (expected.len(), None),
        "{options:?} at {} ranks, {inner}",
        shares[0].len()
    );
    summaries
}

#[test]
fn random_joins_match_the_reference() {
    on_both(|device| {
        let (mut rng, mut seen) = (Rng::with_seed(8), [0; 3]);
        for round in 0..if device == Device::Cpu { 600 } else { 150 } {
            let keys: Vec<_> =
                (0..rng.choice([1, 1, 2, 3]).unwrap()).map(|_| rng.choice(key_types()).unwrap()).collect();
            let (mut rows, values) = (
                [rng.choice([0, 5, 60]).unwrap(), rng.choice([0, 1, 100, 3000]).unwrap()],
                rng.choice([3, 20, 120]).unwrap(),
            );
            rows.rotate_left(rng.usize(..2));
            let tables = [0, 1].map(|side| {
                let payloads: Vec<_> =
                    (0..rng.usize(..3)).map(|_| rng.choice(payload_types()).unwrap()).collect();
                random_table(
                    &mut rng,
                    rows[side],
                    &keys.iter().map(|pair| pair[side].clone()).collect::<Vec<_>>(),
                    &payloads,
                    values,
                )
            });
            let [build_left, broadcast, filter, compress] =
                [(); 4].map(|()| rng.choice([None, Some(false), Some(true)]).unwrap());
            let options = Options {
                nulls_equal: rng.bool(),
                memory_limit: rng.bool().then_some(0),
                tuning: Tuning {
                    build_left,
                    broadcast,
                    filter: filter.filter(|_| device == Device::Cpu),
                    compress: compress.filter(|_| device == Device::Cpu),
                    over_decomposition: rng.choice([None, Some(3)]).unwrap(),
                },
                device,
                ..Options::on((0..keys.len()).map(|key| format!("k{key}")), How::VARIANTS[round % 6])
            };
            let ranks = rng.choice([1, 2, 3, 5]).unwrap();
            let shares = tables.each_ref().map(|table| shares(&mut rng, table, ranks));
            let summary = &checked(tables.each_ref(), [&shares[0], &shares[1]], &options)[0];
            [summary.is_broadcast, summary.spilled_bytes > 0, summary.hot_keys > 0]
                .into_iter()
                .zip(&mut seen)
                .for_each(|(is, count)| *count += usize::from(is));
        }
        assert!(seen.iter().all(|&count| count > 0), "{seen:?}");
    });
}

#[test]
fn multiples_of_3_and_of_5_meet_in_those_of_15() {
    on_both(|device| {
        let [threes, fives] = [3, 5].map(|step| keyed((0..4_500_000).step_by(step)));
        for (ranks, memory_limit) in [(1, None), (3, None), (2, Some(2 << 20))] {
            let folder = tempfile::tempdir().unwrap();
            let options = Options {
                memory_limit,
                spill_folder: Some(folder.path().into()),
                device,
                ..Options::on(["k0"], How::Inner)
            };
            let (result, summaries) =
                join_shares([&evenly(&threes, ranks), &evenly(&fives, ranks)], &options);
            let values = |name: &str| {
                result
                    .batches
                    .iter()
                    .flat_map(|batch| {
                        cast::as_primitive_array::<types::Int64Type>(&batch[name]).values().to_vec()
                    })
                    .collect::<Vec<_>>()
            };
            let rows = sorted(itertools::izip!(values("k0"), values("id"), values("id_right")).collect());
            assert!(rows.into_iter().eq((0..300_000).map(|n| (15 * n, 5 * n, 3 * n))));
            assert_eq!(
                (summaries[0].spilled_bytes > 0, folder.path().read_dir().unwrap().count()),
                (memory_limit.is_some(), 0)
            );
        }
    });
}

#[test]
fn hot_keys_are_spread_and_change_no_row() {
    on_both(|device| {
        // The hot key changes half-way, and the last has no partner.
        let probe = keyed(
            (0..90_000)
                .map(|row| if row % 10 == 0 { row / 5 } else { [7, 8, -1][row as usize % 30_000 / 10_000] }),
        );
        let build = keyed((0..20_000).chain([7]));
        for (&how, memory_limit) in itertools::iproduct!(How::VARIANTS, [None, Some(256 << 10)]) {
            for build_left in [false, true] {
                let tuning = Tuning {
                    build_left: Some(build_left),
                    broadcast: Some(false),
                    over_decomposition: Some(6),
                    ..Tuning::default()
                };
                let tables = if build_left { [&build, &probe] } else { [&probe, &build] };
                let summaries = checked(
                    tables,
                    [&evenly(tables[0], 3), &evenly(tables[1], 3)],
                    &Options { memory_limit, tuning, device, ..Options::on(["k0"], how) },
                );
                let loads: Vec<_> = summaries.iter().map(|summary| summary.joined_rows).collect();
                assert!(
                    summaries[0].hot_keys > 0 && 3 * loads.iter().max().unwrap() < 110_001 * 5 / 4,
                    "{loads:?}"
                );
            }
        }
    });
}

#[test]
fn one_key_with_more_rows_than_memory_holds_is_joined_in_passes() {
    on_both(|device| {
        let (build, probe) =
            (keyed((0..30_000).map(|row| if row % 100 == 0 { row } else { 1 })), keyed((0..400).chain([1])));
        for (&how, build_left) in itertools::iproduct!(How::VARIANTS, [false, true]) {
            let options = Options {
                memory_limit: Some(0),
                tuning: Tuning { build_left: Some(build_left), ..Tuning::default() },
                device,
                ..Options::on(["k0"], how)
            };
            let tables = if build_left { [&build, &probe] } else { [&probe, &build] };
            checked(tables, [&evenly(tables[0], 2), &evenly(tables[1], 2)], &options);
        }
    });
}

#[test]
fn a_filter_and_compression_keep_bytes_off_the_link() {
    let [probe, build] = [keyed(0..100_000), keyed((0..100_000).step_by(10))].map(|table| evenly(&table, 2));
    let [plain, filtered, compressed] =
        [(false, false), (true, false), (false, true)].map(|(filter, compress)| {
            let tuning = Tuning {
                broadcast: Some(false),
                filter: Some(filter),
                compress: Some(compress),
                ..Tuning::default()
            };
            join_shares([&probe, &build], &Options { tuning, ..Options::on(["k0"], How::Inner) }).1[0]
                .sent_bytes
        });
    assert!(filtered < plain / 3 && compressed < plain * 2 / 3, "{plain} {filtered} {compressed}");
}

fn alone(left: RecordBatch, right: RecordBatch, options: &Options) -> tutti_join::Result<Batches> {
    Communicator::run_threads(1, |comm| Ok(join(comm, left.clone().into(), right.clone().into(), options)))
        .unwrap()
        .remove(0)
}

#[test]
fn zeros_match_and_nans_match_and_both_come_out_as_they_went_in() {
    on_both(|device| {
        let floats =
            |name, values: [f64; 2]| table(&[(name, Arc::new(Float64Array::from_iter_values(values)))]);
        let options = Options { on: vec![["a".into(), "b".into()]], device, ..Options::on([""], How::Inner) };
        let result = alone(floats("a", [-0.0, -f64::NAN]), floats("b", [0.0, f64::NAN]), &options).unwrap();
        assert_eq!(sorted(rows_of(&result)), [["-0.0", "0.0"], ["NaN", "NaN"]]);
    });
}

#[test]
fn a_dictionary_with_short_keys_keeps_its_type() {
    let short = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
    let part = |first: i32| {
        let numbers: Vec<_> = (first..first + 100).map(Some).collect();
        table(&[("k0", column(&numbers, &DataType::Int64)), ("name", column(&numbers, &short))])
    };
    let left = Batches { schema: part(0).schema(), batches: vec![part(0), part(100), part(200)] };
    let result = join_shares([&[left], &evenly(&keyed(0..300), 1)], &Options::on(["k0"], How::Semi)).0;
    assert_eq!((result.rows(), result.schema.field(1).data_type()), (300, &short));
}

#[test]
fn ranks_agree_on_types_before_they_hash() {
    on_both(|device| {
        let numbers: Vec<_> = (0..100).map(Some).collect();
        let left = [DataType::Int16, DataType::UInt32, DataType::Null]
            .map(|to| evenly(&table(&[("k0", column(&numbers, &to))]), 1).remove(0));
        let options = Options {
            tuning: Tuning { broadcast: Some(false), ..Tuning::default() },
            device,
            ..Options::on(["k0"], How::Left)
        };
        let result = join_shares([&left, &evenly(&keyed(0..100), 3)], &options).0;
        assert_eq!(
            (result.rows(), result.batches.iter().map(|batch| batch["id"].null_count()).sum::<usize>()),
            (300, 100)
        );
    });
}

#[test]
fn what_does_not_go_together_is_named_with_what_is_there() {
    let texts = table(&[
        ("k0", column(&[Some(1)], &DataType::Utf8)),
        ("list", column(&[Some(1)], &payload_types()[0])),
    ]);
    for (left, key, cause) in [
        (keyed(0..1), "key", "the left table has no column \"key\"; it has k0 (Int64), id (Int64)"),
        (
            keyed(0..1),
            "k0",
            "no type holds both k0 (Int64) and k0 (Utf8) without loss; the left table has k0 (Int64), id",
        ),
        (texts.clone(), "list", "cannot be a key"),
    ] {
        let refusal = alone(left, texts.clone(), &Options::on([key], How::Inner)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_rank_that_cannot_read_fails_all() {
    let failures = Communicator::run_threads(3, |comm| {
        let (good, options) = (keyed(0..10), Options::on(["k0"], How::Inner));
        let broken = (comm.rank() == 1).then(|| Err(ArrowError::CsvError("line 7 is torn".into())));
        let left = Table::new(RecordBatchIterator::new(broken, good.schema()), None);
        Ok(Join::new(comm, left, good.into(), &options)
            .and_then(|join| join.run(|_| Ok(())))
            .unwrap_err()
            .to_string())
    });
    assert!(failures.unwrap().iter().all(|failure| failure.contains("line 7 is torn")));
}

#[test]
fn wide_rows_that_multiply_come_in_small_batches_until_an_abort() {
    let wide = table(&[
        ("k0", Arc::new(Int64Array::from(vec![1]))),
        ("text", Arc::new(StringArray::from(vec!["x".repeat(500_000)]))),
    ]);
    let outcomes = Communicator::run_threads(1, |comm| {
        let (options, mut sizes) = (Options::on(["k0"], How::Inner), Vec::new());
        let join = Join::new(comm, keyed([1; 2000]).into(), wide.clone().into(), &options).unwrap();
        let outcome = join.run(|batch| {
            sizes.push(batch.num_rows());
            comm.abort_handle().abort("enough");
            Ok(())
        });
        Ok((sizes, outcome.unwrap_err().to_string()))
    });
    let (sizes, error) = &outcomes.unwrap()[0];
    assert!(matches!(sizes[..], [..=8]) && error.contains("enough"), "{sizes:?} {error}");
}

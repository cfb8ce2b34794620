use std::collections::HashMap;

use fastrand::Rng;
use tutti_ccl::Communicator;
use tutti_join::arrow_schema::DataType;
use tutti_join::gpu::Gpu;
use tutti_join::{Batches, collect, distribute, shuffle_on};

use crate::devices::on_gpu;
use crate::reference::{rows_of, sorted};
use crate::tables::{payload_types, random_table};

/// `moves` gives a rank's share, that shuffled, and that collected at rank 0.
fn check(moves: impl Fn(&Communicator, Option<Batches>) -> [Batches; 3] + Sync) {
    for (ranks, rows) in [(1, 10), (2, 0), (3, 2), (5, 20_000)] {
        let table = random_table(
            &mut Rng::with_seed(rows as u64),
            rows,
            &[DataType::Utf8, DataType::Float32],
            &payload_types(),
            100,
        );
        let whole = Batches { schema: table.schema(), batches: vec![table] };
        let outcomes = Communicator::run_threads(ranks, |comm| {
            let [share, shuffled, collected] = moves(comm, (comm.rank() == ranks - 1).then(|| whole.clone()));
            assert!(share.rows().abs_diff(rows / ranks) <= 1 && share.schema == whole.schema);
            Ok([shuffled, collected].map(|table| rows_of(&table)))
        })
        .unwrap();
        assert!(
            outcomes[0][1] == rows_of(&whole)
                && outcomes[1..].iter().all(|[_, collected]| collected.is_empty())
        );
        assert!(
            sorted(outcomes.iter().flat_map(|[shuffled, _]| shuffled.clone()).collect())
                == sorted(rows_of(&whole))
        );
        let mut owners = HashMap::new();
        for (rank, [shuffled, _]) in outcomes.iter().enumerate() {
            assert!(
                shuffled.iter().all(|row| *owners.entry(&row[..2]).or_insert(rank) == rank)
                    && (rows < 100 || !shuffled.is_empty())
            );
        }
    }
}

#[test]
fn a_table_is_distributed_shuffled_and_collected() {
    check(|comm, whole| {
        let share = distribute(comm, whole).unwrap();
        let shuffled = shuffle_on(comm, share.clone().into(), &["k0", "k1"]).unwrap();
        [share.clone(), shuffled, collect(comm, share.into(), 0).unwrap()]
    });
}

#[test]
fn the_same_is_done_between_gpus() {
    on_gpu(|| {
        check(|comm, whole| {
            let mut gpu = Gpu::open(comm).unwrap();
            let whole = whole.map(|whole| gpu.upload(whole.into()).unwrap());
            let share = gpu.distribute(whole.as_ref()).unwrap();
            let (shuffled, collected) =
                (gpu.shuffle_on(&share, &["k0", "k1"]).unwrap(), gpu.collect(&share, 0).unwrap());
            [share, shuffled, collected].map(|table| table.download().unwrap())
        })
    });
}

use std::collections::HashMap;

use fastrand::Rng;
use tutti_ccl::Communicator;
use tutti_join::arrow_schema::DataType;
use tutti_join::{Batches, collect, distribute, shuffle_on};

use crate::reference::{rows_of, sorted};
use crate::tables::{payload_types, random_table};

#[test]
fn a_table_is_distributed_shuffled_and_collected() {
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
            let share = distribute(comm, (comm.rank() == ranks - 1).then(|| whole.clone())).unwrap();
            assert!(share.rows().abs_diff(rows / ranks) <= 1 && share.schema == whole.schema);
            let shuffled = shuffle_on(comm, share.clone().into(), &["k0", "k1"]).unwrap();
            Ok([shuffled, collect(comm, share.into(), 0).unwrap()].map(|table| rows_of(&table)))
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

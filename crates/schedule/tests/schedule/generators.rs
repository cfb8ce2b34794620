use tutti_schedule::cost::{Candidates, Cost, Model};
use tutti_schedule::{Algorithm, Collective, Kind};

use crate::built_ins;

#[test]
fn every_algorithm_verifies_and_gives_all_ranks_the_same_bits() {
    for ranks in (1..=20).chain([31, 32, 33, 100]) {
        for (algorithm, collective) in built_ins(ranks) {
            let verified = algorithm.generate(collective).unwrap().verify();
            assert!(verified.unwrap_or_else(|error| panic!("{algorithm} {collective}: {error}")).same_bits());
        }
    }
}

#[test]
fn pipelined_algorithms_take_any_number_of_chunks_and_others_refuse() {
    for (algorithm, collective) in built_ins(6) {
        for chunks in if algorithm == Algorithm::Stragglar { [5, 15, 50] } else { [1, 3, 50] } {
            let schedule = algorithm.generate_pipelined(collective, chunks);
            assert_eq!(schedule.is_ok(), algorithm.is_pipelined(collective.kind()));
            if let Ok(schedule) = schedule {
                assert_eq!(schedule.verify().unwrap().chunks, chunks);
            }
        }
    }
}

#[test]
fn a_part_is_exactly_what_its_rank_does_in_the_whole() {
    for ranks in [1, 2, 5, 8, 11] {
        for (algorithm, collective) in built_ins(ranks) {
            for rank in 0..ranks as u32 {
                let mut whole = algorithm.generate(collective).unwrap();
                whole
                    .steps
                    .iter_mut()
                    .for_each(|step| step.transfers.retain(|t| t.from == rank || t.to == rank));
                let mut part = algorithm.generate_part(collective, rank as usize).unwrap();
                part.steps.resize_with(whole.steps.len(), Default::default);
                assert_eq!(
                    (part.steps, part.chunks),
                    (whole.steps, whole.chunks),
                    "{algorithm} {collective}"
                );
            }
        }
    }
}

#[test]
fn parts_work_where_the_whole_is_past_the_limit() {
    let collective = Collective::new(Kind::Allreduce, 20_000).unwrap();
    assert_eq!(Algorithm::Ring.generate_part(collective, 777).unwrap().steps.len(), 39_998);
    let error = Algorithm::Ring.generate(collective).unwrap_err().to_string();
    assert!(error.contains("limit of 16777216 transfers"), "{error}");
}

#[test]
fn steps_and_volumes_are_those_of_the_manual() {
    use Algorithm::*;
    for (n, log) in [(2, 1), (8, 3), (16, 4)] {
        let (others, size) = ((n - 1) as f64, n as f64);
        for (algorithm, kind, steps, moved) in [
            (OneShot, Kind::Allreduce, 1, others),
            (TwoShot, Kind::Allreduce, 2, 2.0 * others / size),
            (Ring, Kind::Allreduce, 2 * (n - 1), 2.0 * others / size),
            (RecursiveDoubling, Kind::Allreduce, log, log as f64),
            (HalvingDoubling, Kind::Allreduce, 2 * log, 2.0 * others / size),
            (Binomial, Kind::Broadcast, log, log as f64),
            (Bruck, Kind::Allgather, log, others),
            (Bruck, Kind::Alltoall, log, log as f64 * size / 2.0),
            (Pairwise, Kind::Alltoall, n - 1, others),
        ] {
            let collective = Collective::new(kind, n).unwrap();
            let cost = Cost::of(&algorithm.generate(collective).unwrap());
            assert_eq!((cost.steps, cost.moved), (steps, moved), "{algorithm} {collective}");
            assert_eq!(Cost::estimate(algorithm, collective), Some(cost), "{algorithm} {collective}");
        }
    }
}

#[test]
fn the_model_trades_latency_for_bandwidth() {
    let choice = |kind, ranks, model, bytes| {
        Candidates::new(Collective::new(kind, ranks).unwrap()).fastest(model, bytes).recipe.algorithm
    };
    assert_eq!(choice(Kind::Allreduce, 8, &Model::STAGED, 64), Algorithm::OneShot);
    assert_eq!(choice(Kind::Allreduce, 8, &Model::STAGED, 1 << 20), Algorithm::TwoShot);
    assert_eq!(choice(Kind::Allreduce, 1024, &Model::NETWORK, 64), Algorithm::RecursiveDoubling);
    assert_eq!(choice(Kind::Allreduce, 1024, &Model::NETWORK, 16 << 20), Algorithm::HalvingDoubling);
    assert_eq!(choice(Kind::Alltoall, 1024, &Model::NETWORK, 8), Algorithm::Bruck);
}

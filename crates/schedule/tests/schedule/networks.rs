//! Hierarchies and the simulator.

use std::sync::Arc;

use fastrand::Rng;
use tutti_schedule::cost::{Candidates, Model};
use tutti_schedule::plan::relay::Relay;
use tutti_schedule::simulate::Network;
use tutti_schedule::{Algorithm, Collective, Hosts, Kind, Recipe};

use crate::built_ins;

#[test]
fn every_algorithm_runs_among_any_hosts_and_parts_match_the_whole() {
    let mut rng = Rng::with_seed(7);
    for ranks in (2..=11).flat_map(|ranks| [ranks; 3]) {
        let count = rng.usize(1..=ranks);
        let hosts = Arc::new(Hosts::new((0..ranks).map(|_| rng.usize(..count))));
        for (algorithm, collective) in built_ins(ranks) {
            let recipe = Recipe::across(algorithm, collective.kind(), &hosts, rng.bool());
            let whole = recipe.generate(collective).unwrap().verify();
            let whole = whole.unwrap_or_else(|error| panic!("{recipe} {collective} on {hosts:?}: {error}"));
            assert!(whole.same_bits());
            for rank in 0..ranks {
                assert_eq!(
                    Relay::lower(&recipe.generate_part(collective, rank).unwrap(), rank),
                    Relay::lower(&whole, rank)
                );
            }
        }
    }
}

#[test]
fn the_chosen_schedule_sends_the_fewest_possible_bytes_between_hosts() {
    // Four hosts with 3, 1, 2 and 2 ranks, interleaved. The bounds are in blocks, over all links.
    let hosts = Arc::new(Hosts::new([0, 1, 2, 0, 3, 2, 0, 3]));
    for (kind, bound) in [
        (Kind::Allreduce, 6),
        (Kind::Broadcast, 3),
        (Kind::Reduce, 3),
        (Kind::Allgather, 24),
        (Kind::ReduceScatter, 24),
    ] {
        let collective = Collective::rooted(kind, 8, 5).unwrap();
        let schedule = Candidates::across(collective, &hosts)
            .fastest(&Model::NETWORK, 64 << 20)
            .recipe
            .generate(collective)
            .unwrap();
        let transfers = schedule.steps.iter().flat_map(|step| &step.transfers);
        let crossing =
            transfers.filter(|sent| hosts.host_of(sent.from as usize) != hosts.host_of(sent.to as usize));
        assert_eq!(crossing.count(), bound * schedule.chunks, "{kind}");
    }
}

#[test]
fn at_thousands_of_ranks_each_talks_to_few() {
    for ranks_per_host in [1, 8] {
        let hosts = Arc::new(Hosts::new((0..4096).map(|rank| rank / ranks_per_host)));
        for kind in [Kind::Allreduce, Kind::Allgather, Kind::ReduceScatter, Kind::Broadcast, Kind::Barrier] {
            let collective = Collective::new(kind, 4096).unwrap();
            let candidates = Candidates::across(collective, &hosts);
            for bytes in
                [4, 64 << 10, 1 << 30].into_iter().filter(|&bytes| kind != Kind::Barrier || bytes == 4)
            {
                let recipe = candidates.fastest(&Model::NETWORK, bytes).recipe;
                let peers = Relay::lower(&recipe.generate_part(collective, 0).unwrap(), 0).links.len();
                assert!(peers <= 32, "{recipe} {kind} of {bytes} bytes has {peers} peers");
            }
        }
    }
}

#[test]
fn simulated_times_are_those_of_the_textbook() {
    // 8,000 bytes at 1,000 a second, in one segment, with a latency of half a second.
    for (topology, algorithm, kind, expected) in [
        ("hub:8", Algorithm::Ring, Kind::Allreduce, 14.0 * (0.5 + 1.0)),
        ("ring:8", Algorithm::Ring, Kind::Allreduce, 14.0 * (0.5 + 1.0)),
        ("hub:8", Algorithm::RecursiveDoubling, Kind::Allreduce, 3.0 * (0.5 + 8.0)),
        ("hypercube:3", Algorithm::RecursiveDoubling, Kind::Allreduce, 3.0 * (0.5 + 8.0)),
        ("hub:8", Algorithm::OneShot, Kind::Broadcast, 0.5 + 7.0 * 8.0),
        ("hub:8", Algorithm::OneShot, Kind::Gather, 0.5 + 7.0 * 8.0),
        ("full:8", Algorithm::TwoShot, Kind::Allreduce, 2.0 * (0.5 + 1.0)),
        ("line:8", Algorithm::Ring, Kind::Broadcast, 7.0 * 0.5 + 14.0),
        ("line:8", Algorithm::OneShot, Kind::Sendrecv, 7.0 * (0.5 + 8.0)),
        ("star:8", Algorithm::OneShot, Kind::Broadcast, 0.5 + 8.0),
    ] {
        let network = Network {
            topology: topology.parse().unwrap(),
            ranks_per_node: 1,
            latency: 0.5,
            bandwidth: 1000.0,
        };
        let collective = Collective::new(kind, 8).unwrap();
        let streamed = network.time_recipe(&algorithm.into(), collective, 8000).unwrap();
        let whole =
            network.time_schedule(&algorithm.generate(collective).unwrap().verify().unwrap(), 8000).unwrap();
        assert_eq!((streamed.late, whole.late), (expected, expected), "{algorithm} {kind} on {topology}");
    }
}

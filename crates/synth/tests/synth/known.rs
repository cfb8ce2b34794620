//! Results from Cai et al., "Synthesizing Optimal Collective Algorithms", from msccl-tools, and from counting.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tutti_schedule::topology::Join;
use tutti_schedule::{Collective, Kind, Multiroot, Topology};
use tutti_synth::{Control, Model, Problem, Ratio, Verdict};

use crate::{is_possible, problem};

#[test]
fn instances_have_their_known_verdicts() {
    for (topology, kind, instance, expected) in [
        ("dgx1", "allgather", [6, 3, 7], true),
        ("dgx1", "allgather", [6, 7, 7], true),
        ("dgx1", "allgather", [6, 2, 7], false),
        ("dgx1", "allgather", [3, 2, 4], false),
        ("dgx1", "reduce_scatter", [2, 2, 3], true),
        ("dgx1", "broadcast", [18, 5, 5], true),
        ("dgx1", "broadcast", [3, 2, 2], false),
        ("dgx1", "gather", [6, 3, 7], true),
        ("dgx1", "alltoall", [3, 2, 8], true),
        ("dgx1", "alltoall", [3, 8, 8], true),
        ("dgx1", "alltoall", [1, 2, 2], false),
        ("dgx1", "allreduce", [8, 4, 4], true),
        ("dgx1", "allreduce", [48, 6, 14], true),
        ("amd8", "allgather", [6, 1, 1], false),
        ("hub:16", "broadcast", [1, 3, 3], false),
        ("hub:16", "allreduce", [1, 4, 4], true),
        ("line:16", "broadcast", [4, 17, 17], false),
        ("ring:8", "alltoall", [1, 7, 7], false),
        ("ring:16", "allgather", [2, 15, 15], true),
        ("ring:5", "allreduce", [1, 3, 1 << 20], true),
        ("ring:5", "allreduce", [1, 2, 1 << 20], false),
    ] {
        assert_eq!(
            is_possible(&problem(topology, kind, Model::Accumulator), instance),
            expected,
            "{kind} on {topology}: {instance:?}"
        );
    }
}

#[test]
fn an_allreduce_on_a_ring_takes_half_its_length_rounded_up_or_with_scratch_down() {
    for ranks in 1..=13usize {
        let expected = [
            (Model::Accumulator, if ranks < 4 { ranks / 2 } else { ranks.div_ceil(2) }),
            (Model::Scratch, ranks / 2),
        ];
        for (model, steps) in expected {
            let best = problem(&format!("ring:{ranks}"), "allreduce", model)
                .least_steps(1, &Control::default())
                .unwrap();
            assert_eq!(
                (best.solution.steps, best.is_proven(), best.least_steps_with_scratch),
                (steps, true, ranks / 2),
                "{ranks}, {model}"
            );
        }
    }
}

#[test]
fn fronts_are_the_published_ones() {
    let front = |topology, kind, chunks| {
        let front = problem(topology, kind, Model::Accumulator).pareto(chunks, &Control::default()).unwrap();
        assert!(front.is_complete);
        front.points.iter().map(|point| (point.steps, point.rounds_per_chunk())).collect::<Vec<_>>()
    };
    assert_eq!(front("dgx1", "allgather", 6), [(2, Ratio::new(3, 2)), (3, Ratio::new(7, 6))]);
    assert_eq!(front("ring:4", "allreduce", 2), [(2, Ratio::new(1, 1)), (4, Ratio::new(3, 4))]);
}

#[test]
fn heuristics_come_within_a_tenth_of_the_bandwidth_bound() {
    let uneven =
        "amd8".parse::<Topology>().unwrap().joined(Join { copies: 5, width: 12, switched: true }).unwrap();
    let topologies =
        ["torus:16x16", "8xdgx1", "hub:50", "3xhub:12", "star:40"].map(|name| name.parse().unwrap());
    for topology in topologies.into_iter().chain([uneven]) {
        for kind in [Kind::Allgather, Kind::ReduceScatter, Kind::Allreduce, Kind::Gather] {
            let problem =
                Problem::new(&topology, Collective::new(kind, topology.nodes()).unwrap(), Model::Accumulator)
                    .unwrap();
            let gap = problem.heuristic(None, &Control::default()).unwrap().rounds_per_chunk()
                / problem.bounds().rounds_per_chunk;
            assert!((Ratio::ONE..Ratio::new(11, 10)).contains(&gap), "{kind} on {topology}: {gap}");
        }
    }
}

#[test]
fn a_search_with_no_time_still_has_a_schedule_for_every_collective() {
    let interrupted = Control::default();
    interrupted.interrupt().store(true, Ordering::Relaxed);
    for topology in ["star:7", "torus:3x4", "2xdgx1", "hub:5"].map(|name| name.parse::<Topology>().unwrap()) {
        let ranks = topology.nodes();
        let built_in = Kind::BUILT_IN.iter().map(|&kind| Collective::rooted(kind, ranks, 3));
        let multiroot = [Multiroot::Broadcast, Multiroot::Scatter, Multiroot::Gather]
            .map(|kind| Collective::multiroot(kind, ranks, &[4, 1]));
        for collective in built_in.chain(multiroot) {
            let problem = Problem::new(&topology, collective.unwrap(), Model::Accumulator).unwrap();
            let best = problem.least_steps(3, &interrupted).unwrap();
            assert!(
                best.solution.rounds == best.solution.steps
                    && best.least_steps_with_scratch <= best.solution.steps
            );
            assert!(!problem.pareto(2, &Control::new(Duration::ZERO)).unwrap().points.is_empty());
        }
    }
    let hard = problem("ring:15", "allreduce", Model::Accumulator);
    assert!(matches!(hard.instance(1, 7, 7, &interrupted).unwrap(), Verdict::Undecided));
    assert!(!hard.least_steps(1, &interrupted).unwrap().is_proven());
}

//! Tests of schedules, from generating to lowering.

mod exchanges;
mod files;
mod generators;
mod late;
mod msccl;
mod networks;
mod plans;
#[path = "../../../../tests/support/random_schedule.rs"]
mod random_schedule;
mod topologies;
mod verifier;

use tutti_schedule::{Algorithm, Collective, Kind};

/// Every algorithm of every collective, with the first, a middle and the last root.
fn built_ins(ranks: usize) -> impl Iterator<Item = (Algorithm, Collective)> {
    Kind::BUILT_IN.iter().flat_map(move |&kind| {
        let roots = if kind.is_rooted() { vec![0, ranks / 2, ranks - 1] } else { vec![0] };
        roots.into_iter().flat_map(move |root| {
            Algorithm::all_for(kind)
                .map(move |algorithm| (algorithm, Collective::rooted(kind, ranks, root).unwrap()))
        })
    })
}

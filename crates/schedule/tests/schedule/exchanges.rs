//! Runs plans of grouped messages on symbols. Within a group, and among a round's folds, nothing has an order.

use std::collections::{BTreeSet, HashMap, HashSet};

use fastrand::Rng;
use tutti_schedule::plan::exchange::{Exchange, Round};
use tutti_schedule::plan::{Area, Place};
use tutti_schedule::{Collective, Kind, Verified};

use crate::built_ins;
use crate::random_schedule::random_schedule;

type Address = (usize, Area, usize, u32);
/// The block id, the chunk and the set of contributors.
type Symbol = (usize, u32, u64);

/// Applies moves that run at the same time: each sums its sources into its targets.
fn apply(memory: &mut HashMap<Address, Symbol>, moves: Vec<(Vec<Address>, Vec<Address>)>) {
    let mut written = HashSet::new();
    for (index, (sources, targets)) in moves.iter().enumerate() {
        let sum = sources.iter().map(|source| memory[source]).reduce(|a, b| {
            assert_eq!((a.0, a.1, a.2 & b.2), (b.0, b.1, 0));
            (a.0, a.1, a.2 | b.2)
        });
        for target in targets.iter().filter(|&target| sources[..] != [*target]) {
            let is_read =
                moves.iter().enumerate().any(|(other, (read, _))| other != index && read.contains(target));
            assert!(written.insert(*target) && !is_read, "{target:?} is contended");
            memory.insert(*target, sum.unwrap());
        }
    }
}

fn simulate(schedule: &Verified, in_place: bool) {
    let (collective, exchange) = (schedule.collective, Exchange::lower(schedule, in_place));
    let at = |rank: usize, area, index: usize, chunk| match area {
        Area::Stage => (rank, area, index, 0),
        Area::Input if in_place && let Some(block) = collective.alias(rank, index) => {
            (rank, Area::Output, block, chunk)
        }
        _ => (rank, area, index, chunk),
    };
    let address = |place: &Place, chunk| {
        assert!(place.area != Area::Stage || (place.index as usize) < exchange.slots);
        at(place.rank as usize, place.area, place.index as usize, chunk)
    };
    let pieces = |blocks: fn(Collective, usize) -> usize| {
        let blocks = (0..collective.ranks())
            .flat_map(move |rank| (0..blocks(collective, rank)).map(move |block| (rank, block)));
        blocks.flat_map(|(rank, block)| (0..schedule.chunks as u32).map(move |chunk| (rank, block, chunk)))
    };
    let mut memory: HashMap<_, _> = pieces(Collective::input_blocks)
        .map(|(rank, block, chunk)| {
            (at(rank, Area::Input, block, chunk), (collective.input_block_id(rank, block), chunk, 1 << rank))
        })
        .collect();

    let idle = Round::default();
    for step in exchange.rounds.iter().flatten().map(|round| round.step).collect::<BTreeSet<_>>() {
        let rounds: Vec<_> = exchange
            .rounds
            .iter()
            .map(|rounds| rounds.iter().find(|round| round.step == step).unwrap_or(&idle))
            .collect();
        let mut messages = Vec::new();
        for (from, to) in (0..rounds.len()).flat_map(|from| (0..rounds.len()).map(move |to| (from, to))) {
            let sends: Vec<_> = rounds[from].sends.iter().filter(|send| send.peer as usize == to).collect();
            let receives: Vec<_> =
                rounds[to].receives.iter().filter(|receive| receive.peer as usize == from).collect();
            assert_eq!(sends.len(), receives.len());
            for (send, receive) in sends.into_iter().zip(receives) {
                assert_eq!((send.piece, send.place.partial), (receive.piece, receive.place.partial));
                messages.push([send, receive].map(|end| vec![address(&end.place, end.piece.chunk)]).into());
            }
        }
        apply(&mut memory, messages);
        let folds = rounds.iter().flat_map(|round| &round.folds).map(|fold| {
            assert!(fold.sources.iter().all(|source| source.rank == fold.targets[0].rank));
            [&fold.sources, &fold.targets]
                .map(|places| places.iter().map(|place| address(place, fold.piece.chunk)).collect())
                .into()
        });
        apply(&mut memory, folds.collect());
    }
    for (rank, block, chunk) in pieces(Collective::output_blocks) {
        let contributors = collective.contributors(rank, block).map(|rank| 1 << rank).sum();
        assert_eq!(
            memory[&(rank, Area::Output, block, chunk)],
            (collective.output_block_id(rank, block), chunk, contributors)
        );
    }
}

#[test]
fn exchanges_of_built_in_and_random_schedules_are_right() {
    let mut rng = Rng::with_seed(4);
    let random = (0..1500).map(|_| {
        let ranks = rng.usize(1..6);
        let collective = Collective::rooted(*rng.choice(Kind::BUILT_IN).unwrap(), ranks, rng.usize(..ranks));
        random_schedule(collective.unwrap(), &mut rng)
    });
    let built_in =
        (1..=9).flat_map(built_ins).map(|(algorithm, collective)| algorithm.generate(collective).unwrap());
    for schedule in built_in.chain(random).map(|schedule| schedule.verify().unwrap()) {
        for in_place in [false, true] {
            let outcome = std::panic::catch_unwind(|| simulate(&schedule, in_place));
            assert!(outcome.is_ok(), "in place: {in_place}, of {}", schedule.to_json());
        }
    }
}

//! Schedules that are right but follow no plan: random trees, relays, shared partial sums and waste.

use fastrand::Rng;
use tutti_schedule::{Action, Collective, Schedule, Slot, Step, Transfer};

#[derive(Clone)]
struct Held {
    rank: usize,
    slot: Slot,
    /// The block id and the chunk.
    piece: (usize, usize),
    contributors: u64,
    /// The first step that may read it.
    ready: usize,
}

fn combine(schedule: &mut Schedule, parts: &[Held], rank: usize, slot: Option<Slot>, rng: &mut Rng) -> Held {
    let step = parts.iter().map(|part| part.ready).max().unwrap() + rng.usize(..2);
    schedule.steps.resize_with(schedule.steps.len().max(step + 1), Step::default);
    let dst = slot.unwrap_or_else(|| {
        schedule.scratch += 1;
        Slot::Scratch(schedule.scratch as u32 - 1)
    });
    for (index, part) in parts.iter().enumerate() {
        let action = if index == 0 { Action::Copy } else { Action::Add };
        let transfer = Transfer { action, from: part.rank as u32, src: part.slot, to: rank as u32, dst };
        schedule.steps[step].transfers.push(transfer);
    }
    let contributors = parts.iter().map(|part| part.contributors).sum();
    Held { rank, slot: dst, piece: parts[0].piece, contributors, ready: step + 1 }
}

pub fn random_schedule(collective: Collective, rng: &mut Rng) -> Schedule {
    let (ranks, chunks) = (collective.ranks(), rng.usize(1..4));
    let mut schedule =
        Schedule { name: "random".into(), collective, chunks, scratch: 0, steps: Vec::new(), late: None };
    let mut pool = Vec::new();
    for rank in 0..ranks {
        pool.extend((0..collective.input_blocks(rank) * chunks).map(|index| {
            let piece = (collective.input_block_id(rank, index / chunks), index % chunks);
            Held { rank, slot: Slot::Input(index as u32), piece, contributors: 1 << rank, ready: 0 }
        }));
    }
    for rank in 0..ranks {
        for index in 0..collective.output_blocks(rank) * chunks {
            let piece = (collective.output_block_id(rank, index / chunks), index % chunks);
            let mut wanted: u64 = collective.contributors(rank, index / chunks).map(|rank| 1 << rank).sum();
            let mut parts = Vec::new();
            rng.shuffle(&mut pool);
            for held in pool.iter().filter(|held| held.piece == piece) {
                if held.contributors & !wanted == 0 {
                    wanted &= !held.contributors;
                    parts.push(held.clone());
                }
            }
            while rng.bool() {
                let some = parts.split_off(rng.usize(..parts.len()));
                let made = combine(&mut schedule, &some, rng.usize(..ranks), None, rng);
                pool.push(made.clone());
                if rng.usize(..5) == 0 { parts.extend(some) } else { parts.push(made) }
            }
            pool.push(combine(&mut schedule, &parts, rank, Some(Slot::Output(index as u32)), rng));
        }
    }
    schedule
}

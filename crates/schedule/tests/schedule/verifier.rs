use std::collections::HashMap;

use fastrand::Rng;
use tutti_schedule::Action::{Add, Copy, Overwrite};
use tutti_schedule::Slot::{Input, Output, Scratch};
use tutti_schedule::{Action, Collective, Kind, Schedule, Slot, Step, Transfer};

use crate::built_ins;

type Row = (Action, u32, Slot, u32, Slot);

fn schedule(kind: Kind, ranks: usize, steps: &[&[Row]]) -> Schedule {
    let transfer = |&(action, from, src, to, dst): &Row| Transfer { action, from, src, to, dst };
    let steps = steps.iter().map(|rows| Step { transfers: rows.iter().map(transfer).collect() }).collect();
    Schedule {
        name: "test".into(),
        collective: Collective::new(kind, ranks).unwrap(),
        chunks: 1,
        scratch: 2,
        late: None,
        steps,
    }
}

#[test]
fn a_rejection_names_the_rank_step_chunk_and_cause() {
    let seed: &[Row] = &[(Copy, 0, Input(0), 0, Output(0)), (Copy, 1, Input(0), 1, Output(0))];
    let cases: [(&[Row], &str); 10] = [
        (&[], "rank 0, step 0, output chunk 0: the result lacks the contribution of rank 1"),
        (
            &[(Add, 1, Input(0), 1, Output(0))],
            "rank 1, step 1, output chunk 0: the contribution of rank 1 is added twice",
        ),
        (&[(Add, 1, Scratch(1), 0, Output(0))], "rank 1, step 1, scratch chunk 1: it is read before"),
        (&[(Add, 1, Input(0), 0, Scratch(0))], "rank 0, step 1, scratch chunk 0: it is read before"),
        (&[(Copy, 1, Input(0), 0, Output(0))], "rank 0, step 1, output chunk 0: a copy would lose"),
        (
            &[(Overwrite, 1, Input(0), 0, Input(0))],
            "rank 0, step 1, input chunk 0: an input cannot be written",
        ),
        (&[(Add, 2, Input(0), 0, Output(0))], "rank 2, step 1, input chunk 0: there is no such rank"),
        (
            &[(Copy, 0, Input(0), 1, Scratch(2))],
            "rank 1, step 1, scratch chunk 2: this rank's buffer has only 2",
        ),
        (
            &[(Overwrite, 0, Input(0), 0, Output(0)), (Overwrite, 1, Input(0), 0, Output(0))],
            "rank 0, step 1, output chunk 0: two transfers replace it",
        ),
        (
            &[(Copy, 0, Scratch(0), 1, Scratch(1)), (Copy, 1, Scratch(1), 0, Scratch(0))],
            "rank 0, step 1, scratch chunk 0: deadlock: ranks 0, 1 each wait",
        ),
    ];
    for (second_step, expected) in cases {
        let error = schedule(Kind::Allreduce, 2, &[seed, second_step]).verify().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    let swapped = schedule(Kind::Allgather, 2, &[&[(Copy, 1, Input(0), 0, Output(0))]]).verify().unwrap_err();
    assert!(
        swapped.to_string().ends_with("needs chunk 0 of rank 0's block but gets chunk 0 of rank 1's block")
    );
}

#[test]
fn ranks_that_sum_in_different_orders_are_reported() {
    let first =
        [0, 1, 2].map(|r| [(Copy, r, Input(0), r, Output(0)), (Add, (r + 1) % 3, Input(0), r, Output(0))]);
    let second = [0, 1, 2].map(|r| (Add, (r + 2) % 3, Input(0), r, Output(0)));
    assert!(!schedule(Kind::Allreduce, 3, &[first.as_flattened(), &second]).verify().unwrap().same_bits());
}

/// Runs a schedule on lists of (rank, input slot), and compares with the definition of the collective.
fn computes_its_collective(schedule: &Schedule) -> Option<bool> {
    let (collective, chunks) = (schedule.collective, schedule.chunks);
    let (n, root) = (collective.ranks(), collective.root());
    let mut slots = HashMap::new();
    for rank in 0..n {
        let inputs = 0..collective.input_blocks(rank) * chunks;
        slots.extend(inputs.map(|index| ((rank as u32, Input(index as u32)), vec![(rank, index)])));
    }
    for step in &schedule.steps {
        let before = slots.clone();
        let (adds, others): (Vec<&Transfer>, _) =
            step.transfers.iter().partition(|transfer| transfer.action == Add);
        for t in others {
            slots.insert((t.to, t.dst), before.get(&(t.from, t.src))?.clone());
        }
        for t in adds {
            slots.get_mut(&(t.to, t.dst))?.extend(before.get(&(t.from, t.src))?);
        }
    }
    let outputs =
        (0..n).flat_map(|rank| (0..collective.output_blocks(rank) * chunks).map(move |index| (rank, index)));
    Some(outputs.into_iter().all(|(rank, index)| {
        let (block, chunk) = (index / chunks, index % chunks);
        let expected: Vec<_> = match collective.kind() {
            Kind::Custom => unreachable!("the schedules are of built-in collectives"),
            Kind::Allreduce | Kind::Reduce | Kind::Barrier => (0..n).map(|from| (from, chunk)).collect(),
            Kind::Scan => (0..=rank).map(|from| (from, chunk)).collect(),
            Kind::ReduceScatter => (0..n).map(|from| (from, rank * chunks + chunk)).collect(),
            Kind::Broadcast => vec![(root, chunk)],
            Kind::Scatter => vec![(root, rank * chunks + chunk)],
            Kind::Allgather | Kind::Gather => vec![(block, chunk)],
            Kind::Alltoall => vec![(block, rank * chunks + chunk)],
            Kind::Sendrecv => vec![((rank + n - 1) % n, chunk)],
        };
        slots.get_mut(&(rank as u32, Output(index as u32))).is_some_and(|found| {
            found.sort_unstable();
            *found == expected
        })
    }))
}

#[test]
fn no_damaged_schedule_that_computes_something_else_is_accepted() {
    let mut rng = Rng::with_seed(1);
    let mut rejected = 0;
    for (algorithm, collective) in (2..=6).flat_map(built_ins) {
        let sound = algorithm.generate(collective).unwrap();
        assert_eq!(computes_its_collective(&sound), Some(true), "{algorithm} {collective}");
        for _ in 0..20 {
            let mut damaged = sound.clone();
            let steps = damaged.steps.len();
            let from_step = rng.usize(..steps);
            let transfers = &mut damaged.steps[from_step].transfers;
            let mut transfer = transfers.swap_remove(rng.usize(..transfers.len()));
            let slot = rng.choice([Input, Output, Scratch]).unwrap()(rng.u32(..4));
            let (mut to_step, mut copies) = (from_step, 1);
            match rng.usize(..7) {
                0 => copies = rng.choice([0, 2]).unwrap(),
                1 => to_step = rng.usize(..steps),
                2 => transfer.action = rng.choice([Copy, Add, Overwrite]).unwrap(),
                3 => transfer.from = rng.u32(..6),
                4 => transfer.to = rng.u32(..6),
                5 => transfer.src = slot,
                _ => transfer.dst = slot,
            }
            damaged.steps[to_step].transfers.extend(vec![transfer; copies]);
            match damaged.clone().verify() {
                Ok(_) => assert_eq!(computes_its_collective(&damaged), Some(true), "{damaged:?}"),
                Err(_) => rejected += 1,
            }
        }
    }
    assert!(rejected > 3000, "only {rejected} were damaged enough");
}

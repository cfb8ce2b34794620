//! Runs all ranks' plans on symbols, with vector clocks. One interleaving then shows every race
//! that any interleaving could have.

use std::collections::HashMap;

use fastrand::Rng;
use tutti_schedule::plan::{Access, Area, Kept, Place, Plan, Task};
use tutti_schedule::{Action, Algorithm, Collective, Kind, Recipe, Slot, Verified};

use crate::built_ins;
use crate::random_schedule::random_schedule;

const ACCESSES: [Access; 6] =
    [Access::Staged, Access::Traded, Access::ReadInputs, Access::Read, Access::ReadWrite, Access::WriteFirst];

/// The owner, the area, the other end of a lane, the block or slot, and the chunk of a buffer.
type Address = (usize, Area, usize, usize, u32);

#[derive(Default, Clone)]
struct Cell {
    /// The block id, the chunk and the set of contributors.
    value: Option<(u32, u32, u64)>,
    /// The rank and time of the last write, and of all reads since.
    write: Option<(usize, usize)>,
    reads: Vec<(usize, usize)>,
}

struct Simulation {
    collective: Collective,
    in_place: bool,
    memory: HashMap<Address, Cell>,
    clocks: Vec<Vec<usize>>,
    /// Each rank's marks, with its clock when it published them.
    marks: Vec<Vec<(u32, Vec<usize>)>>,
}

impl Simulation {
    fn new(collective: Collective, in_place: bool) -> Self {
        let n = collective.ranks();
        let clocks = (0..n).map(|rank| (0..n).map(|other| usize::from(other == rank)).collect()).collect();
        Self { collective, in_place, memory: HashMap::new(), clocks, marks: vec![Vec::new(); n] }
    }

    fn finish(&mut self, plans: &[Plan]) {
        let mut tasks: Vec<_> = plans.iter().map(|plan| plan.tasks.iter().peekable()).collect();
        while (0..plans.len())
            .filter(|&rank| tasks[rank].next_if(|task| self.try_task(rank, task)).is_some())
            .count()
            > 0
        {}
        assert!(tasks.iter_mut().all(|tasks| tasks.peek().is_none()), "deadlock");
    }

    fn address(&self, viewer: usize, place: &Place, chunk: u32) -> Address {
        let (rank, index) = (place.rank as usize, place.index as usize);
        match (place.area, self.collective.alias(rank, index).filter(|_| self.in_place)) {
            (Area::Input, Some(block)) => (rank, Area::Output, 0, block, chunk),
            (Area::Input | Area::Output, _) => (rank, place.area, 0, index, chunk),
            (Area::Stage, _) => (rank, Area::Stage, 0, index, 0),
            (Area::Shelf, _) => {
                assert_eq!(viewer, rank);
                (rank, Area::Shelf, 0, index, 0)
            }
            (Area::LaneTo, _) => (viewer, Area::LaneTo, rank, index, 0),
            (Area::LaneFrom, _) => (rank, Area::LaneTo, viewer, index, 0),
        }
    }

    /// False if the rank must wait.
    fn try_task(&mut self, me: usize, task: &Task) -> bool {
        self.clocks[me][me] += 1;
        match task {
            Task::Signal(mark) => self.marks[me].push((*mark, self.clocks[me].clone())),
            Task::Wait(goals) => {
                for goal in goals {
                    let reached = self.marks[goal.rank as usize].iter().find(|(mark, _)| *mark >= goal.mark);
                    let Some((_, clock)) = reached else { return false };
                    self.clocks[me]
                        .iter_mut()
                        .zip(clock)
                        .for_each(|(mine, theirs)| *mine = *theirs.max(mine));
                }
            }
            Task::Fold(fold) => {
                let (clock, piece) = (self.clocks[me].clone(), fold.piece);
                let past = |&(rank, time): &(usize, usize)| clock[rank] >= time;
                let mut sum = 0u64;
                for source in &fold.sources {
                    let cell = self.memory.entry(self.address(me, source, piece.chunk)).or_default();
                    assert!(cell.write.iter().all(past), "rank {me} reads {source:?} too early");
                    let (block_id, chunk, contributors) = cell.value.unwrap();
                    assert_eq!((block_id, chunk, contributors & sum), (piece.block_id, piece.chunk, 0));
                    sum |= contributors;
                    cell.reads.push((me, clock[me]));
                }
                assert_eq!(sum.count_ones(), fold.contributions);
                let unchanged = self.address(me, &fold.sources[0], piece.chunk);
                for target in &fold.targets {
                    let address = self.address(me, target, piece.chunk);
                    // Executors skip a copy onto itself.
                    if fold.sources.len() > 1 || address != unchanged {
                        let cell = self.memory.entry(address).or_default();
                        assert!(
                            cell.write.iter().chain(&cell.reads).all(past),
                            "rank {me} writes {target:?} too early"
                        );
                        let value = Some((piece.block_id, piece.chunk, sum));
                        *cell = Cell { value, write: Some((me, clock[me])), reads: Vec::new() };
                    }
                }
            }
        }
        true
    }
}

/// The ranks that are summed in a value on a shelf, from a plain run of the early steps.
fn ranks_in(schedule: &Verified, rank: usize, kept: &Kept) -> u64 {
    let mut held = HashMap::<(u32, Slot), (u32, u64)>::new();
    for rank in 0..schedule.collective.ranks() as u32 {
        held.extend(
            (0..schedule.chunks as u32).map(|chunk| ((rank, Slot::Input(chunk)), (chunk, 1 << rank))),
        );
    }
    for step in &schedule.steps[..schedule.late.as_ref().unwrap().step] {
        let mut sent: Vec<_> =
            step.transfers.iter().map(|sent| (sent, held[&(sent.from, sent.src)])).collect();
        sent.sort_by_key(|(sent, _)| sent.action == Action::Add);
        for (sent, (chunk, ranks)) in sent {
            let old = if sent.action == Action::Add { held[&(sent.to, sent.dst)].1 } else { 0 };
            held.insert((sent.to, sent.dst), (chunk, old | ranks));
        }
    }
    let fits = |&(chunk, ranks): &(u32, u64)| {
        (chunk, ranks.count_ones(), ranks.trailing_zeros()) == (kept.chunk, kept.contributions, kept.lowest)
    };
    held.iter().find(|(site, value)| site.0 as usize == rank && fits(value)).unwrap().1.1
}
fn simulate(schedule: &Verified, access: Access, in_place: bool, late_half: bool) {
    let (collective, n) = (schedule.collective, schedule.collective.ranks());
    let lower = if late_half { Plan::lower_late_half } else { Plan::lower };
    let plans: Vec<_> = (0..n).map(|rank| lower(schedule, rank, access, in_place)).collect();
    let mut run = Simulation::new(collective, in_place);
    let pieces = |blocks: usize| {
        (0..blocks).flat_map(|block| (0..schedule.chunks as u32).map(move |chunk| (block, chunk)))
    };
    let place = |rank: usize, area, block: usize| Place {
        rank: rank as u32,
        area,
        index: block as u32,
        partial: false,
    };
    for (rank, plan) in plans.iter().enumerate() {
        let fresh = Cell { write: Some((rank, 1)), ..Cell::default() };
        for (block, chunk) in pieces(collective.output_blocks(rank)) {
            run.memory.insert(run.address(rank, &place(rank, Area::Output, block), chunk), fresh.clone());
        }
        let is_early = late_half && !schedule.late.as_ref().unwrap().ranks.contains(&rank);
        for (index, kept) in plan.shelf.0.iter().enumerate() {
            let contributors = ranks_in(schedule, rank, kept);
            let cell = Cell { value: Some((0, kept.chunk, contributors)), ..fresh.clone() };
            run.memory.insert((rank, Area::Shelf, 0, index, 0), cell);
        }
        for (block, chunk) in pieces(if is_early { 0 } else { collective.input_blocks(rank) }) {
            let value = Some((collective.input_block_id(rank, block) as u32, chunk, 1 << rank));
            run.memory.insert(
                run.address(rank, &place(rank, Area::Input, block), chunk),
                Cell { value, ..fresh.clone() },
            );
        }
    }

    run.finish(&plans);

    for (&(owner, area, peer, ..), cell) in &run.memory {
        let seen_by = |rank: usize, &(by, time): &(usize, usize)| run.clocks[rank][by] >= time;
        if area.is_buffer() {
            assert!(
                cell.write.iter().chain(&cell.reads).all(|event| seen_by(owner, event)),
                "rank {owner} ends too early"
            );
        } else if area == Area::LaneTo {
            assert!(
                plans[owner].partners.contains(&(peer as u32))
                    && plans[peer].partners.contains(&(owner as u32))
            );
            assert!(
                cell.write.iter().chain(&cell.reads).all(|event| seen_by(peer, event)),
                "a lane is traded too early"
            );
        }
    }
    for rank in 0..n {
        for (block, chunk) in pieces(collective.output_blocks(rank)) {
            let contributors = collective.contributors(rank, block).map(|rank| 1 << rank).sum();
            let expected = (collective.output_block_id(rank, block) as u32, chunk, contributors);
            assert_eq!(run.memory[&(rank, Area::Output, 0, block, chunk)].value, Some(expected));
        }
    }
}

fn simulate_all_ways(schedule: &Verified) {
    for access in ACCESSES {
        for (in_place, late_half) in [(false, false), (true, false), (false, true), (true, true)] {
            let late_half = late_half && schedule.late.is_some();
            let outcome = std::panic::catch_unwind(|| simulate(schedule, access, in_place, late_half));
            assert!(outcome.is_ok(), "{access:?}, in place: {in_place}, of {}", schedule.to_json());
        }
    }
}

#[test]
fn built_in_plans_are_right_and_free_of_races_and_deadlocks() {
    for (algorithm, collective) in (1..=9).flat_map(built_ins) {
        simulate_all_ways(&algorithm.generate(collective).unwrap().verify().unwrap());
    }
}

#[test]
fn so_are_those_for_any_late_ranks() {
    for (ranks, late) in (2..=6).flat_map(|ranks| (1..(1 << ranks) - 1).map(move |late| (ranks, late))) {
        let late: Vec<_> = (0..ranks).filter(|rank| late >> rank & 1 == 1).collect();
        let schedule = Recipe::from(Algorithm::TwoHop)
            .with_late(&late)
            .generate(Collective::new(Kind::Allreduce, ranks).unwrap());
        simulate_all_ways(&schedule.unwrap().verify().unwrap());
    }
}

#[test]
fn an_early_half_fills_the_shelves_and_touches_no_late_rank_or_output() {
    for (algorithm, late) in Algorithm::all_for(Kind::Allreduce)
        .filter(|algorithm| algorithm.expects_late_ranks())
        .flat_map(|algorithm| (0..7).map(move |late| (algorithm, late)))
    {
        let recipe = Recipe::from(algorithm).with_late(&[late]);
        let schedule =
            recipe.generate(Collective::new(Kind::Allreduce, 7).unwrap()).unwrap().verify().unwrap();
        let plans: Vec<_> = (0..7).map(|rank| Plan::lower_early_half(&schedule, rank)).collect();
        let mut run = Simulation::new(schedule.collective, false);
        for (rank, chunk) in (0..7)
            .filter(|&rank| rank != late)
            .flat_map(|rank| (0..schedule.chunks as u32).map(move |chunk| (rank, chunk)))
        {
            run.memory.insert(
                (rank, Area::Input, 0, 0, chunk),
                Cell { value: Some((0, chunk, 1 << rank)), ..Cell::default() },
            );
        }
        run.finish(&plans);
        assert!(run.memory.keys().all(|&(owner, area, ..)| owner != late && area != Area::Output));
        for (rank, plan) in plans.iter().enumerate() {
            for (index, kept) in plan.shelf.0.iter().enumerate() {
                let expected = (0, kept.chunk, ranks_in(&schedule, rank, kept));
                assert_eq!(run.memory[&(rank, Area::Shelf, 0, index, 0)].value, Some(expected));
            }
        }
    }
}

#[test]
fn plans_of_random_schedules_are_too() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..1500 {
        let ranks = rng.usize(1..6);
        let collective =
            Collective::rooted(*rng.choice(Kind::BUILT_IN).unwrap(), ranks, rng.usize(..ranks)).unwrap();
        simulate_all_ways(&random_schedule(collective, &mut rng).verify().unwrap());
    }
}

#[test]
fn a_direct_two_shot_allreduce_is_one_pass_without_staging() {
    let schedule =
        Algorithm::TwoShot.generate(Collective::new(Kind::Allreduce, 8).unwrap()).unwrap().verify().unwrap();
    let plan = Plan::lower(&schedule, 3, Access::ReadWrite, true);
    let [Task::Signal(0), Task::Wait(_), Task::Fold(fold), Task::Signal(_), Task::Wait(_)] = &plan.tasks[..]
    else {
        panic!("{plan:?}");
    };
    assert_eq!((fold.sources.len(), fold.targets.len(), plan.stage_slots), (8, 8, 0));
}

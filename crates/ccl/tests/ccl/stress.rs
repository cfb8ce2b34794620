//! Long seeded runs. `TUTTI_TEST_STRESS=100` makes them a million calls, and 1,000 kills and freezes, over all transports.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use tutti_ccl::{Communicator, Op};

use crate::failures::{TRAFFIC, hear_error, traffic};
use crate::job::{Job, if_rank, now, processes, say};
use crate::neighbours::{kibibytes, open_files};
use crate::peers::installed;
use crate::reference::random_call;
use crate::transports::{add_under_mpirun, is_installed};

/// So many calls are made before the sub-groups change.
const ROUND: usize = 100;

fn scale() -> usize {
    std::env::var("TUTTI_TEST_STRESS").map_or(1, |scale| scale.parse().unwrap())
}

/// KiB of memory, descriptors and threads.
fn holdings() -> [usize; 3] {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().count();
    [kibibytes("RssAnon:") + kibibytes("RssShmem:"), open_files("self").len(), threads]
}

fn soak(_: &str) {
    let world = Communicator::world().unwrap();
    let (mut common, mut own) = (Rng::with_seed(10), Rng::with_seed(world.rank() as u64));
    let mut held = Vec::new();
    for _ in 0..25 * scale() {
        let colors: Vec<_> = (0..world.size()).map(|_| common.usize(..2)).collect();
        let group = world.split(colors[world.rank()], own.usize(..9)).unwrap();
        let mut within = common.fork();
        for _ in 0..ROUND {
            if own.usize(..200) == 0 {
                std::thread::sleep(Duration::from_micros(own.u64(..3000)));
            }
            if common.usize(..4) == 0 {
                random_call(&group, &mut within)
            } else {
                random_call(&world, &mut common)
            }
        }
        drop(group);
        world.barrier().unwrap();
        held.push(holdings());
    }
    // Caches fill during the first half. A group's descriptors may close a moment after it, so the least of many rounds counts.
    let least =
        |rounds: &[[usize; 3]]| [0, 1, 2].map(|what| rounds.iter().map(|round| round[what]).min().unwrap());
    let (middle, end) = (least(&held[held.len() / 2..][..5]), least(&held[held.len() - 5..]));
    assert!(
        end[0] <= middle[0] + (8 << 10) && end[1] <= middle[1] && end[2] <= middle[2],
        "from {middle:?} to {end:?}"
    );
    world.barrier().unwrap();
    say(format_args!(
        "{} calls; KiB, descriptors and threads went from {middle:?} to {end:?}",
        held.len() * ROUND
    ));
}

fn soak_over(transport: &str) {
    if_rank(soak);
    let (mut job, variables) = (Job::new(transport), [("TUTTI_TRANSPORT", transport)]);
    match transport {
        "mpi" => {
            let Some(prefix) = installed("mpi", "openmpi") else { return };
            add_under_mpirun(&mut job, &prefix, 3, &variables);
        }
        _ if is_installed(transport) => (0..3).for_each(|rank| job.add(rank, 3, &variables)),
        _ => return,
    }
    println!("{transport}: {}", job.hear(0));
    job.succeed();
}

#[test]
fn shared_memory_soaks() {
    soak_over("shm");
}

#[test]
fn tcp_soaks() {
    soak_over("tcp");
}

#[test]
fn ucx_soaks() {
    soak_over("ucx");
}

#[test]
fn mpi_soaks() {
    soak_over("mpi");
}

/// Stops a random rank at a random moment. All others must name it, and exit.
fn stop_at_random(signal: Signal, timeout: Duration) {
    if_rank(traffic);
    let folder = tempfile::tempdir().unwrap();
    let transports: Vec<_> =
        ["shm", "shm", "tcp", "ucx"].into_iter().filter(|name| is_installed(name)).collect();
    let stop = |round: usize| {
        let mut rng = Rng::with_seed(round as u64 * 100 + signal.as_raw() as u64);
        let (case, transport) = (rng.choice(TRAFFIC).unwrap(), *rng.choice(&transports).unwrap());
        let (ranks, seconds) = (rng.usize(2..=4), timeout.as_secs_f64().to_string());
        let variables = [
            ("TUTTI_TRANSPORT", transport),
            ("TUTTI_TIMEOUT", &seconds),
            ("TMPDIR", folder.path().to_str().unwrap()),
        ];
        let (mut job, victim) = (Job::start(ranks, case, &variables), rng.usize(..ranks));
        job.hear_all();
        std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        job.signal(victim, signal);
        let stopped = now();
        for survivor in (0..ranks).filter(|&rank| rank != victim) {
            let (when, error) = hear_error(&mut job, survivor);
            let is_named = [format!("rank {victim} died"), format!("for rank {victim} in")]
                .iter()
                .any(|text| error.contains(text));
            let is_in_time = when.saturating_sub(stopped) < timeout + Duration::from_secs(3);
            assert!(
                is_named && is_in_time,
                "round {round}, {case} over {transport}, rank {victim} of {ranks}: {error}"
            );
        }
        job.signal(victim, Signal::KILL);
        job.finish(false);
    };
    // Jobs find their test by the thread's name.
    let (name, lanes) = (std::thread::current().name().unwrap().to_owned(), scale().min(5));
    std::thread::scope(|scope| {
        for lane in 0..lanes {
            let rounds = move || (lane..5 * scale()).step_by(lanes).for_each(stop);
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, rounds).unwrap();
        }
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn ranks_are_killed_at_random_moments() {
    stop_at_random(Signal::KILL, Duration::from_secs(20));
}

#[test]
fn ranks_are_frozen_at_random_moments() {
    stop_at_random(Signal::STOP, Duration::from_millis(1500));
}

#[test]
fn sixty_four_processes_share_a_few_cores() {
    processes(&[64], &[], |comm| {
        for len in [1, 1000, 10_000] {
            let mut data = vec![comm.rank() as u32; 64 * len];
            comm.alltoall(&mut data).unwrap();
            comm.allreduce(&mut data[..len * 2], Op::Sum).unwrap();
            assert!(
                data.chunks(len)
                    .zip([0, 64].into_iter().chain(2..))
                    .all(|(block, from)| block.iter().all(|&value| value == from))
            );
        }
    });
}

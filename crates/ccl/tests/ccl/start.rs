//! Joining a job.

use std::time::Duration;

use tutti_ccl::{Communicator, Op, Placement};

use crate::job::{Job, if_rank, say};
use crate::settings;

/// Says the sum of the job's `TEST_VALUE`s, or why there is no job.
pub fn add_values(_: &str) {
    let mut value: [u32; 1] = [std::env::var("TEST_VALUE").map_or(1, |text| text.parse().unwrap())];
    match Communicator::world().and_then(|comm| comm.allreduce(&mut value, Op::Sum)) {
        Ok(()) => say(value[0]),
        Err(error) => say(error),
    }
}

fn add_process(job: &mut Job, variables: &str) {
    job.add_with(&variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect::<Vec<_>>());
}

#[test]
fn two_jobs_of_any_launcher_start_at_once_without_mixing() {
    if_rank(add_values);
    for launcher in [
        "TUTTI_RANK={rank} TUTTI_WORLD_SIZE=2 TUTTI_ADDR=localhost:{port}",
        "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={port} TORCHELASTIC_RUN_ID=none",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={port}",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=7 SLURM_STEP_ID={port}",
    ] {
        let mut both = Job::new("");
        for (rank, job) in [(1, 1), (1, 2), (0, 2), (0, 1)] {
            let port = (20_000 + std::process::id() % 5000 * 2 + job).to_string();
            let variables = launcher.replace("{rank}", &rank.to_string()).replace("{port}", &port);
            add_process(&mut both, &format!("{variables} TEST_VALUE={job}"));
        }
        assert_eq!(both.hear_all(), ["2", "4", "4", "2"], "{launcher}");
    }
}

#[test]
fn a_lone_process_is_a_job_only_if_nothing_says_otherwise() {
    if_rank(add_values);
    for (variables, expected) in [
        ("", "1"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7", "1"),
        ("TUTTI_RANK=0", "TUTTI_WORLD_SIZE is not set"),
        ("TUTTI_RANK=one TUTTI_WORLD_SIZE=2", "TUTTI_RANK must be a whole number"),
        ("TUTTI_RANK=0 TUTTI_WORLD_SIZE=2", "without TUTTI_ADDR"),
        ("TUTTI_RANK=2 TUTTI_WORLD_SIZE=2 TUTTI_JOB=x", "rank 2 is out of range"),
        ("PMIX_RANK=3", "this launcher is not known"),
        ("TUTTI_TIMEOUT=soon", "TUTTI_TIMEOUT must be a positive number of seconds"),
        ("RANK=0 WORLD_SIZE=4", "MASTER_PORT is not set"),
        ("TUTTI_RANK=0 TUTTI_WORLD_SIZE=2 TUTTI_ADDR=node1", "must be host:port"),
    ] {
        let mut job = Job::new("");
        add_process(&mut job, variables);
        let heard = job.hear(0);
        assert!(heard.contains(expected) && (expected != "1" || heard == "1"), "{variables}: {heard}");
    }
}

#[test]
fn missing_duplicate_and_disagreeing_ranks_are_named() {
    if_rank(add_values);
    for (processes, expected) in [
        (&[(0, 4), (2, 4)][..], "waited 2s for ranks 1, 3 in start-up"),
        (&[(1, 2)], "waited 2s for rank 0 in start-up"),
        (&[(1, 3), (1, 3), (0, 3)], "two processes are both rank 1"),
        (&[(0, 2), (1, 3)], "rank 0 expects 2 ranks, but rank 1 expects 3"),
    ] {
        let mut job = Job::new("");
        processes.iter().for_each(|&(rank, size)| job.add(rank, size, &[("TUTTI_TIMEOUT", "2")]));
        job.hear_all().iter().for_each(|heard| assert!(heard.ends_with(expected), "{heard}"));
    }
}

#[test]
fn threads_can_join_by_name_and_one_can_leave_without_the_others_seeming_dead() {
    if_rank(|_| {
        let process = crate::job::own_rank();
        let rank = |rank| {
            let comm = Communicator::join(
                &Placement::new(rank, 4, std::env::var("TUTTI_JOB").unwrap()),
                &settings(),
            )
            .unwrap();
            let pair = comm.split(rank % 2, 0).unwrap();
            drop(comm);
            std::thread::sleep(Duration::from_millis(if rank == 1 { 300 } else { 0 }));
            pair.barrier().unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| rank(2 * process));
            rank(2 * process + 1);
        });
    });
    Job::start(2, "", &[]).succeed();
}

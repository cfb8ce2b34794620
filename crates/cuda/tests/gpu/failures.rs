//! Whatever goes wrong, streams go on and every rank gets an error.

use std::time::Duration;

use rustix::process::Signal;
use tutti_ccl::Op;

use crate::graphs::{begin_capture, end_capture};
use crate::job::{self, Job};
use crate::rig::{self, Rank, on};

#[test]
fn ranks_that_disagree_get_an_error_that_names_both_calls() {
    on(&["threads 3 on-1", "processes 3 on-1 host"], |rank| {
        let mut data = rank.stream.alloc_zeros::<f32>(if rank.comm.rank() == 2 { 99 } else { 100 }).unwrap();
        let error = rank.gpu.allreduce(&mut data, Op::Sum).unwrap_err().to_string();
        assert!(
            error.contains(
                "call 1: rank 0 called allreduce(100 x f32, sum), but rank 2 called allreduce(99 x f32, sum)"
            ),
            "{error}"
        );
        assert_eq!(rank.gpu.synchronize().unwrap_err().to_string(), error);
    });
}

#[test]
fn a_call_on_the_host_does_not_pair_with_one_on_the_gpu() {
    on(&["threads 2 on-1"], |rank| {
        let error = match rank.comm.rank() {
            0 => rank.gpu.barrier().unwrap_err().to_string(),
            _ => rank.comm.barrier().unwrap_err().to_string(),
        };
        assert!(
            error.contains("rank 0 called a collective on the GPU, but rank 1 called barrier"),
            "{error}"
        );
    });
}

#[test]
fn a_wrong_argument_on_one_rank_fails_all() {
    on(&["threads 2 on-1"], |rank| {
        let [input, mut output] =
            [4, 8 - rank.comm.rank()].map(|len| rank.stream.alloc_zeros::<u8>(len).unwrap());
        let error = rank.gpu.allgather_into(&input, &mut output).unwrap_err().to_string();
        assert!(error.contains("needs an output of 8 elements on this rank, not 7"), "{error}");
    });
}

const RIGS: [&str; 4] =
    ["processes 3 on-1", "processes 3 on-1 apart", "processes 3 on-1 host", "processes 3 on-1 nccl"];

/// All ranks capture a call, and all but `absent` replay it. So it is the GPU that waits, and no host.
fn replay_without(rank: &mut Rank, absent: usize, len: usize, meanwhile: impl FnOnce(&Rank)) {
    let mut data = rank.stream.alloc_zeros::<f32>(len).unwrap();
    rank.gpu.allreduce(&mut data, Op::Sum).and_then(|()| rank.gpu.synchronize()).unwrap();
    begin_capture(&rank.stream);
    rank.gpu.allreduce(&mut data, Op::Sum).unwrap();
    let graph = end_capture(&rank.stream);
    rank.comm.barrier().unwrap();
    if rank.comm.rank() != absent {
        (0..3).for_each(|_| graph.launch().unwrap());
        job::say("waiting");
        meanwhile(rank);
        let error = rank.gpu.synchronize().unwrap_err();
        job::say(format_args!("{} {error}", job::now().as_millis()));
        // Nothing hangs later either.
        assert!(rank.gpu.barrier().is_err());
    }
    job::hold();
}

/// When each of the two that wait got its error, and what it was.
fn errors(job: &mut Job, waiting: [usize; 2], cause: impl FnOnce(&Job)) -> [(Duration, String); 2] {
    waiting.iter().for_each(|&rank| assert_eq!(job.hear(rank), "waiting"));
    let caused = job::now();
    cause(job);
    waiting.map(|rank| {
        let line = job.hear(rank);
        let (at, error) = line.split_once(' ').unwrap();
        (Duration::from_millis(at.parse().unwrap()).saturating_sub(caused), error.into())
    })
}

#[test]
fn a_killed_rank_ends_the_waits_on_the_gpu() {
    rig::if_rank(|rank| replay_without(rank, std::env::var("VICTIM").unwrap().parse().unwrap(), 100, |_| {}));
    for (rig, victim) in RIGS.map(|rig| (rig, 2)).into_iter().chain([(RIGS[0], 0)]) {
        let mut job = rig::start(rig, &[("VICTIM", &victim.to_string())]).unwrap();
        for (after, error) in errors(&mut job, [1, 2 - victim], |job| job.signal(victim, Signal::KILL)) {
            // NCCL may notice first, and does not say whom it has lost.
            assert!(error == format!("rank {victim} died") || error.contains("NCCL"), "{rig}: {error}");
            assert!(after < Duration::from_secs(20), "{rig}: {after:?}");
            eprintln!("{rig}: {error}, after {after:?}");
        }
    }
}

#[test]
fn a_wait_on_the_gpu_ends_at_the_timeout() {
    rig::if_rank(|rank| replay_without(rank, 2, 100_000, |_| {}));
    let jobs = RIGS.map(|rig| rig::start(rig, &[("TUTTI_TIMEOUT", "8")]).unwrap());
    for (rig, mut job) in RIGS.into_iter().zip(jobs) {
        for (_, error) in errors(&mut job, [0, 1], |_| {}) {
            assert!(error.contains("waited 8") && error.contains("2 in "), "{rig}: {error}");
        }
    }
}

#[test]
fn the_host_can_abort_a_wait_on_the_gpu() {
    rig::if_rank(|rank| {
        replay_without(rank, 2, 100_000, |rank| {
            std::thread::sleep(Duration::from_millis(300));
            rank.comm.abort_handle().abort("enough");
        })
    });
    for rig in &RIGS[..2] {
        for (_, error) in errors(&mut rig::start(rig, &[]).unwrap(), [0, 1], |_| {}) {
            assert!(error.contains("failed: enough"), "{rig}: {error}");
        }
    }
}

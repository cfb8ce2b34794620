//! Promise 2: no endless wait.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tutti_ccl::{Communicator, Error, Op, Result};

use crate::job::{Job, hold, if_rank, now, say};
use crate::transports::is_installed;
use crate::{settings, threads, threads_with};

pub const TRAFFIC: [&str; 5] = ["small", "large", "shared", "messages", "background"];

/// Communicates until that fails, then says when and why.
pub fn traffic(case: &str) {
    let comm = Communicator::world().unwrap();
    let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    let (mut ordinary, mut shared) = (vec![0u32; 3 << 18], comm.alloc::<u32>(3 << 18).unwrap());
    let mut call = || match case {
        "small" => comm.allreduce(&mut [0u8], Op::Sum),
        "large" => comm.alltoall_into(&shared, &mut ordinary),
        "shared" => comm.allreduce(&mut shared, Op::Sum),
        "messages" => comm.sendrecv(&ordinary, next, &mut shared, previous, 0).map(drop),
        _ => comm.iallreduce(vec![0u32; 9999], Op::Sum).wait().map(drop),
    };
    call().unwrap();
    say("running");
    let error = std::iter::repeat_with(call).find_map(Result::err).unwrap();
    assert_eq!(comm.barrier().as_ref(), Err(&error));
    drop(comm);
    say(format_args!("{} {error}", now().as_nanos()));
}

pub fn hear_error(job: &mut Job, rank: usize) -> (Duration, String) {
    let line = job.hear(rank);
    let (nanos, error) = line.split_once(' ').unwrap();
    (Duration::from_nanos(nanos.parse().unwrap()), error.into())
}

#[test]
fn a_killed_rank_is_named_within_a_second() {
    if_rank(traffic);
    let cases = TRAFFIC
        .into_iter()
        .flat_map(|case| [(case, 0, "shm"), (case, 2, "shm"), (case, 0, "tcp"), (case, 1, "ucx")]);
    for (case, victim, transport) in cases.filter(|(.., transport)| is_installed(transport)) {
        let mut job = Job::start(3, case, &[("TUTTI_SINGLE_COPY", "on"), ("TUTTI_TRANSPORT", transport)]);
        job.hear_all();
        job.signal(victim, Signal::KILL);
        let killed = now();
        for survivor in (0..3).filter(|&rank| rank != victim) {
            let (when, error) = hear_error(&mut job, survivor);
            assert_eq!(error, format!("rank {victim} died"), "{case} over {transport}");
            assert!(when.saturating_sub(killed) < Duration::from_secs(1), "{case}");
        }
    }
}

#[test]
fn a_frozen_rank_is_named_at_the_deadline_and_fails_when_it_wakes() {
    if_rank(traffic);
    let cases = TRAFFIC.map(|case| (case, "shm")).into_iter().chain([
        ("large", "tcp"),
        ("messages", "tcp"),
        ("shared", "ucx"),
    ]);
    for (case, transport) in cases.filter(|(_, transport)| is_installed(transport)) {
        let mut job = Job::start(3, case, &[("TUTTI_TIMEOUT", "1.5"), ("TUTTI_TRANSPORT", transport)]);
        job.hear_all();
        job.signal(1, Signal::STOP);
        let errors = [0, 2].map(|survivor| hear_error(&mut job, survivor).1);
        assert!(
            errors.iter().all(|error| error.contains("waited 1.5s for rank 1 in ")),
            "{case} over {transport}: {errors:?}"
        );
        job.signal(1, Signal::CONT);
        assert!(errors.contains(&hear_error(&mut job, 1).1) || transport != "shm");
        job.succeed();
    }
}

#[test]
fn a_frozen_writer_cannot_touch_a_buffer_that_has_been_given_back() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        let mut data = comm.alloc::<u32>(16 << 20).unwrap();
        comm.allreduce(&mut data, Op::Sum).unwrap();
        say("running");
        while comm.allreduce(&mut data, Op::Sum).is_ok() {}
        data.fill(7 + comm.rank() as u32);
        say("reused");
        hold();
        assert!(data.iter().all(|&element| element == 7 + comm.rank() as u32));
    });
    let mut job = Job::start(2, "", &[("TUTTI_TIMEOUT", "2")]);
    job.hear_all();
    std::thread::sleep(Duration::from_millis(50));
    job.signal(1, Signal::STOP);
    job.hear(0);
    job.signal(1, Signal::CONT);
    job.hear(1);
    (0..2).for_each(|rank| job.release(rank));
    job.succeed();
}

#[test]
fn a_timeout_names_all_absent_ranks_and_the_call() {
    let errors = threads_with(5, &settings().with_timeout(Duration::from_millis(500)), |comm| {
        let error =
            (comm.rank() % 2 == 0).then(|| comm.allreduce(&mut [1i64; 3], Op::Min).unwrap_err().to_string());
        (error, comm)
    });
    let error = errors[0].0.as_ref().unwrap();
    assert!(error.ends_with("waited 500ms for ranks 1, 3 in call 1, allreduce(3 x i64, min)"), "{error}");
}

#[test]
fn a_rank_that_has_done_its_part_may_exit_at_once() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        let mut data = [comm.rank() as u8 + 5];
        if comm.rank() == 2 {
            std::thread::sleep(Duration::from_millis(300));
        }
        comm.broadcast(&mut data, 0).unwrap();
        assert_eq!(data, [5]);
        std::mem::forget(comm);
    });
    for transport in ["shm", "tcp"] {
        Job::start(3, "", &[("TUTTI_TRANSPORT", transport)]).succeed();
    }
}

#[test]
fn a_very_late_rank_may_send_and_leave() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        let mut data = vec![comm.rank() as u8; 1 << 20];
        if comm.rank() == 1 {
            // Just before one of the receiver's probes.
            std::thread::sleep(Duration::from_millis(3190));
            comm.send(&data, 0, 0).unwrap();
        } else {
            assert_eq!((comm.recv(&mut data, 1, 0), data[0]), (Ok(1 << 20), 1));
            std::thread::sleep(Duration::from_millis(200));
            comm.check().unwrap();
        }
    });
    Job::start(2, "", &[("TUTTI_TRANSPORT", "tcp")]).succeed();
}

#[test]
fn a_dropped_communicator_is_named_and_a_new_one_can_be_made() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        // A finished request does not keep the rank in the group.
        let request = comm.ibarrier();
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            assert_eq!(comm.barrier(), Err(Error::PeerLeft { rank: 1 }));
        }
        drop(comm);
        Communicator::world().unwrap().barrier().unwrap();
        request.wait().unwrap();
    });
    for transport in ["shm", "tcp"] {
        Job::start(2, "", &[("TUTTI_TRANSPORT", transport)]).succeed();
    }
}

#[test]
fn an_abort_from_another_thread_ends_every_wait() {
    threads(3, |comm| {
        let handle = comm.abort_handle();
        let outcome = match comm.rank() {
            0 => {
                std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_millis(100));
                    handle.abort("enough");
                });
                comm.recv(&mut [0u8], 1, 0).map(drop)
            }
            _ => comm.barrier(),
        };
        assert_eq!(outcome, Err(Error::Aborted { rank: 0, reason: "enough".into() }));
    });
}

#[test]
fn an_abort_also_ends_a_wait_in_an_earlier_call() {
    threads(3, |comm| {
        let outcome = (comm.rank() < 2).then(|| comm.broadcast(&mut [0u8], 0));
        match comm.rank() {
            0 => comm.abort_handle().abort("enough"),
            1 => assert_eq!(outcome, Some(Err(Error::Aborted { rank: 0, reason: "enough".into() }))),
            _ => {}
        }
        comm
    });
}

#[test]
fn dropping_with_work_under_way_does_not_block() {
    let mut comms = Communicator::threads(2, &settings()).unwrap();
    let (collective, message) = (comms[1].ibarrier(), comms[1].isend(vec![0u8; 1 << 22], 0, 0));
    let began = Instant::now();
    drop(comms.pop());
    assert_eq!(
        (collective.wait(), message.wait().map(drop)),
        (Err(Error::PeerLeft { rank: 1 }), Err(Error::PeerLeft { rank: 1 }))
    );
    assert!(began.elapsed() < Duration::from_secs(5));
}

#[test]
fn a_forked_child_cannot_use_harm_or_stand_in_for_its_parent() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        let mut data = comm.alloc::<u32>(5000).unwrap();
        data.fill(1);
        comm.ibarrier().wait().unwrap();
        // SAFETY: the children use only what was set up before, and leave with `_exit`.
        unsafe {
            let mut status = -1;
            if libc::fork() == 0 {
                let outcomes = [
                    comm.barrier(),
                    comm.send(&[1u8], 0, 0),
                    comm.ibarrier().wait(),
                    comm.alloc::<u8>(1).map(drop),
                ];
                drop((comm, data));
                libc::_exit(i32::from(outcomes.iter().any(|outcome| *outcome != Err(Error::Forked))));
            }
            libc::wait(&raw mut status);
            assert_eq!(status, 0);
            if libc::fork() == 0 {
                libc::sleep(3);
                libc::_exit(0);
            }
        }
        comm.allreduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|&element| element == 2));
        say("running");
        if comm.rank() == 1 {
            hold();
        }
        let error = comm.barrier().unwrap_err();
        say(format_args!("{} {error}", now().as_nanos()));
    });
    for transport in ["shm", "tcp"] {
        let mut job = Job::start(2, "", &[("TUTTI_TRANSPORT", transport)]);
        job.hear_all();
        job.signal(1, Signal::KILL);
        let killed = now();
        let (when, error) = hear_error(&mut job, 0);
        assert!(error == "rank 1 died" && when.saturating_sub(killed) < Duration::from_secs(1), "{error}");
    }
}

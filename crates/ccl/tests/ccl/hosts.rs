//! Jobs on test hosts that share nothing but a network.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use rustix::process::Signal;
use tutti_ccl::{Communicator, Op};

use crate::failures::{hear_error, traffic};
use crate::job::{Job, hold, if_rank, now, say};
use crate::neighbours::open_files;
use crate::peers::Testnet;
use crate::results::random_calls;
use crate::start::add_values;

/// Starts a process on a host. Later variables replace earlier ones.
fn add(job: &mut Job, net: &Testnet, host: usize, variables: &str) {
    let variables: Vec<_> = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect();
    job.add_under(&net.words(&["exec", &host.to_string()]), &variables);
}

fn by_hand(rank: usize, size: usize, more: &str) -> String {
    format!(
        "TUTTI_RANK={rank} TUTTI_WORLD_SIZE={size} TUTTI_ADDR=10.88.0.1:29400 TUTTI_SECRET=sesame UCX_NET_DEVICES=eth0 {more}"
    )
}

/// Starts a rank on each of `hosts`.
fn start(net: &Testnet, hosts: &[usize], case: &str, more: &str) -> Job {
    let mut job = Job::new(case);
    hosts
        .iter()
        .enumerate()
        .for_each(|(rank, &host)| add(&mut job, net, host, &by_hand(rank, hosts.len(), more)));
    job
}

#[test]
fn ranks_find_out_who_shares_a_host_also_in_sub_groups() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        let groups = [comm.split(comm.rank() / 2, 0).unwrap(), comm.split(comm.rank() % 2, 0).unwrap(), comm];
        say(groups
            .each_ref()
            .map(|group| format!("{} {}", group.hosts().count(), group.transport().0))
            .join(", "));
        groups[2].allreduce(&mut vec![0f32; 1 << 20], Op::Sum).unwrap();
        assert!(groups[2].last_route().unwrap().algorithm.ends_with("among hosts"));
        groups.iter().for_each(|group| random_calls(group, 30, 10));
    });
    let Some(net) = Testnet::create(3) else { return };
    let mut job = start(&net, &[0, 0, 1, 1, 1, 2], "", "");
    assert_eq!(
        job.hear_all()[..5],
        [
            "1 shm, 2 tcp, 3 tcp",
            "1 shm, 3 tcp, 3 tcp",
            "1 shm, 2 tcp, 3 tcp",
            "1 shm, 3 tcp, 3 tcp",
            "2 tcp, 2 tcp, 3 tcp"
        ]
    );
    job.succeed();
}

#[test]
fn start_up_problems_are_named_on_every_rank() {
    if_rank(add_values);
    let Some(net) = Testnet::create(3) else { return };
    for (processes, expected) in [
        (&[(2, 3, ""), (1, 3, ""), (0, 3, "")][..], "3"),
        (&[(0, 4, ""), (2, 4, "")], "waited 2s for ranks 1, 3 in start-up"),
        (
            &[(1, 2, "")],
            "waited 2s for rank 0 in start-up (10.88.0.1:29400: Connection refused (os error 111))",
        ),
        (&[(1, 3, ""), (1, 3, ""), (0, 3, "")], "two processes are both rank 1"),
        (&[(0, 2, ""), (1, 3, "")], "rank 0 expects 2 ranks, but rank 1 expects 3"),
        (&[(0, 2, ""), (1, 2, "TUTTI_TRANSPORT=shm")], "but the ranks are on several hosts"),
        (&[(1, 2, "TUTTI_INTERFACE=ib0")], "those that are up are eth0, lo"),
    ] {
        let mut job = Job::new("");
        processes.iter().for_each(|&(rank, size, more)| {
            add(&mut job, &net, rank, &by_hand(rank, size, &format!("TUTTI_TIMEOUT=2 {more}")))
        });
        job.hear_all().iter().for_each(|heard| assert!(heard.ends_with(expected), "{heard}"));
    }
}

#[test]
fn a_host_name_that_is_loopback_at_home_is_never_advertised() {
    if_rank(add_values);
    let Some(net) = Testnet::create(2) else { return };
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job::new("");
    for (rank, (host, known_as)) in
        [("0", "127.0.1.1"), ("0", "127.0.1.1"), ("1", "10.88.0.1")].into_iter().enumerate()
    {
        let file = folder.path().join(rank.to_string());
        std::fs::write(&file, format!("{known_as} node-a\n")).unwrap();
        let with_names = [
            "exec",
            host,
            "sh",
            "-c",
            r#"mount --bind "$0" /etc/hosts && exec "$@""#,
            file.to_str().unwrap(),
        ];
        let variables = by_hand(rank, 3, "TUTTI_ADDR=node-a:29400");
        job.add_under(
            &net.words(&with_names),
            &variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect::<Vec<_>>(),
        );
    }
    assert_eq!(job.hear_all(), ["3"; 3]);
}

#[test]
fn slurm_ranks_meet_by_the_node_list_and_a_private_key_file() {
    if_rank(add_values);
    let Some(net) = Testnet::create(2) else { return };
    let home = tempfile::tempdir().unwrap();
    let run = || {
        let mut both = Job::new("");
        for (rank, step) in [(1, 0), (1, 1), (0, 1), (0, 0)] {
            let slurm = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=10.88.0.[1-2],other";
            add(
                &mut both,
                &net,
                rank,
                &format!(
                    "{slurm} SLURM_PROCID={rank} SLURM_STEP_ID={step} TEST_VALUE={step} HOME={}",
                    home.path().display()
                ),
            );
        }
        both.hear_all()
    };
    assert_eq!(run(), ["0", "2", "2", "0"]);
    let key = home.path().join(".config/tutti/key");
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
    assert!(run().iter().all(|heard| heard.contains("closed to others")));
}

/// Connections to rank 0 that are no part of its job.
fn strays() {
    let connect =
        || std::iter::repeat_with(|| TcpStream::connect("10.88.0.1:29400")).find_map(Result::ok).unwrap();
    let (silent, mut slow): (Vec<_>, _) = ((0..400).map(|_| connect()).collect(), connect());
    slow.write_all(&[1]).unwrap();
    drop(connect());
    let (mut junk, mut answer) = (connect(), Vec::new());
    junk.write_all(&[7; 64]).unwrap();
    junk.read_to_end(&mut answer).unwrap();
    // A challenge and a refusal, and nothing that depends on the secret.
    assert_eq!(answer[32..], [0; 32]);
    say("connected");
    hold();
    drop(silent);
}

#[test]
fn strays_and_other_jobs_are_dropped_and_the_job_still_starts() {
    if_rank(|case| if std::env::var("TUTTI_RANK").is_ok() { add_values(case) } else { strays() });
    let Some(net) = Testnet::create(2) else { return };
    let mut job = Job::new("");
    add(&mut job, &net, 0, &by_hand(0, 2, ""));
    add(&mut job, &net, 1, "");
    job.hear(1);
    add(&mut job, &net, 1, &by_hand(1, 2, "TUTTI_SECRET=barley"));
    let refusal = job.hear(2);
    assert!(refusal.contains("has another secret") && !refusal.contains("barley"), "{refusal}");
    add(&mut job, &net, 1, &by_hand(1, 2, ""));
    assert_eq!([job.hear(0), job.hear(3)], ["2", "2"]);
}

#[test]
fn every_survivor_names_a_rank_that_is_killed_frozen_or_cut_off() {
    if_rank(traffic);
    for (mishap, case, transport) in [
        ("kill", "large", "tcp"),
        ("kill", "shared", "ucx"),
        ("freeze", "shared", "tcp"),
        ("freeze", "messages", "ucx"),
        ("cut", "small", "tcp"),
        ("cut", "messages", "tcp"),
        ("cut", "large", "ucx"),
    ] {
        let Some(net) = Testnet::create(4).filter(|_| crate::transports::is_installed(transport)) else {
            continue;
        };
        let mut job =
            start(&net, &[0, 0, 1, 2, 2, 3], case, &format!("TUTTI_TIMEOUT=3 TUTTI_TRANSPORT={transport}"));
        job.hear_all();
        match mishap {
            "kill" => job.signal(2, Signal::KILL),
            "freeze" => job.signal(2, Signal::STOP),
            _ => assert!(net.command(&["cut", "1"]).status().unwrap().success()),
        }
        let (then, expected, limit) =
            if mishap == "kill" { (now(), "rank 2 died", 1) } else { (now(), "waited 3s for rank 2 in", 5) };
        for survivor in [0, 1, 3, 4, 5] {
            let (when, error) = hear_error(&mut job, survivor);
            assert!(
                error.contains(expected) && when.saturating_sub(then) < Duration::from_secs(limit),
                "{mishap} in {case} over {transport}: {error}"
            );
        }
    }
}

#[test]
fn a_rank_has_far_fewer_sockets_than_peers() {
    if_rank(|_| {
        let comm = Communicator::world().unwrap();
        for len in [1, 1 << 18] {
            let mut data = vec![1u32; len];
            comm.allreduce(&mut data, Op::Sum).unwrap();
            assert_eq!(data[len - 1], 64);
        }
        say(open_files("self").iter().filter(|file| file.starts_with("socket:")).count());
        comm.barrier().unwrap();
    });
    let mut job = Job::start(64, "", &[("TUTTI_TRANSPORT", "tcp")]);
    let counts = job.hear_all();
    job.succeed();
    assert!(counts.iter().all(|count| count.parse::<usize>().unwrap() < 24), "{counts:?}");
}

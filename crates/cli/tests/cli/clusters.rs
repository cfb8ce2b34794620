//! Real launchers, starting ranks on test hosts.

use std::process::Command;

use crate::peers::{Testnet, installed, mpi_environment};
use crate::{Outcome, TUTTI, tutti};

const BENCH: &str = "bench allreduce,alltoall --sizes 64,1M --iters 1 --format json";

/// No key file can be made, so the secret must come through the launcher.
fn on_host(net: &Testnet, host: &str, words: &str) -> Command {
    let mut command = net.command(&["exec", host, "timeout", "120"]);
    command.args(words.split_whitespace()).env("HOME", "/proc/nowhere");
    command
}

fn assert_ran(outcome: Outcome, hosts: usize, transport: &str) {
    let outcome = outcome.exits(0);
    let environment = &outcome.json()["environment"];
    assert_eq!(
        (&environment["ranks"], &environment["hosts"], &environment["transport"]),
        (&3.into(), &hosts.into(), &transport.into())
    );
    outcome.results();
}

#[test]
fn mpirun_starts_a_job_across_hosts_with_no_settings() {
    let Some(net) = Testnet::create(2) else { return };
    let folder = tempfile::tempdir().unwrap();
    let ssh = folder.path().join("ssh");
    std::fs::write(&ssh, format!("#!/bin/sh\nexec {} \"$@\"\n", net.words(&["shell"]).join(" "))).unwrap();
    std::fs::set_permissions(&ssh, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let hosts = "10.88.0.1:2,10.88.0.2:1";
    for (package, launch) in [
        ("openmpi", format!("--prtemca plm_ssh_agent {} --bind-to none --host {hosts}", ssh.display())),
        ("mpich", format!("-launcher ssh -launcher-exec {} -iface eth0 -hosts {hosts}", ssh.display())),
    ] {
        let Some(prefix) = installed("mpi", package) else { continue };
        for (option, transport) in [("", "tcp"), ("--transport mpi --backend tutti,mpi", "mpi")] {
            let mut command = on_host(&net, "0", &format!("mpirun {launch} -n 3 {TUTTI} {BENCH} {option}"));
            command
                .envs(mpi_environment(&prefix))
                .env("OMPI_MCA_btl", "self,sm,tcp")
                .env("UCX_TLS", "self,tcp")
                .env("FI_PROVIDER", "tcp");
            assert_ran(Outcome::of(&mut command), 2, transport);
        }
    }
}

#[test]
fn torchrun_starts_jobs_on_one_host_and_across_hosts_with_no_settings() {
    let Some((net, torch)) = Testnet::create(2).zip(installed("torch", "torch")) else { return };
    let torchrun = |host: &str, options: &str| {
        Outcome::of(&mut on_host(
            &net,
            host,
            &format!("{}/bin/torchrun {options} --no-python {TUTTI} {BENCH}", torch.display()),
        ))
    };
    assert_ran(torchrun("0", "--master-addr 127.0.0.1 --master-port 29400 --nproc-per-node 3"), 1, "shm");
    let across = |node: &str, ranks| {
        torchrun(
            node,
            &format!("--nnodes 2 --node-rank {node} --nproc-per-node {ranks} --master-addr 10.88.0.1"),
        )
    };
    std::thread::scope(|scope| {
        scope.spawn(|| across("1", 2).exits(0));
        assert_ran(across("0", 1), 2, "tcp");
    });
}

#[test]
fn doctor_tells_what_is_here_and_what_a_job_uses_but_not_the_secret() {
    let alone = Outcome::of(Command::new(TUTTI).arg("doctor").env("TUTTI_SECRET", "sesame")).exits(0).stdout;
    assert!(
        alone.contains("interfaces   lo 127.0.0.1")
            && alone.contains("secret       TUTTI_SECRET")
            && !alone.contains("sesame"),
        "{alone}"
    );
    let job =
        tutti(&format!("run -n 3 -- env TUTTI_TRANSPORT=tcp {TUTTI} doctor --format json")).exits(0).json();
    assert_eq!(
        (&job["transport"], &job["hosts"]),
        (&"tcp, because rank 0 asks for it".into(), &"3: rank 0; rank 1; rank 2".into())
    );
}

#[test]
fn the_debug_log_says_why_an_algorithm_won() {
    let mut command = Command::new(TUTTI);
    command
        .args("bench broadcast -n 4 --transport tcp --sizes 16M --iters 1".split(' '))
        .env("TUTTI_LOG", "debug");
    let log = Outcome::of(&mut command).exits(0).stderr;
    assert!(
        log.contains("broadcast(4194304 x f32, root 0): ring is predicted fastest, of one-shot "),
        "{log}"
    );
}

#[test]
fn the_matrix_of_links_points_at_the_one_that_is_slowed() {
    let Some(net) = Testnet::create(4) else { return };
    for (host, rate) in [("0", "200mbit"), ("1", "200mbit"), ("2", "20mbit"), ("3", "200mbit")] {
        Outcome::of(&mut net.command(&["limit", host, rate])).exits(0);
    }
    let rank = |rank: usize| {
        let mut command = on_host(
            &net,
            &rank.to_string(),
            &format!("{TUTTI} bench links --sizes 256K --iters 3 --format json"),
        );
        command.envs([
            ("TUTTI_WORLD_SIZE", "4"),
            ("TUTTI_ADDR", "10.88.0.1:4000"),
            ("TUTTI_SECRET", "of a test"),
        ]);
        Outcome::of(command.env("TUTTI_RANK", rank.to_string())).exits(0)
    };
    let matrix = std::thread::scope(|scope| {
        (1..4).for_each(|other| _ = scope.spawn(move || rank(other)));
        rank(0).json()["links"][0].clone()
    });
    assert_eq!(
        matrix["slow"],
        serde_json::json!([[0, 2], [1, 2], [2, 0], [2, 1], [2, 3], [3, 2]]),
        "{matrix}"
    );
    assert!(
        matrix["findings"][0].as_str().unwrap().starts_with("Low bandwidth to and from rank 2 on"),
        "{matrix}"
    );
}

#[test]
fn hccl_demo_runners_on_two_nodes_form_one_job() {
    let Some(net) = Testnet::create(2) else { return };
    let node = |node: &str| {
        let flags = format!(
            "--test send_recv --size 64k --loop 2 --nranks 4 --ranks_per_node 2 --node_id {node} --backend tutti"
        );
        let mut command = on_host(&net, node, &format!("{TUTTI} compat hccl-demo {flags}"));
        Outcome::of(command.envs([("HCCL_COMM_ID", "10.88.0.1:5555"), ("TUTTI_SECRET", "of a test")]))
            .exits(0)
            .stdout
    };
    std::thread::scope(|scope| {
        scope.spawn(|| node("1"));
        let printed = node("0");
        assert!(
            printed.contains("4 x process on 2 hosts") && printed.matches("fine.").count() == 4,
            "{printed}"
        );
    });
}

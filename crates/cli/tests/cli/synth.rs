use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::{TUTTI, tutti};

#[test]
fn a_ring_of_five_takes_three_steps_or_two_with_scratch_and_both_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json").display().to_string();
    let text = tutti("synth allreduce --topology ring:5").exits(0).stdout;
    assert!(
        ["one accumulator", "found: 3 steps", "2 is impossible", "--scratch"]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );
    assert_eq!(
        tutti("synth allreduce --topology ring:5 --steps 2 --format json").exits(1).json()["status"],
        "impossible"
    );
    for (model, steps) in [("", 3), ("--scratch", 2)] {
        let answer = tutti(&format!("synth allreduce --topology ring:5 {model} -o {path} --format json"))
            .exits(0)
            .json();
        assert_eq!(
            (&answer["status"], &answer["steps"], &answer["optimal"]),
            (&json!("found"), &json!(steps), &json!(true))
        );
        let verdict = tutti(&format!("verify {path} --topology ring:5 --format json")).exits(0).json();
        assert_eq!((&verdict["steps"], &verdict["rounds"]), (&json!(steps), &json!(steps)));
        tutti(&format!("bench allreduce -n 5 --sizes 4,300K --iters 2 --algo {path} --format json"))
            .results();
    }
    assert!(tutti(&format!("verify {path} --topology line:5")).exits(1).stdout.contains("no such link"));
}

#[test]
fn every_collective_is_synthesized_and_runs_on_one_host_and_across_hosts() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    std::fs::write(path("rack.txt"), "ranks 5\nlink 0 1 2\nlink 2 3\nswitch 1 1-4\n").unwrap();
    let parts = json!([
        {"block": 0, "from": [0], "to": [2, 4]}, {"block": 0, "from": [1, 3], "to": [4, 0]},
        {"block": 0, "from": [2], "to": [4]}, {"block": 7, "from": [4], "to": [1, 4]},
    ]);
    std::fs::write(
        path("mine.json"),
        json!({"format": "tutti-collective", "version": 1, "ranks": 5, "parts": parts}).to_string(),
    )
    .unwrap();
    let plain = ["allreduce", "allgather", "reduce_scatter", "alltoall", "scan", "sendrecv"]
        .map(|name| (name.to_owned(), name));
    let rooted = ["reduce", "broadcast", "gather", "scatter"].map(|name| (format!("{name} --root 3"), name));
    let multiroot =
        ["broadcast", "scatter", "gather"].map(|name| (format!("multiroot_{name} --roots 4,0"), "custom"));
    for (collective, kind) in plain
        .into_iter()
        .chain(rooted)
        .chain(multiroot)
        .chain([(path("mine.json"), "custom"), ("multiroot_gather --roots 2".into(), "custom")])
    {
        tutti(&format!(
            "synth {collective} --topology {} --chunks 2 --time-limit 1 -o {}",
            path("rack.txt"),
            path("s.json")
        ))
        .exits(0);
        for mode in ["", "--transport tcp --dtype bf16 --op avg", "--memory shared"] {
            tutti(&format!(
                "bench {kind} -n 5 --sizes 100,700K --iters 1 --algo {} {mode} --format json",
                path("s.json")
            ))
            .results();
        }
    }
}

#[test]
fn a_front_and_a_schedule_are_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let front = folder.path().join("front").display().to_string();
    let answer =
        tutti(&format!("synth allgather --topology dgx1 --pareto --chunks 6 -o {front} --format json"))
            .exits(0)
            .json();
    assert_eq!((&answer["front"][1]["rounds"], &answer["optimal"]), (&json!(7), &json!(true)));
    assert!(std::fs::read_to_string(format!("{front}/front.svg")).unwrap().contains("7/6"));
    let path = format!("{front}/chunks2-steps2-rounds3.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("synthesized", "<script>"))
        .unwrap();
    let picture = tutti(&format!("show {path} --format svg")).exits(0).stdout;
    assert!(
        picture.starts_with("<svg")
            && picture.contains("&lt;script&gt;")
            && picture.matches("marker-end").count() == 64
    );
}

#[test]
fn a_large_topology_gets_a_heuristic_and_its_distance_from_the_bound() {
    let answer =
        tutti("synth allreduce --topology dgx1 --copies 8 --network-width 2 --format json").exits(0).json();
    assert!(answer["heuristic"] == true && answer["above_bound"].as_f64() < Some(0.1), "{answer}");
}

#[test]
fn the_time_limit_and_ctrl_c_end_with_the_best_so_far() {
    const HARD: &str = "synth allreduce --topology line:23 --chunks 7 --format json";
    let answer = tutti(&format!("{HARD} --time-limit 0.2")).exits(0).json();
    assert!(
        answer["optimal"] == false && answer["steps_bound"].as_u64() < answer["steps"].as_u64(),
        "{answer}"
    );
    assert_eq!(
        tutti("synth allreduce --topology ring:15 --steps 7 --time-limit 0 --format json").exits(3).json()["status"],
        "timeout"
    );

    let mut child = Command::new(TUTTI)
        .args(HARD.split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(progress.next().unwrap().unwrap().contains("steps"));
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT)
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8(output.stdout).unwrap().contains("\"optimal\": false")
    );
}

#[test]
fn bad_requests_name_their_cause() {
    let folder = tempfile::tempdir().unwrap();
    let apart = folder.path().join("apart.txt").display().to_string();
    std::fs::write(&apart, "ranks 3\nlink 0 1\n").unwrap();
    for (arguments, cause) in [
        (&*format!("allgather --topology {apart}"), "disconnected: there is no way from rank 0 to rank 2"),
        ("gather --topology ring:4 --root 9", "root 9 is out of range"),
        ("multiroot_gather --topology ring:4 --roots 1,4", "root 4 is out of range"),
        ("allgather --topology ring:4 --root 1", "has no root"),
        ("allgather --topology ring:4 --steps 3 --rounds 2", "cannot have 2 rounds"),
        ("allgather --topology ring:4 --chunks 0", "from 1 to 65536"),
        ("allgather --topology mesh:4", "unknown topology"),
        ("allgather --topology ring:5000", "at most 4096 ranks"),
        ("alltoall --topology ring:1000", "the number of transfers"),
        ("allreduce --topology ring:3000 --chunks 3000", "the number of transfers"),
        ("allgather --topology ring:4 --pareto -o front.json", "name a folder"),
        ("sum --topology ring:4", "unknown collective"),
        ("allgather --topology ring:4 -o /no/such/s.json", "no such folder"),
    ] {
        let refusal = tutti(&format!("synth {arguments}")).exits(2).stderr;
        assert!(refusal.contains(cause), "{arguments}: {refusal}");
    }
}

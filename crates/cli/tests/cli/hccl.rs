//! HCCL's binding and hccl_demo's command line, on a stand-in with HCCL's ABI.

use std::io::BufRead;
use std::process::Stdio;

use crate::{Outcome, TUTTI, with_devices};

fn on_gaudis(gaudis: usize, arguments: &str) -> Outcome {
    Outcome::of(&mut with_devices(0, gaudis, arguments))
}

#[test]
fn every_operation_type_and_operator_of_hccl_is_right() {
    let flags = "-n 3 --backend tutti,hccl --root 1 --iters 2 --format json";
    let all = on_gaudis(3, &format!("bench all --sizes 0,12,5M --place out,in {flags}"));
    assert_eq!(["hccl", "gaudi"].map(|name| all.json()["environment"][name].clone()), ["2.6.4", "Stand-in"]);
    assert_eq!(all.results().iter().filter(|row| row["memory"] == "gaudi").count(), 3 * 16);
    on_gaudis(
        3,
        &format!("bench allreduce,p2p --sizes 1K --dtype i32,u32,f16,bf16 --op sum,min,max {flags}"),
    )
    .results();
}

#[test]
fn a_wrong_element_is_named_with_its_rank() {
    let outcome = Outcome::of(
        with_devices(0, 3, "bench allreduce -n 3 --backend hccl --sizes 1K --format json")
            .env("STAND_IN_FAULT", "2"),
    )
    .exits(1);
    assert!(
        outcome.json()["results"][0]["first_wrong"].as_str().unwrap().starts_with("rank 2: element 255 is")
    );
    let demo = Outcome::of(
        with_devices(0, 3, "compat hccl-demo --nranks 3 --test all_reduce --size 1k --loop 1")
            .env("STAND_IN_FAULT", "2"),
    );
    assert_eq!([demo.stdout.matches("fine.").count(), demo.exits(1).stdout.matches("bad.").count()], [2, 1]);
}

#[test]
fn a_rank_that_waits_for_its_stream_notices_a_dead_peer() {
    let job = format!("dead-peer-{}", std::process::id());
    let mut ranks = ["0", "1"].map(|rank| {
        let mut command = with_devices(0, 2, "bench allreduce --backend hccl --sizes 4,1M --iters 3000");
        command.envs([("TUTTI_RANK", rank), ("TUTTI_WORLD_SIZE", "2"), ("TUTTI_JOB", &job)]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let mut lines = std::io::BufReader::new(ranks[0].stdout.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("hccl/gaudi")).unwrap().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(300));
    ranks[1].kill().unwrap();
    let [survivor, _] = ranks.map(|rank| rank.wait_with_output().unwrap());
    let said = String::from_utf8_lossy(&survivor.stderr);
    assert!(survivor.status.code() == Some(1) && said.contains("rank 1"), "{said}");
}

fn figure(text: &str, label: &str) -> f64 {
    text.split(label)
        .nth(1)
        .unwrap()
        .trim_start_matches([' ', ':'])
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn each_test_has_its_factor_and_its_rows() {
    let folder = tempfile::tempdir().unwrap();
    let tests = [
        ("broadcast", 1.0),
        ("all_reduce", 1.5),
        ("reduce_scatter", 0.75),
        ("all_gather", 3.0),
        ("send_recv", 1.0),
        ("all2all", 0.75),
        ("reduce", 1.0),
    ];
    for ((test, factor), gaudis) in tests.into_iter().flat_map(|test| [(test, 0), (test, 4)]) {
        let [old, new] = ["old", "new"].map(|name| folder.path().join(format!("{name}-{test}-{gaudis}.csv")));
        let mut command = with_devices(
            0,
            gaudis,
            &format!(
                "compat hccl-demo --nranks 4 --node_id 0 --test {test} --size 256k --loop 3 --test_root 2 -clean"
            ),
        );
        let printed = Outcome::of(command.env("HCCL_DEMO_CSV_PATH", &old).env("HCCL_DEMO_RESULT_CSV", &new))
            .exits(0)
            .stdout;
        assert!(printed.contains(if gaudis == 0 {
            "Back end: tutti on host memory, since this host has no Gaudi"
        } else {
            "Back end: hccl"
        }));
        assert!(
            printed.contains("(dataSize=262144, count=65536, dtype=float, iterations=3)")
                && printed.matches("fine.").count() == 4,
            "{printed}"
        );
        let [network, algorithm] = ["[BENCHMARK]     NW Bandwidth", "[BENCHMARK]     Algo Bandwidth"]
            .map(|label| figure(&printed, label));
        assert!((network / algorithm / factor - 1.0).abs() < 0.01, "{printed}");
        let ([old, new], reporter) = (
            [old, new].map(|file| std::fs::read_to_string(file).unwrap()),
            if test == "send_recv" { 0 } else { 2 },
        );
        assert!(
            new.starts_with(&format!(
                "{test},{reporter},float,262144,3,{network:.6} GB/s,{algorithm:.6} GB/s\n"
            )),
            "{new}"
        );
        let megabytes =
            figure(old.lines().nth(reporter).unwrap(), &format!("{test},{reporter},float,262144,3,"));
        assert!(old.matches(" MB/s\n").count() == 4 && (megabytes / 1e3 - network).abs() < 1e-5, "{old}");
    }
}

#[test]
fn the_binary_takes_its_variables_through_a_link() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("hccl_demo");
    std::os::unix::fs::symlink(TUTTI, &link).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let rank = |rank: &str| {
        let mut command = std::process::Command::new(&link);
        command.envs(crate::stand_in::variables()).envs([
            ("STAND_IN_GAUDIS", "2"),
            ("HCCL_COMM_ID", &address),
            ("HCCL_RANK", rank),
            ("HCCL_NRANKS", "2"),
        ]);
        command.envs([
            ("HCCL_DEMO_TEST", "all_reduce"),
            ("HCCL_DEMO_MEASURE", "latency"),
            ("HCCL_DATA_TYPE", "bfloat16"),
            ("HCCL_REDUCTION_OP", "min"),
        ]);
        command.envs([
            ("HCCL_SIZE_RANGE_MIN", "64"),
            ("HCCL_SIZE_RANGE_MAX", "1024"),
            ("HCCL_SIZE_RANGE_INC", "2"),
            ("HCCL_DEMO_TEST_LOOP", "3"),
        ]);
        Outcome::of(&mut command).exits(0).stdout
    };
    let printed = std::thread::scope(|scope| (scope.spawn(|| rank("1")), rank("0")).1);
    let rows: Vec<Vec<_>> = printed
        .lines()
        .filter(|line| line.contains(" ms "))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert!(
        printed.contains("[LATENCY SUMMARY REPORT]")
            && rows.len() == 3
            && rows[2][..4] == ["1024", "512", "bfloat16", "min"],
        "{printed}"
    );
    assert!(rows.iter().all(|row| row[6].parse::<f64>().unwrap() > 0.0), "{printed}");
}

#[test]
fn groups_lists_and_validation_work() {
    let demo = |flags: &str| on_gaudis(0, &format!("compat hccl-demo --nranks 4 --size 4k --loop 2 {flags}"));
    let printed = demo("--test reduce --custom_comm 3,1").exits(0).stdout;
    assert!(
        printed.contains("rank=3 ") && printed.contains("rank=1 ") && printed.matches("fine.").count() == 2,
        "{printed}"
    );
    let printed = demo("--test send_recv --ranks_list 0,1,2,1").exits(0).stdout;
    assert!(
        (figure(&printed, "NW Bandwidth") / figure(&printed, "Algo Bandwidth") - 2.0).abs() < 0.02,
        "{printed}"
    );
    assert!(!demo("--no_correctness").exits(0).stdout.contains("fine."));
    demo("--test scale_validation --scaleup_group_size 2 --scaleout_bw 1k").exits(0);
    assert!(
        demo("--test scale_validation --scaleup_group_size 2 --scaleout_bw 9000G")
            .exits(1)
            .stderr
            .contains("8 pair(s)")
    );
}

#[test]
fn flags_override_variables_and_empty_ones_do_not_count() {
    let mut command = with_devices(0, 0, "compat hccl-demo --nranks 2 --size 64k --loop 1");
    command.envs([
        ("HCCL_SIZE_RANGE_MIN", "64"),
        ("HCCL_SIZE_RANGE_MAX", "128"),
        ("HCCL_RANKS_LIST", ""),
        ("HCCL_DEMO_CSV_PATH", ""),
    ]);
    assert!(Outcome::of(&mut command).exits(0).stdout.contains("dataSize=65536"));
    assert!(
        on_gaudis(2, "bench allreduce -n 2 --backend hccl --sizes 900G")
            .exits(2)
            .stderr
            .contains("out of memory")
    );
}

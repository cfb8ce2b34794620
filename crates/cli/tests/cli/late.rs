use serde_json::json;

use crate::tutti;

#[test]
fn the_bench_times_from_the_arrival_and_says_who_was_late() {
    let arguments = "-n 4 --transport tcp --sizes 1K,4M --iters 3 --backend tutti,ordinary --format json";
    let results = tutti(&format!("bench allreduce {arguments} --late 2:300")).results();
    for row in &results {
        let waited = row["time_us"].as_f64().unwrap() - row["after_late_us"].as_f64().unwrap();
        assert!(waited > 200e3 && row["after_late_us"].as_f64() > Some(0.0), "{row}");
    }
    let (lateness, algorithms) = (&results[2]["lateness"][0], [&results[2]["algo"], &results[3]["algo"]]);
    assert_eq!((&lateness["rank"], &lateness["times_last"]), (&json!(2), &json!(3)));
    assert!(algorithms[0] == "two-hop" && algorithms[1] != "two-hop", "{algorithms:?}");

    let table =
        tutti("bench allreduce,broadcast -n 5 --sizes 64K --iters 2 --late Random:5,1:90ms").exits(0).stdout;
    assert!(
        table.contains("after late (us)") && table.contains("rank 1 came last in 2 of 2 calls"),
        "{table}"
    );
    let results = tutti(
        "bench allreduce -n 5 --sizes 100001 --iters 4 --algo stragglar --late random:20 --format json",
    )
    .results();
    assert_eq!(results[0]["algo"], "stragglar");
}

#[test]
fn a_planned_schedule_has_its_rounds_and_runs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json").display().to_string();
    for (arguments, chunks, rounds) in [("-n 8", 7, 9), ("-n 3 --chunks 8", 8, 9), ("-n 5 --late 1", 4, 6)] {
        tutti(&format!("plan allreduce --algo StragglAR {arguments} -o {path}")).exits(0);
        let verdict = tutti(&format!("verify {path} --format json")).exits(0).json();
        assert_eq!((&verdict["chunks"], &verdict["rounds_after_arrival"]), (&json!(chunks), &json!(rounds)));
    }
    assert!(tutti(&format!("show {path}")).exits(0).stdout.contains("arrival of rank 1\n\nstep 1"));
    tutti(&format!("bench allreduce -n 5 --sizes 0,4,1M --iters 2 --algo {path} --late 1:10 --format json"))
        .results();
}

#[test]
fn the_original_command_line_prints_its_csv() {
    for (algorithm, sleep, delay) in [
        ("stragglar", "20", "20.000"),
        ("ring", "-1", "-1.000"),
        ("rhd", "0", "0.000"),
        ("direct", "2.5", "2.500"),
    ] {
        let csv = tutti(&format!("compat stragglar 1048579 {algorithm} 2 {sleep}")).exits(0).stdout;
        let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
        assert_eq!(rows[0].join(","), "algorithm,buffer_size_bytes,iteration,delay,runtime_ms,BW(GB/s)");
        assert_eq!((rows.len(), &rows[2][..4]), (3, &[algorithm, "1048576", "2", delay][..]));
        assert!(rows[2][4..].iter().all(|number| number.parse::<f64>().unwrap() > 0.0));
    }
}

#[test]
fn simulate_gives_the_time_after_the_arrival_and_the_break_even_delay() {
    let row = |arguments: &str| {
        let command = format!(
            "simulate allreduce -n 8 --size 14M --bandwidth 200mbit --latency 0 --format json {arguments}"
        );
        let row = tutti(&command).exits(0).json()["results"][0].clone();
        let in_buffers =
            |name: &str| row[name].as_f64().map(|time| (time / 587_202.56 * 100.0).round() / 100.0);
        (row["algo"].as_str().unwrap().to_owned(), in_buffers("after_late_us"), in_buffers("break_even_us"))
    };
    assert_eq!(row("--late 2:600 --algo stragglar"), ("stragglar".into(), Some(1.29), Some(0.39)));
    assert_eq!(row("--late 2:600 --algo ring"), ("ring".into(), Some(1.75), None));
    assert_eq!(row("--late random:600"), ("two-hop".into(), Some(1.01), Some(0.12)));
}

#[test]
fn bad_requests_name_their_cause() {
    for (arguments, cause) in [
        ("bench allreduce -n 4 --late 4:1", "late rank 4 is out of range"),
        ("bench allreduce -n 4 --late 1:1,1:2", "named twice"),
        ("bench allreduce -n 2 --late 1:1,random:2", "at least one must be on time"),
        ("bench allreduce -n 4 --late 1", "write RANK:MS"),
        ("bench allreduce -n 4 --late 1:-3", "write RANK:MS"),
        ("bench allreduce -n 4 --late 1:1,2:1 --algo stragglar", "takes one late rank"),
        ("plan allreduce -n 4 --algo stragglar --chunks 4", "a multiple of 3 chunks"),
        ("plan allreduce -n 4 --algo ring --late 1", "not made for late ranks"),
        ("plan allgather -n 4 --algo stragglar", "there is no stragglar allgather"),
        ("simulate allreduce -n 4 --late 9:1", "out of range"),
        ("compat stragglar 3 ring 1 0", "do not hold a float32"),
        ("compat stragglar 1K tree 1 0", "unknown algorithm"),
        ("compat stragglar 1K ring 1 NaN", "not a delay"),
    ] {
        let refusal = tutti(arguments).exits(2).stderr;
        assert!(refusal.contains(cause), "{arguments}: {refusal}");
    }
}

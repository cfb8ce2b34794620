use std::process::{Command, Stdio};

use crate::{Outcome, tutti};

#[test]
fn every_collective_runs_checked_in_every_mode() {
    for mode in [
        "",
        "--memory shared",
        "--threads",
        "--transport tcp",
        "--fresh",
        "--place in --root 2",
        "--place out --blocking",
        "--dtype f8e4m3 --op prod",
        "--dtype BF16 --op avg",
        "--dtype i8 --op prod",
        "--dtype f16 --op prod",
    ] {
        let results =
            tutti(&format!("bench all -n 3 --sizes 0,100,1.5K,300K --iters 2 --format json {mode}"))
                .results();
        assert_eq!(results.len(), 10 * 4 + 1, "{mode}");
    }
}

#[test]
fn results_have_the_documented_fields_and_bandwidths() {
    let results = tutti(
        "bench allreduce,allgather -n 4 --sizes 1000,32K..100K --iters 3 --memory shared --format json",
    )
    .results();
    let bytes: Vec<_> = results.iter().map(|row| row["bytes"].as_u64().unwrap()).collect();
    assert_eq!(bytes, [1000, 32768, 65536, 992, 32768, 65536]);
    for (row, factor) in [(&results[2], 1.5), (&results[5], 0.75)] {
        let number = |name: &str| row[name].as_f64().unwrap();
        assert!((number("algbw_gbps") * number("time_us") / 65.536 - 1.0).abs() < 1e-9);
        assert!((number("busbw_gbps") / number("algbw_gbps") - factor).abs() < 1e-9);
        assert_eq!(
            (&row["ranks"], &row["dtype"], &row["transfer"]),
            (&4.into(), &"f32".into(), &"zero-copy".into())
        );
    }
}

#[test]
fn the_table_has_a_row_for_each_size() {
    let table = tutti("bench allreduce -n 2 --sizes 64,1M --algo ring").exits(0).stdout;
    let rows: Vec<_> = table.lines().filter(|line| line.ends_with("ring, staged")).collect();
    assert!(rows.len() == 2 && rows[1].trim_start().starts_with("1M  tutti"), "{table}");
}

#[test]
fn a_schedule_file_runs_and_its_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json");
    let schedule = tutti("plan reduce -n 3 --root 2 --algo binomial").exits(0).stdout;
    std::fs::write(&path, schedule.replace("binomial", "=1,2")).unwrap();
    let csv =
        tutti(&format!("bench reduce -n 3 --sizes 5K --iters 1 --format csv --algo {}", path.display()))
            .exits(0)
            .stdout;
    assert!(
        csv.starts_with("collective,backend,algo,") && csv.contains("\nreduce,tutti,\"'=1,2\","),
        "{csv}"
    );
    let refusal = tutti(&format!("bench reduce -n 4 --algo {}", path.display())).exits(2).stderr;
    assert!(refusal.contains("the schedule is for reduce on 3 ranks"), "{refusal}");
}

#[test]
fn a_bad_request_gets_one_message_and_status_2() {
    for (arguments, cause) in [
        ("bench sum -n 2", "unknown collective \"sum\""),
        ("bench allreduce -n 0", "0 is not in 1..=1024"),
        ("bench allreduce -n 2 --sizes 4X", "is not a size"),
        ("bench allreduce -n 2 --sizes 1M..1K", "must go upward"),
        ("bench allreduce -n 2 --sizes 1000G", "this machine has"),
        ("bench allreduce -n 2 --op xor", "f32 is not an integer"),
        ("bench allreduce -n 2 --algo bruck", "there is no bruck allreduce"),
        ("bench allreduce -n 2 --algo rign", "unknown algorithm"),
        ("bench allreduce -n 2 --algo missing.json", "missing.json: No such file"),
        ("bench allreduce -n 2 --graph", "--graph needs --memory cuda"),
        ("bench allreduce -n 2 --transport nccl", "nccl needs --memory cuda"),
        ("bench allreduce -n 2 --threads --transport tcp", "does not go with --transport tcp"),
        (&format!("run -n 2 -- {} bench allreduce -n 2", crate::TUTTI), "leave out -n"),
        ("bench reduce -n 2 --root 2", "root 2 is out of range"),
        ("bench p2p", "p2p needs two ranks"),
        ("bench p2p -n 2 --place in", "p2p has no in-place form"),
        ("bench p2p -n 2 --algo ring", "no algorithm to choose"),
        ("bench allreduce -n 2 --sizes 1K:f33", "unknown type"),
        ("bench allreduce -n 2 --time soon", "is not a time"),
        ("bench scan -n 2 --backend nccl", "NCCL has no scan"),
        ("bench allreduce -n 2 --backend nccl --memory host", "nccl needs --memory cuda"),
        ("bench allreduce -n 2 --memory host,gaudi", "none of the back ends takes gaudi"),
        ("bench allreduce -n 2 --backend hccl --dtype f64", "HCCL has no f64"),
        ("bench allreduce -n 2 --backend hccl --op prod", "HCCL has no prod"),
        ("bench allreduce -n 2 --backend mpi --sizes 2G:u8", "MPI has no count above"),
        ("bench broadcast -n 2 --backend mpi --place out", "MPI has no broadcast out of place"),
        ("bench allreduce -n 2 -o /", "it is a folder"),
        ("bench allreduce -n 2 -o /proc/r.json", "takes no new file"),
        ("bench allreduce -n 2 --transport tcp,shm", "one transport for the host"),
        ("bench allreduce -n 2 --transport tcp --backend nccl", "--transport is for Tutti"),
        ("bench links", "links are measured among 2"),
        ("bench links -n 2 --dtype i8", "--dtype does not go with links"),
        ("bench allreduce -n 2 -o /no/such/folder/r.json", "there is no such folder"),
        ("bench allreduce --backend mpi", "needs ranks that mpirun started"),
        (&format!("run -n 3 -- {} bench allreduce --op xor", crate::TUTTI), "f32 is not an integer"),
    ] {
        let outcome = tutti(arguments).exits(2);
        assert!(
            outcome.stderr.matches(cause).count() == 1 && outcome.stdout.is_empty(),
            "{arguments}: {}",
            outcome.stderr
        );
    }
}

#[test]
fn ranks_that_are_asked_for_different_things_say_so() {
    let script = format!("exec {} bench allreduce --sizes $((TUTTI_RANK + 1))K", crate::TUTTI);
    let refusal = Outcome::of(Command::new(crate::TUTTI).args(["run", "-n", "2", "--", "sh", "-c", &script]))
        .exits(2)
        .stderr;
    assert_eq!(refusal.matches("different benchmarks").count(), 1, "{refusal}");
}

#[test]
fn lists_combine_and_a_size_may_have_its_own_type() {
    let rows = tutti(
        "bench reduce,allgather -n 2 --sizes 64,128:i8 --dtype f32,f64 --op sum,max --iters 1 --format csv",
    )
    .exits(0);
    let expected = "reduce 64 f32 sum|reduce 128 i8 sum|reduce 64 f64 sum|reduce 64 f32 max|reduce 128 i8 max|reduce 64 f64 max|\
        allgather 64 f32 |allgather 128 i8 |allgather 64 f64 ";
    assert_eq!(rows.csv(["collective", "bytes", "dtype", "op"]).join("|"), expected);
}

#[test]
fn each_memory_has_its_own_route() {
    let rows =
        tutti("bench allreduce -n 2 --sizes 256K --memory host,shared --iters 1 --format csv").exits(0);
    assert_eq!(rows.csv(["memory", "transfer"]), ["host staged", "shared zero-copy"]);
}

#[test]
fn the_statistics_are_those_of_the_listed_calls() {
    let row = &tutti("bench allreduce -n 2 --sizes 1K --iters 201 --every-call --format json").results()[0];
    let mut times: Vec<_> =
        row["times_us"].as_array().unwrap().iter().map(|time| time.as_f64().unwrap()).collect();
    times.sort_by(f64::total_cmp);
    let found = ["min_us", "time_us", "p99_us", "max_us"].map(|name| row[name].as_f64().unwrap());
    assert_eq!((times.len(), found), (201, [0, 100, 198, 200].map(|index| times[index])));
}

#[test]
fn a_run_by_time_lasts_so_long_and_ends_at_a_count_too() {
    let began = std::time::Instant::now();
    let results =
        tutti("bench allreduce,p2p -n 3 --sizes 1K --warmup-time 0.1 --time 0.2 --format json").results();
    assert!(
        began.elapsed().as_secs_f64() >= 0.6 && results.iter().all(|row| row["iters"].as_u64() > Some(15))
    );
    assert_eq!(tutti("bench barrier -n 2 --time 1000 --iters 77 --format json").results()[0]["iters"], 77);
}

#[test]
fn results_say_where_each_rank_ran() {
    let environment = &tutti("bench barrier -n 2 --iters 1 --format json").exits(0).json()["environment"];
    let places = environment["places"].as_array().unwrap();
    assert!(
        places.len() == 2 && places[0]["pid"] != places[1]["pid"] && places[1]["pinning"].as_str() > Some(""),
        "{environment}"
    );
}

#[test]
fn a_run_that_is_interrupted_or_killed_keeps_its_rows() {
    use rustix::process::{Pid, Signal, kill_process};
    // In the second run, the ranks are in a call that outlasts their grace.
    for (signal, flags) in [
        (Signal::INT, "--time 0.3"),
        (Signal::TERM, "--late 1:1500 --warmup 0 --iters 1"),
        (Signal::KILL, "--time 0.3"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("r.json");
        let mut command = Command::new(crate::TUTTI);
        command
            .args(format!("bench allreduce -n 2 --sizes 4..1M --format json {flags} -o").split(' '))
            .arg(&file);
        let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        while !file.exists() && job.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        kill_process(Pid::from_child(&job), signal).unwrap();
        let (printed, saved) = (job.wait_with_output().unwrap().stdout, std::fs::read(&file).unwrap());
        let document: serde_json::Value = serde_json::from_slice(&saved).unwrap();
        assert!(
            document["complete"] == false && (1..19).contains(&document["results"].as_array().unwrap().len())
        );
        assert!(signal == Signal::KILL || printed == saved, "{flags}");
    }
}

#[test]
fn saving_goes_on_when_the_reader_of_the_table_leaves() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "{} bench allreduce -n 2 --sizes 4..4K -o r.json | head -1; grep -c time_us r.json",
        crate::TUTTI
    );
    let outcome = Outcome::of(Command::new("sh").args(["-c", &script]).current_dir(&folder)).exits(0);
    assert!(outcome.stdout.ends_with("\n11\n"), "{}", outcome.stdout);
}

#[test]
fn a_lack_of_memory_is_a_refusal() {
    let script =
        format!("ulimit -v 1500000; exec {} bench allreduce -n 2 --sizes 1G --format json", crate::TUTTI);
    let refusal = Outcome::of(Command::new("sh").args(["-c", &script])).exits(2).stderr;
    assert_eq!(refusal.matches("there is no memory").count(), 1, "{refusal}");
}

use crate::tutti;

#[test]
fn every_collective_runs_checked_in_every_mode() {
    for mode in [
        "",
        "--memory shared",
        "--threads",
        "--transport tcp",
        "--fresh",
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

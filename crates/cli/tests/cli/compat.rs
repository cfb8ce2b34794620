//! The command lines of GPUniBench and nccl-tests, and what all tools refuse.

use std::process::Command;

use crate::{Outcome, TUTTI, with_devices};

fn compat(gpus: usize, arguments: &str) -> Outcome {
    Outcome::of(&mut with_devices(gpus, 0, &format!("compat {arguments}")))
}

#[test]
fn gpunibench_lists_every_call_of_every_library() {
    let outcome = compat(2, "gpunibench -n 2 -w 1 -i 2 -t ncclDouble -B -d -c -s NCCL_p2p:64 CUDA_TUTTI_Scatter:1K tutti_reducescatter:32").exits(0);
    let expected = ["p2p nccl cuda 64", "scatter tutti cuda 1024", "reduce_scatter tutti host 32"]
        .map(|cell| [1, 2].map(|call| format!("{cell} f64 {call}")));
    assert_eq!(
        outcome.csv(["collective", "backend", "memory", "bytes", "dtype", "call"]),
        expected.as_flattened()
    );
}

fn table(printed: &str) -> Vec<Vec<&str>> {
    printed
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect()
}

#[test]
fn nccl_tests_have_their_columns_and_footers() {
    // The test, then the size, count, operator and root of 1000 bytes on 4 ranks, and the bus factor.
    for (test, expected, factor) in [
        ("all_reduce", "1000 250 float sum -1", 1.5),
        ("reduce", "1000 250 float sum 1", 1.0),
        ("broadcast", "1000 250 float none 1", 1.0),
        ("sendrecv", "1000 250 float none -1", 1.0),
        ("all_gather", "960 60 float none -1", 0.75),
        ("reduce_scatter", "960 60 float sum -1", 0.75),
        ("alltoall", "960 60 float none -1", 0.75),
        ("gather", "960 60 float none 1", 0.75),
        ("scatter", "960 60 float none 1", 0.75),
    ] {
        for (gpus, backend) in [(0, "Back end: tutti on host"), (4, "Back end: nccl on cuda")] {
            let printed = compat(gpus, &format!("{test}_perf -b 1000 -e 1M -f 1000 -g 4 -n 2 -r 1 -m 1"))
                .exits(0)
                .stdout;
            let rows = table(&printed);
            assert!(
                printed.contains(backend)
                    && rows.len() == 2
                    && rows.iter().all(|row| row.len() == 13 && row[8] == "0"),
                "{printed}"
            );
            assert_eq!(rows[0][..5].join(" "), expected);
            let [size, time, algbw, busbw] =
                [0, 5, 6, 7].map(|column| rows[1][column].parse::<f64>().unwrap());
            assert!(
                (size / time / 1e3 - algbw).abs() < 0.01 + algbw / 100.0
                    && (algbw * factor - busbw).abs() < 0.02,
                "{printed}"
            );
            assert!(
                printed.contains("\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "),
                "{printed}"
            );
        }
    }
}

#[test]
fn a_link_with_a_tests_name_runs_it_in_processes() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("all_reduce_perf");
    std::os::unix::fs::symlink(TUTTI, &link).unwrap();
    let run = |least: &str| {
        let words = "--ranks 2 --memory host --minbytes 1K --maxbytes 3K --stepbytes 2K -d all -o all -z 2 -N 2 -c 0 -n 1";
        Outcome::of(Command::new(&link).args(words.split(' ')).env("NCCL_TESTS_MIN_BW", least))
    };
    let printed = run("0").exits(0).stdout;
    assert!(
        table(&printed).len() == 2 * 12 * 5 * 2 && table(&printed).iter().all(|row| row[12] == "N/A"),
        "{printed}"
    );
    assert!(run("1e9").exits(1).stdout.contains(" FAILED\n"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (arguments, cause) in [
        ("gpunibench -s TUTTI_Bcast:8 -d", "-d (--details) needs -B"),
        ("gpunibench -t MPI_INT -s TUTTI_Bcast:8:MPI_INT", "-t excludes a type"),
        ("gpunibench -s MPI_Bcast:8:ncclInt", "not for MPI's operations"),
        ("gpunibench -s MPI_Scan:8", "unknown operation \"Scan\""),
        ("gpunibench -s Bcast:8", "begins with NCCL_"),
        ("gpunibench -s TUTTI_Bcast", "lacks its sizes"),
        ("gpunibench -n 2 -s NCCL_Bcast:8", "there is no GPU"),
        ("all_reduce_perf -m 4", "cannot honour -m"),
        ("all_reduce_perf -J out.json", "cannot honour -J"),
        ("all_reduce_perf -o mulsum", "unknown operator \"mulsum\""),
        ("all_reduce_perf -G 1", "-G needs a GPU"),
        ("all_reduce_perf -b 2M -e 1M", "is above -e"),
        ("all_reduce_perf -b 0 -f 2", "does not get beyond -b 0"),
        ("all_reduce_perf -b 1 -i 1", "more than 65536 sizes"),
        ("hccl-demo --nranks 2 --test scale_validation --scaleout_bw 1G", "in one box"),
        ("hccl-demo --nranks 3 --custom_comm 1,2 --test_root 9", "--test_root 9"),
        ("hccl-demo --nranks 3 --custom_comm 1,2 --csv_path /no/such/folder/r.csv", "r.csv"),
        ("all_reduce_perf --ranks 2 -g 2", "cannot honour -g"),
        ("reduce_perf -r 1", "root 1"),
        ("hypercube_perf", "unknown test"),
        ("hccl-demo --nranks 2 --data_csv dumps", "cannot honour --data_csv"),
        ("hccl-demo --nranks 2 -np 8", "unexpected argument"),
        ("hccl-demo --nranks 2 --backend hccl", "there is no Gaudi"),
        ("hccl-demo --nranks 2 --test send_recv --ranks_list 0,2", "--ranks_list must be"),
        ("hccl-demo --nranks 2 --test all2all --size 4", "too few"),
        ("hccl-demo --nranks 2 --custom_comm 0,2", "rank 2 is out of range"),
        ("hccl-demo --nranks 2 --result_csv /no/such/folder/r.csv", "r.csv"),
        ("hccl-demo --nranks 16", "need HCCL_COMM_ID"),
        ("hccl-demo", "give --nranks"),
    ] {
        let outcome = compat(0, arguments).exits(2);
        assert!(
            outcome.stderr.matches(cause).count() == 1
                && outcome.stderr.matches("tutti: ").count() <= 1
                && outcome.stdout.is_empty(),
            "{arguments}: {}",
            outcome.stderr
        );
    }
}

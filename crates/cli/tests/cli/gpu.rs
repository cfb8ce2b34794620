//! The commands for device memory, on the stand-in for a GPU. `scripts/test_gpu` runs them on a real one.

use crate::{Outcome, tutti, with_devices};

fn on_gpus(gpus: usize, arguments: &str) -> Outcome {
    Outcome::of(&mut with_devices(gpus, 0, arguments))
}

#[test]
fn every_collective_is_measured_by_every_transport() {
    for (gpus, flags, transfer) in [
        (1, "--threads --memory cuda", "zero-copy"),
        (1, "--threads --memory cuda --graph", "zero-copy"),
        (1, "--memory cuda", "windowed"),
        (3, "--memory cuda --graph", "staged"),
        (3, "--memory cuda-shared", "zero-copy"),
        (3, "--memory cuda --transport nccl", "nccl"),
        (1, "--memory cuda --transport tcp", "host"),
    ] {
        let results =
            on_gpus(gpus, &format!("bench all -n 3 --sizes 12,100K --iters 2 --format json {flags}"))
                .results();
        assert_eq!((results.len(), &results[1]["transfer"]), (21, &transfer.into()), "{flags}");
    }
}

#[test]
fn nccl_and_tutti_are_measured_on_all_memories_in_one_run() {
    let flags = "-n 3 --backend tutti,nccl --memory host,cuda,cuda-shared --root 2 --iters 1 --warmup 0 --format json";
    let all = on_gpus(3, &format!("bench all --sizes 100K --place out,in {flags}"));
    assert_eq!(all.stderr.matches("left out: NCCL has no").count(), 4, "{}", all.stderr);
    assert_eq!(all.json()["environment"]["nccl"], "2.14.0");
    assert_eq!(all.json()["environment"]["places"][2]["gpu"], 2);
    assert_eq!(all.results().len(), 3 * 21 + 2 * 16);
    assert_eq!(on_gpus(3, &format!("bench p2p --sizes 0,5K {flags}")).results().len(), 10);
    on_gpus(3, "bench allreduce -n 3 --backend nccl --sizes 5K --dtype i8,u64,f64 --op prod,min,max,avg --iters 1 --format json").results();
    on_gpus(
        2,
        "bench alltoall,p2p -n 2 --threads --backend tutti,nccl --graph --sizes 5K --iters 3 --format json",
    )
    .results();
}

#[test]
fn a_late_rank_is_measured_beside_the_ordinary_call() {
    let arguments = "bench allreduce -n 4 --threads --memory cuda --sizes 16M --late 1:300 --iters 1 --backend tutti,ordinary --format json";
    let results = on_gpus(1, arguments).results();
    assert_eq!([&results[0]["algo"], &results[1]["algo"]], ["two-hop", "two-shot"]);
}

#[test]
fn with_no_gpu_the_error_says_so_once() {
    for flags in ["", "--threads"] {
        let outcome = on_gpus(0, &format!("bench allreduce -n 3 --memory cuda {flags}")).exits(2);
        assert_eq!(outcome.stderr.matches("there is no GPU").count(), 1, "{}", outcome.stderr);
    }
    let script =
        format!("STAND_IN_GPUS=$((1 - TUTTI_RANK / 2)) exec {} bench allreduce --backend nccl", crate::TUTTI);
    let refusal = Outcome::of(with_devices(0, 0, "run -n 3 -- sh -c").arg(script)).exits(2).stderr;
    assert_eq!(refusal.matches("on rank 2, there is no GPU").count(), 1, "{refusal}");
}

#[test]
fn the_doctor_lists_gpus_peer_access_and_nccl() {
    let findings = on_gpus(2, "doctor --format json").exits(0).json();
    let expected = ["0: Stand-in, 4 GiB; 1: Stand-in, 4 GiB", "between all", "2.14.0"];
    assert_eq!(["gpus", "peer_access", "nccl"].map(|name| &findings[name]), expected);
}

#[test]
fn an_exported_program_keeps_its_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ring.json");
    tutti(&format!("plan allreduce --algo ring -n 2 -o {}", file.display())).exits(0);
    let text = std::fs::read_to_string(&file).unwrap().replacen("\"ring\"", r#""\"; evil(); //\n""#, 1);
    std::fs::write(&file, text).unwrap();
    let program = tutti(&format!("export {} --to cuda", file.display())).exits(0).stdout;
    assert!(program.contains(r#"2 ranks: \042\073 evil\050\051\073 \057\057\012";"#), "{program}");
    assert!(program.contains("void rank_1() {") && program.contains("  send_to(0, input(0, "), "{program}");
}

#[test]
fn the_join_is_measured_and_checked_over_every_transport() {
    for (gpus, flags) in [
        (1, "--threads --skew 0.9 --equal-build-keys 9000"),
        (1, "--key-type int32_t --payload-type int32_t --dense-keys"),
        (3, "--communicator NCCL --key-type string --duplicate-build-keys --over-decomposition-factor 3"),
        (3, "--communicator tcp,host --payload-type string --from-host --memory-limit 8M"),
    ] {
        let sizes = "--build-table-nrows 60000 --probe-table-nrows 30000 --iters 1";
        let row = &on_gpus(gpus, &format!("bench join -n 3 --device cuda {sizes} --format json {flags}"))
            .exits(0)
            .json()["results"][0];
        assert!(
            row["right"] == true
                && row["sent_bytes"].as_u64() > Some(0)
                && row["imbalance"].as_f64() < Some(1.5),
            "{row}"
        );
    }
    let refusal = on_gpus(0, "bench join -n 3 --device cuda --build-table-nrows 9 --probe-table-nrows 9")
        .exits(2)
        .stderr;
    assert_eq!(refusal.matches("there is no GPU").count(), 1, "{refusal}");
}

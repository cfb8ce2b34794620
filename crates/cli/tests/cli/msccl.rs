use std::path::Path;
use std::process::Command;

use crate::{Outcome, TUTTI};

fn tutti_in(folder: &Path, arguments: &str) -> Outcome {
    Outcome::of(Command::new(TUTTI).current_dir(folder).args(arguments.split_whitespace()))
}

#[test]
fn msccls_command_lines_make_an_allreduce_that_is_right() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| tutti_in(folder.path(), arguments);
    let msccl = |arguments: &str| run(&format!("compat msccl {arguments}"));
    assert!(
        msccl("solve instance Ring Allgather -s 2 -n 5")
            .exits(0)
            .stdout
            .contains("Allgather.n5-Ring.n5-steps2.msccl.json")
    );
    assert!(msccl("solve instance Ring Allgather -s 2 -n 5").exits(2).stderr.contains("use -f"));
    msccl("solve least-steps Ring ReduceScatter -n 5 -c 2 --initial-steps 3 -o rs.json").exits(0);
    msccl("compose allreduce rs.json Allgather.n5-Ring.n5-steps2.msccl.json -o both.json").exits(0);
    msccl("ncclize both.json --instances 2 --no-merge-contiguous --channel-policy One -o both.xml").exits(0);
    run("export both.xml --to tutti -o again.json").exits(0);
    run("export both.json --to msccl-xml --runtime azure --in-place -o azure.xml").exits(0);
    for file in ["both.json", "both.xml", "again.json", "azure.xml"] {
        run(&format!("bench allreduce -n 5 --sizes 100K --iters 1 --algo {file} --format json")).results();
    }

    let wrong = std::fs::read_to_string(folder.path().join("both.json"))
        .unwrap()
        .replace("\"replaces\"", "\"unknown\"");
    std::fs::write(folder.path().join("wrong.json"), wrong).unwrap();
    assert!(run("verify wrong.json").exits(1).stdout.contains("added twice"));
}

#[test]
fn msccls_questions_get_their_answers() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, status, words) in [
        ("analyze rounds DGX1 Allgather", 0, "at least 7/6 rounds in DGX1"),
        ("analyze rounds DGX1 Alltoall", 0, "at least 8/3 rounds"),
        ("analyze rounds Ring Broadcast -n 8", 0, "at least 1/2 rounds"),
        ("solve least-steps Ring Allreduce -n 5 --no-save", 0, "(step 3) 0:"),
        ("solve pareto-optimal DGX1 Allgather", 0, "Allgather.n8-DGX1-steps2.rounds3.chunks2.msccl.json"),
        (
            "solve instance DGX1 MultirootGather --roots 0 5 -s 3 -r 4 -t binarize -t reverse",
            0,
            "MultirootGather.n8.roots.0.5-ReverseBinarizedDGX1",
        ),
        ("solve instance Ring Allgather -n 6 -s 4 -r 5", 0, "Allgather.n6-Ring.n6-steps4.rounds5.msccl.json"),
        ("solve instance Line Alltoall -n 4 -s 3", 1, "unsatisfiable"),
        ("solve instance Ring Gather -n 4 -s 3 --root 9", 2, "root 9 is out of range"),
        ("solve instance Ring Gather -s 3", 2, "Ring needs -n"),
        ("solve instance DGX1 Gather -s 3 -n 4", 2, "has 8 nodes"),
    ] {
        let Outcome { stdout, stderr, .. } =
            tutti_in(folder.path(), &format!("compat msccl {arguments}")).exits(status);
        assert!(stdout.contains(words) || stderr.contains(words), "{arguments}: {stdout}{stderr}");
    }
}

use crate::tutti;

#[test]
fn a_planned_schedule_verifies_and_shows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json").display().to_string();
    tutti(&format!("plan allreduce --algo Ring -n 5 -o {path}")).exits(0);
    let verdict = tutti(&format!("verify {path} --format json")).exits(0).json();
    let fields = ["valid", "same_bits", "ranks", "chunks", "steps"].map(|name| verdict[name].to_string());
    assert_eq!(fields, ["true", "true", "5", "5", "8"]);
    let shown = tutti(&format!("show {path} --rank 3")).exits(0).stdout;
    assert!(
        shown.contains("step 7\n  overwrite rank 2 output[4] -> rank 3 output[4]")
            && !shown.contains("rank 0"),
        "{shown}"
    );
}

#[test]
fn the_cost_model_chooses_when_no_algorithm_is_named() {
    let name = |options| tutti(&format!("plan allreduce -n 16 {options}")).exits(0).json()["name"].clone();
    assert_eq!(
        [name("--size 64"), name(""), name("--size 64 --model network")],
        ["one-shot", "two-shot", "recursive-doubling"]
    );
}

#[test]
fn a_wrong_schedule_exits_1_and_an_unreadable_one_2() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json");
    let good = tutti("plan allreduce --algo ring -n 3").exits(0).stdout;
    let verify = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        tutti(&format!("verify {} --format json", path.display()))
    };
    let verdict = verify(good.replacen("overwrite", "add", 1).as_bytes()).exits(1).json();
    assert_eq!(verdict["at"], serde_json::json!({"rank": 1, "step": 2, "buffer": "output", "chunk": 0}));
    assert!(verify(&good.as_bytes()[..300]).exits(2).stderr.contains("EOF while parsing"));

    let windows = format!("\u{feff}{}", good.replace('\n', "\r\n"));
    verify(windows.as_bytes()).exits(0);
    verify(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).exits(0);
}

#[test]
fn a_failed_plan_leaves_the_old_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json");
    std::fs::write(&path, "old").unwrap();
    tutti(&format!("plan broadcast -n 4 --root 4 -o {}", path.display())).exits(2);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");
    assert!(
        tutti(&format!("plan scan -n 4 -o {}/no/s.json", folder.path().display()))
            .exits(2)
            .stderr
            .contains("cannot write")
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

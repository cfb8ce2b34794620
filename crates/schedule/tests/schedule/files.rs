use tutti_schedule::Schedule;

use crate::built_ins;

/// A file as version 1 writes it. Every later release must read it.
const VERSION_1: &str = r#"{
  "format": "tutti-schedule",
  "version": 1,
  "name": "by \"hand\"",
  "collective": "reduce",
  "ranks": 2,
  "root": 1,
  "chunks": 1,
  "scratch": 1,
  "steps": [
    {"transfers": [
      {"action": "copy", "from": 1, "src": "input[0]", "to": 0, "dst": "scratch[0]"},
      {"action": "add", "from": 0, "src": "input[0]", "to": 0, "dst": "scratch[0]"}
    ]},
    {"transfers": [
      {"action": "overwrite", "from": 0, "src": "scratch[0]", "to": 1, "dst": "output[0]"}
    ]}
  ]
}
"#;

#[test]
fn version_1_is_read_and_written_unchanged() {
    assert_eq!(Schedule::from_json(VERSION_1).unwrap().verify().unwrap().to_json(), VERSION_1);
}

#[test]
fn every_algorithm_survives_a_round_trip() {
    for (algorithm, collective) in built_ins(5) {
        let schedule = algorithm.generate(collective).unwrap();
        assert_eq!(Schedule::from_json(&schedule.to_json()).unwrap(), schedule);
    }
}

#[test]
fn names_may_be_typed_in_any_case() {
    let typed =
        VERSION_1.replace("reduce", "Reduce").replace("copy", "COPY").replace("input[0]", " Input [0]");
    assert_eq!(Schedule::from_json(&typed), Schedule::from_json(VERSION_1));
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (from, to, cause) in [
        ("\"version\": 1", "\"version\": 2", "has version 2"),
        ("tutti-schedule", "other", "its format is \"other\""),
        ("\"reduce\"", "\"sum\"", "unknown collective \"sum\""),
        ("\"scratch\": 1", "\"scrach\": 1", "unknown field `scrach`"),
        ("output[0]", "output 0", "is not a slot; write input[N], output[N] or scratch[N] at line 16"),
        ("\"root\": 1", "\"root\": 2", "root 2 is out of range"),
        ("\"ranks\": 2", "\"ranks\": 9999999999", "ranks must be from 1 to 65536"),
        ("\"chunks\": 1", "\"chunks\": 0", "chunks must be from 1 to 65536"),
        ("\"chunks\": 1", "\"chunks\": 65536", "output chunk 1: it is never written"),
        ("\"steps\": [", &format!("\"steps\": {}", "[".repeat(100_000)), "not a schedule file"),
    ] {
        let error = Schedule::from_json(&VERSION_1.replace(from, to)).and_then(Schedule::verify).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

use crate::tutti;

fn microseconds(arguments: &str) -> Vec<f64> {
    let results = tutti(&format!("simulate {arguments} --format json")).exits(0).json();
    results["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["time_us"].as_f64().unwrap().round())
        .collect()
}

#[test]
fn a_name_and_its_file_take_the_textbook_time_in_any_units() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.json").display().to_string();
    tutti(&format!("plan allreduce --algo ring -n 8 -o {path}")).exits(0);
    // 14 steps, each of 10 us and of 1,000 bytes at 1 MB/s.
    for link in [
        "--latency 10us --bandwidth 8mbit",
        "--latency 0.01ms --bandwidth 1MB/s",
        "--latency 1e4ns --bandwidth 8Mbps",
    ] {
        assert_eq!(
            microseconds(&format!("allreduce --topology Ring:8 --algo ring,{path} --size 8000 {link}")),
            [14_140.0; 2]
        );
        assert_eq!(microseconds(&format!("{path} --size 8000 {link}")), [14_140.0]);
    }
}

#[test]
fn ranks_that_share_hosts_cost_little_more_than_the_hosts_alone() {
    let time = |ranks| {
        microseconds(&format!(
            "allreduce --topology hub:4 --ranks-per-host {ranks} --size 14M --bandwidth 200mbit"
        ))[0]
    };
    assert!((1.0..1.05).contains(&(time(4) / time(1))));
}

#[test]
fn bad_requests_say_what_to_write() {
    for (arguments, cause) in [
        ("allreduce", "--topology or -n"),
        ("allreduce --topology mesh:3", "unknown topology"),
        ("allreduce --topology ring:0", "from 1 to 65536"),
        ("allreduce -n 5000", "at most 4096 ranks"),
        ("allreduce -n 4 --bandwidth 10gb", "is not a rate"),
        ("allreduce -n 4 --latency 5", "is not a time"),
        ("allreduce -n 4 --algo bruck", "there is no bruck allreduce"),
        ("sum -n 4", "unknown collective"),
    ] {
        let refusal = tutti(&format!("simulate {arguments}")).exits(2).stderr;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

//! Runs the `tutti` binary as a user would.

mod bench;
mod clusters;
mod compat;
mod gpu;
mod hccl;
mod join;
mod late;
mod mpi;
mod msccl;
#[path = "../../../../tests/support/peers.rs"]
mod peers;
mod results;
mod run;
mod schedules;
mod simulate;
#[path = "../../../../tests/support/skip.rs"]
mod skip;
#[path = "../../../../tests/support/stand_in/mod.rs"]
mod stand_in;
mod synth;

use std::process::Command;

const TUTTI: &str = env!("CARGO_BIN_EXE_tutti");

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.env("TUTTI_TIMEOUT", "60").output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Some columns of each row, with spaces between them.
    fn csv<const N: usize>(&self, columns: [&str; N]) -> Vec<String> {
        let mut lines = self.stdout.lines().map(|line| line.split(',').collect::<Vec<_>>());
        let header = lines.next().unwrap();
        let columns = columns.map(|column| header.iter().position(|&name| name == column).unwrap());
        lines.map(|line| columns.map(|column| line[column]).join(" ")).collect()
    }

    /// The results of a benchmark, which must all be right.
    #[track_caller]
    fn results(self) -> Vec<serde_json::Value> {
        let results = self.exits(0).json()["results"].as_array().unwrap().clone();
        assert!(
            !results.is_empty()
                && results.iter().all(|row| row["wrong"] == 0 && row["time_us"].as_f64() > Some(0.0))
        );
        results
    }
}

fn tutti(arguments: &str) -> Outcome {
    Outcome::of(Command::new(TUTTI).args(arguments.split_whitespace()))
}

/// With stand-ins for so many GPUs and Gaudis.
fn with_devices(gpus: usize, gaudis: usize, arguments: &str) -> Command {
    let mut command = Command::new(TUTTI);
    command
        .envs(stand_in::variables())
        .env("STAND_IN_GPUS", gpus.to_string())
        .env("STAND_IN_GAUDIS", gaudis.to_string());
    command.args(arguments.split_whitespace());
    command
}

//! Ranks as real processes: a test starts its own binary again, once for each rank.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tutti_ccl::Communicator;

/// In a process that [`Job`] started, runs `rank` with the job's case and exits. In the test itself, returns.
pub fn if_rank(rank: impl FnOnce(&str)) {
    if let Ok(case) = std::env::var("TEST_CASE") {
        rank(&case);
        std::process::exit(0);
    }
}

pub fn own_rank() -> usize {
    std::env::var("TUTTI_RANK").unwrap().parse().unwrap()
}

/// Sends a line to the test.
pub fn say(line: impl std::fmt::Display) {
    _ = std::io::stdout().write_all(format!("\n> {line}\n").as_bytes());
}

/// Waits for [`Job::release`].
pub fn hold() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap()
}

/// Runs a test's body on so many processes.
pub fn processes(ranks: &[usize], variables: &[(&str, &str)], rank: impl FnOnce(Communicator)) {
    if_rank(|_| rank(Communicator::world().unwrap()));
    ranks.iter().for_each(|&ranks| Job::start(ranks, "", variables).succeed());
}

pub struct Job {
    pub name: String,
    case: String,
    ranks: Vec<(Child, BufReader<ChildStdout>)>,
}

impl Job {
    pub fn new(case: &str) -> Self {
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test-{}-{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed));
        Self { name, case: case.into(), ranks: Vec::new() }
    }

    pub fn start(size: usize, case: &str, variables: &[(&str, &str)]) -> Self {
        let mut job = Self::new(case);
        (0..size).for_each(|rank| job.add(rank, size, variables));
        job
    }

    pub fn add(&mut self, rank: usize, size: usize, variables: &[(&str, &str)]) {
        let (rank, size, name) = (rank.to_string(), size.to_string(), self.name.clone());
        self.add_with(
            &[&[("TUTTI_RANK", &*rank), ("TUTTI_WORLD_SIZE", &size), ("TUTTI_JOB", &name)], variables]
                .concat(),
        );
    }

    pub fn add_with(&mut self, variables: &[(&str, &str)]) {
        self.add_under(&[], variables);
    }

    /// Starts the test's binary by way of another command, such as a launcher.
    pub fn add_under(&mut self, launcher: &[&str], variables: &[(&str, &str)]) {
        let mut command = Command::new("env");
        command.args(launcher).arg(std::env::current_exe().unwrap());
        // UCX would otherwise use this machine's real interfaces.
        command.envs([("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo"), ("UCX_LOG_LEVEL", "fatal")]);
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env("TEST_CASE", &self.case).env("TUTTI_TIMEOUT", "60").envs(variables.iter().copied());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        self.ranks.push((child, output));
    }

    pub fn pid(&self, index: usize) -> u32 {
        self.ranks[index].0.id()
    }

    /// The next line that a process says.
    pub fn hear(&mut self, index: usize) -> String {
        let mut lines = (&mut self.ranks[index].1).lines().map(Result::unwrap);
        lines
            .find_map(|line| Some(line.strip_prefix("> ")?.to_owned()))
            .expect("the process ended in silence")
    }

    pub fn hear_all(&mut self) -> Vec<String> {
        (0..self.ranks.len()).map(|index| self.hear(index)).collect()
    }

    pub fn release(&mut self, index: usize) {
        writeln!(self.ranks[index].0.stdin.as_mut().unwrap()).unwrap();
    }

    pub fn signal(&self, index: usize, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.ranks[index].0), signal).unwrap();
    }

    pub fn succeed(self) {
        self.finish(true);
    }

    /// Gives the processes a while to end. Open MPI's launcher sometimes hangs after its ranks have failed.
    pub fn abandon(mut self) {
        let deadline = now() + Duration::from_secs(10);
        while now() < deadline && self.ranks.iter_mut().any(|(child, _)| child.try_wait().unwrap().is_none())
        {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn finish(mut self, must_succeed: bool) {
        for (index, (child, _)) in self.ranks.iter_mut().enumerate() {
            assert!(
                child.wait().unwrap().success() || !must_succeed,
                "process {index} failed in case {:?}",
                self.case
            );
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.ranks {
            _ = child.kill().and_then(|()| child.wait());
        }
    }
}

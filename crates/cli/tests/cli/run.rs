use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Outcome, TUTTI, tutti};

fn shell_ranks(ranks: usize, script: &str) -> Command {
    let mut command = Command::new(TUTTI);
    command.args(["run", "-n", &ranks.to_string(), "--", "sh", "-c", script]);
    command
}

/// Starts a job, and waits until every rank has printed a line.
fn started(ranks: usize, script: &str) -> (Child, impl Read + use<>) {
    let mut job = shell_ranks(ranks, script).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(job.stdout.take().unwrap());
    (0..ranks).for_each(|_| assert!(output.read_line(&mut String::new()).unwrap() > 0));
    (job, output)
}

#[test]
fn ranks_get_their_own_cores_when_there_are_enough() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let distinct = |ranks| {
        let lists =
            Outcome::of(&mut shell_ranks(ranks, "grep Cpus_allowed_list /proc/self/status")).exits(0).stdout;
        lists.lines().collect::<std::collections::BTreeSet<_>>().len()
    };
    assert_eq!((distinct(cores), distinct(cores + 1)), (cores, 1));
}

#[test]
fn a_failing_rank_is_named_and_stops_the_others_with_their_children() {
    // The output ends only when the last `sleep`, which ignores a polite request, is gone.
    let script =
        |failure| format!("if [ $TUTTI_RANK = 1 ]; then {failure}; fi; trap '' TERM; sleep 1000; true");
    let exited = Outcome::of(&mut shell_ranks(3, &script("exit 7"))).exits(7);
    assert_eq!(exited.stderr, "tutti: rank 1 exited with status 7; stopping the job\n");
    let killed = Outcome::of(&mut shell_ranks(3, &script("kill -KILL $$"))).exits(1);
    assert_eq!(killed.stderr, "tutti: rank 1 was killed by SIGKILL; stopping the job\n");
}

#[test]
fn an_interrupt_reaches_every_rank() {
    let (mut job, mut output) =
        started(3, "trap 'echo bye; exit 0' INT; echo up; while :; do sleep 0.05; done");
    kill_process(Pid::from_child(&job), Signal::INT).unwrap();
    let mut rest = String::new();
    output.read_to_string(&mut rest).unwrap();
    assert_eq!((job.wait().unwrap().code(), &*rest), (Some(130), "bye\nbye\nbye\n"));
}

#[test]
fn a_job_under_nohup_survives_a_hangup() {
    let script = "kill -HUP $PPID $$; sleep 0.2; echo alive";
    let outcome =
        Outcome::of(Command::new("nohup").args([TUTTI, "run", "-n", "1", "--", "sh", "-c", script]));
    assert_eq!(outcome.exits(0).stdout, "alive\n");
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let outcome =
        Outcome::of(Command::new("sh").args(["-c", r#"ulimit -f 10000; exec "$0" bench barrier"#, TUTTI]));
    assert!(outcome.exits(1).stderr.contains("raise `ulimit -f`"));
}

#[test]
fn ranks_do_not_outlive_a_killed_launcher() {
    let (mut job, mut output) = started(2, "echo up; exec sleep 1000");
    job.kill().unwrap();
    job.wait().unwrap();
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
}

#[test]
fn programs_of_one_job_follow_each_other_while_another_job_runs() {
    let bench = format!("{TUTTI} bench allreduce --sizes 64 --iters 1 --format csv");
    std::thread::scope(|scope| {
        for ranks in [2, 3] {
            let mut job = shell_ranks(ranks, &format!("{bench} && {bench}"));
            scope.spawn(move || {
                assert_eq!(
                    Outcome::of(&mut job).exits(0).stdout.matches(&format!(",{ranks},64,f32")).count(),
                    2
                )
            });
        }
    });
}

#[test]
fn a_missing_program_is_bad_usage() {
    assert!(tutti("run -n 2 -- no-such-program").exits(2).stderr.contains("cannot start no-such-program"));
}

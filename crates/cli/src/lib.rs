//! The `tutti` command. It translates arguments and results; the work is done in the libraries.

mod bench;
mod bench_join;
mod compat;
mod doctor;
mod export;
mod failure;
mod files;
mod job;
mod join;
mod launch;
mod pinning;
mod results;
mod schedules;
mod simulate;
mod synth;

use std::ffi::OsString;
use std::sync::OnceLock;

use clap::{Parser, Subcommand};

/// Fast, checked collective communication.
///
/// Exit status: 0 success, 1 a failed or negative result, 2 bad usage or input, 3 out of time.
#[derive(Parser)]
#[command(name = "tutti", bin_name = "tutti", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time and check collectives or links, in Tutti, MPI, NCCL and HCCL
    Bench(Box<bench::Arguments>),
    /// Turn benchmark results into one HTML page
    Report(results::Report),
    /// Say what has become slower between two benchmark results
    Compare(results::Compare),
    /// Join two tables in Parquet, CSV or Arrow files
    Join(join::Arguments),
    /// Start a program as the ranks of a job on this machine
    Run(launch::Arguments),
    /// Generate the schedule of an algorithm
    Plan(schedules::Plan),
    /// Search for the best schedule on a topology
    Synth(synth::Arguments),
    /// Prove a schedule file right, or say where it is wrong
    Verify(schedules::Verify),
    /// Print or draw a schedule file step by step
    Show(schedules::Show),
    /// Turn a schedule file into msccl's JSON, MSCCL XML or a CUDA program, or back
    Export(export::Arguments),
    /// Predict the time of algorithms or schedule files on a network
    Simulate(simulate::Arguments),
    /// Say what this host offers, what Tutti will use, and why
    Doctor(doctor::Arguments),
    /// Take the command line of another tool
    #[command(subcommand)]
    Compat(compat::Tool),
}

/// How a command other than `bench` prints.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Format {
    Text,
    Json,
}

/// How this process was started.
struct Invocation {
    /// The words that start the command again.
    program: Vec<OsString>,
    /// The name that it was called by, and its arguments.
    words: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

fn invocation() -> &'static Invocation {
    INVOCATION.get().expect("`main` has set it")
}

/// Runs the command line `words`, once in a process, and returns its exit status. `program` are the words that
/// start the command in another process.
pub fn main(program: Vec<OsString>, words: Vec<OsString>) -> u8 {
    INVOCATION.get_or_init(|| Invocation { program, words });
    run().map_or_else(failure::Failure::report, |()| 0)
}

fn run() -> failure::Result {
    match Arguments::try_parse_from(compat::command_line())?.command {
        Command::Bench(arguments) => arguments.run(),
        Command::Report(arguments) => arguments.run(),
        Command::Compare(arguments) => arguments.run(),
        Command::Join(arguments) => arguments.run(),
        Command::Run(arguments) => arguments.run(),
        Command::Plan(arguments) => arguments.run(),
        Command::Synth(arguments) => arguments.run(),
        Command::Export(arguments) => arguments.run(),
        Command::Verify(arguments) => arguments.run(),
        Command::Show(arguments) => arguments.run(),
        Command::Simulate(arguments) => arguments.run(),
        Command::Doctor(arguments) => arguments.run(),
        Command::Compat(tool) => tool.run(),
    }
}

/// A parser for the names of an enumeration, which also lists them when the name is wrong.
fn named<T>(what: &'static str) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: strum::VariantArray + std::fmt::Display + Copy,
{
    move |text| tutti_schedule::parse_name(what, text)
}

/// A parser for the number of ranks to start on this machine.
fn local_ranks() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=tutti_ccl::MAX_RANKS as u64).into()
}

/// A parser for a time in seconds.
fn seconds(text: &str) -> Result<std::time::Duration, String> {
    let time = text.trim().parse().map(std::time::Duration::try_from_secs_f64).ok().and_then(Result::ok);
    time.or(humantime::parse_duration(text).ok())
        .ok_or_else(|| format!("{text:?} is not a time; write it as 3, 0.5 or 20ms"))
}

/// A parser for a number from 1.
fn positive() -> clap::builder::RangedU64ValueParser<usize> {
    (1..).into()
}

//! The `tutti` command. It translates arguments and results; the work is done in the libraries.

mod bench;
mod compat;
mod doctor;
mod export;
mod failure;
mod files;
mod job;
mod launch;
mod pinning;
mod schedules;
mod simulate;
mod synth;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Fast, checked collective communication.
///
/// Exit status: 0 success, 1 a failed or negative result, 2 bad usage or input, 3 out of time.
#[derive(Parser)]
#[command(name = "tutti", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time and check collectives, in Tutti and in MPI
    Bench(bench::Arguments),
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

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Bench(arguments) => arguments.run(),
        Command::Run(arguments) => arguments.run(),
        Command::Plan(arguments) => arguments.run(),
        Command::Synth(arguments) => arguments.run(),
        Command::Export(arguments) => arguments.run(),
        Command::Verify(arguments) => arguments.run(),
        Command::Show(arguments) => arguments.run(),
        Command::Simulate(arguments) => arguments.run(),
        Command::Doctor(arguments) => arguments.run(),
        Command::Compat(tool) => tool.run(),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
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

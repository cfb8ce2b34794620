//! `tutti compat`: other tools' command lines, translated.

mod msccl;
mod stragglar;

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Solve, analyze, compose and ncclize as msccl-tools does
    #[command(subcommand)]
    Msccl(Box<msccl::Command>),
    /// Time an allreduce whose last rank is late, and print StragglAR's CSV
    Stragglar(stragglar::Arguments),
}

impl Tool {
    pub fn run(self) -> Result {
        match self {
            Self::Msccl(command) => command.run(),
            Self::Stragglar(arguments) => arguments.run(),
        }
    }
}

//! `tutti compat`: other tools' command lines, translated.

mod stragglar;

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Time an allreduce whose last rank is late, and print StragglAR's CSV
    Stragglar(stragglar::Arguments),
}

impl Tool {
    pub fn run(self) -> Result {
        match self {
            Self::Stragglar(arguments) => arguments.run(),
        }
    }
}

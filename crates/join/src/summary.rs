//! What a join has done on one rank.

use std::time::{Duration, Instant};

use strum::VariantArray;

/// Where the time goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    /// In the inputs' readers.
    Read,
    /// Hashing rows, and packing them by rank and bucket.
    Partition,
    /// Sending them, and waiting for other ranks.
    Exchange,
    /// Making hash tables.
    Build,
    /// Looking rows up, and making the output's columns.
    Probe,
    /// Writing rows to disk, and reading them back.
    Spill,
    /// In whatever takes the output.
    Write,
}

/// One rank's counts.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Those that it has read, on the left and on the right.
    pub input_rows: [u64; 2],
    /// Those of either side that it has put in a hash table or looked up in one.
    pub joined_rows: u64,
    /// Those that it has given out.
    pub output_rows: u64,
    /// What it has sent to other ranks, after any compression.
    pub sent_bytes: u64,
    /// What it has written to disk.
    pub spilled_bytes: u64,
    /// Whether the build side was sent to all ranks.
    pub is_broadcast: bool,
    /// The keys whose probe rows have stayed where they were.
    pub hot_keys: usize,
    times: [Duration; Phase::VARIANTS.len()],
    current: Option<(Phase, Instant)>,
}

impl Summary {
    /// The time of a phase.
    pub fn time(&self, phase: Phase) -> Duration {
        self.times[phase as usize]
    }

    /// Returns the phase that ends.
    pub(crate) fn enter(&mut self, phase: Phase) -> Phase {
        let now = Instant::now();
        let (last, since) = self.current.replace((phase, now)).unwrap_or((phase, now));
        self.times[last as usize] += now - since;
        last
    }
}

//! What a search ends with.

use tutti_schedule::{Schedule, Verified};

use crate::{Model, Problem, Ratio, Result};

/// A schedule, and what it takes on its topology.
#[derive(Debug, Clone)]
pub struct Solution {
    /// The schedule.
    pub schedule: Verified,
    /// The model that it keeps to.
    pub model: Model,
    /// Chunks in a block.
    pub chunks: usize,
    /// The steps in which data leaves a rank.
    pub steps: usize,
    /// The rounds of all steps.
    pub rounds: usize,
}

impl Solution {
    /// The time for a large block, in units of that block over a link of width 1.
    pub fn rounds_per_chunk(&self) -> Ratio {
        Ratio::new(self.rounds, self.chunks)
    }
}

/// Why no schedule has so few steps and rounds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refutation {
    /// In words.
    pub reason: String,
    /// Whether it holds only with one accumulator, so that the scratch model could do better.
    pub needs_one_accumulator: bool,
}

impl Refutation {
    pub(crate) fn in_any_model(reason: String) -> Self {
        Self { reason, needs_one_accumulator: false }
    }
}

/// The answer for so many chunks, steps and rounds.
#[derive(Debug, Clone)]
pub enum Verdict {
    /// A schedule with at most those steps and rounds.
    Found(Box<Solution>),
    /// There is none.
    Impossible(Refutation),
    /// The search ended first.
    Undecided,
    /// The heuristics have found none, and the formula would be too large to try.
    OutOfReach,
}

impl Problem {
    /// Verifies a schedule, and measures it on the topology.
    pub(crate) fn solution(&self, schedule: Schedule, model: Model) -> Result<Solution> {
        let rounds = self.forward().wiring.rounds(&schedule)?;
        let (chunks, steps) = (schedule.chunks, rounds.iter().filter(|&&rounds| rounds > 0).count());
        let schedule = Schedule { name: format!("synthesized for {}", self.name), ..schedule }.verify()?;
        Ok(Solution { schedule, model, chunks, steps, rounds: rounds.iter().sum() })
    }
}

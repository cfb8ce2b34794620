//! Searches for the best schedule of a collective on a topology: exactly, with a SAT solver, or with
//! heuristics where that is out of reach. docs/synthesis.md has the model.
//!
//! ```
//! use tutti_schedule::{Collective, Kind};
//! use tutti_synth::{Control, Model, Problem};
//!
//! let allreduce = Collective::new(Kind::Allreduce, 5)?;
//! let problem = Problem::new(&"ring:5".parse()?, allreduce, Model::Accumulator)?;
//! let best = problem.least_steps(1, &Control::default())?;
//! assert_eq!((best.solution.steps, best.is_proven()), (3, true));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod bounds;
mod control;
mod draw;
mod exact;
mod heuristic;
mod least_steps;
mod pareto;
mod problem;
mod solution;
mod web;

pub use bounds::Bounds;
pub use control::Control;
pub use least_steps::Best;
pub use pareto::Front;
pub use problem::{Model, Problem};
pub use solution::{Refutation, Solution, Verdict};
pub use tutti_schedule::Error;

/// An exact number of rounds for each chunk.
pub type Ratio = num_rational::Ratio<usize>;

type Result<T> = std::result::Result<T, Error>;

//! Collective algorithms as data.
//!
//! An [`Algorithm`] generates a [`Schedule`] for a [`Collective`]. [`Schedule::verify`] proves it
//! right, and only the resulting [`Verified`] schedule can be lowered to the [`plan`] that an
//! executor runs. The [`cost`] model chooses among algorithms.
//!
//! ```
//! use tutti_schedule::{Algorithm, Collective, Kind};
//!
//! let ring = Algorithm::Ring.generate(Collective::new(Kind::Allreduce, 8)?)?.verify()?;
//! assert_eq!(ring.steps.len(), 14);
//! assert!(ring.same_bits());
//! # Ok::<(), tutti_schedule::Error>(())
//! ```
#![forbid(unsafe_code)]

mod collective;
mod compose;
pub mod cost;
mod custom;
pub mod draw;
mod error;
mod flow;
mod generate;
mod hosts;
mod json;
mod moves;
pub mod msccl;
mod names;
pub mod plan;
mod schedule;
pub mod simulate;
mod sums;
pub mod topology;
mod verify;

pub use collective::{Collective, Kind};
pub use custom::{Multiroot, Part};
pub use error::{Error, Flaw, Rejection};
pub use generate::{Algorithm, Recipe};
pub use hosts::Hosts;
pub use moves::{Move, Slots};
pub use names::{list_ranks, parse_name};
pub use schedule::{Action, Arrival, Schedule, Slot, Step, Transfer};
pub use topology::Topology;
pub use verify::Verified;

/// Sizes past which a schedule is refused.
pub mod limits {
    /// Ranks in a collective.
    pub const RANKS: usize = 1 << 16;
    /// Chunks in a block.
    pub const CHUNKS: usize = 1 << 16;
    /// Steps in a schedule.
    pub const STEPS: usize = 1 << 20;
    /// Transfers in a schedule.
    pub const TRANSFERS: usize = 1 << 24;
    /// Runs of consecutive ranks, over all the different partial sums of a schedule.
    pub const RANK_RUNS: usize = 1 << 27;
    /// Links in a topology, with each direction counted.
    pub const LINKS: usize = 1 << 23;
    /// The width of a link or switch.
    pub const WIDTH: usize = 1 << 16;
    /// Bytes in a schedule file.
    pub const FILE_BYTES: u64 = 2 << 30;
}

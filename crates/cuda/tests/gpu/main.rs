//! Collectives on device memory, against the host's. With no GPU they run on the stand-in, and say so.

mod case;
mod failures;
mod graphs;
#[allow(dead_code, reason = "other crates' tests use the rest")]
#[path = "../../../../tests/support/job.rs"]
mod job;
mod late;
#[path = "../../../../tests/support/random_schedule.rs"]
mod random_schedule;
mod results;
mod rig;
#[path = "../../../../tests/support/skip.rs"]
mod skip;
#[path = "../../../../tests/support/stand_in/mod.rs"]
mod stand_in;

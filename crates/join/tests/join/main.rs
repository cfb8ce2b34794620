//! Joins and shuffles, against a plain reference and against DuckDB.

mod devices;
mod duckdb;
mod gpus;
#[allow(dead_code, reason = "other crates' tests use the rest")]
#[path = "../../../../tests/support/job.rs"]
mod job;
mod joins;
#[path = "../../../../tests/support/peers.rs"]
mod peers;
mod reference;
mod shuffles;
#[path = "../../../../tests/support/skip.rs"]
mod skip;
#[path = "../../../../tests/support/stand_in/mod.rs"]
mod stand_in;
mod tables;

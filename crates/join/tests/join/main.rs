//! Joins and shuffles, against a plain reference and against DuckDB.

mod duckdb;
mod joins;
#[path = "../../../../tests/support/peers.rs"]
mod peers;
mod reference;
mod shuffles;
#[path = "../../../../tests/support/skip.rs"]
mod skip;
mod tables;

//! Tests that need hardware or a library say so when they skip.

use std::io::Write;

/// Reports a skip, or fails if `TUTTI_TEST_REQUIRE` lists what is missing.
pub fn skip(need: &str, why: impl std::fmt::Display) {
    let required = std::env::var("TUTTI_TEST_REQUIRE").unwrap_or_default();
    assert!(!required.split(',').any(|name| name == need), "{need} is required, but {why}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // Written directly, because the test harness hides `eprintln` in a test that passes.
    _ = writeln!(std::io::stderr(), "SKIPPED {test}: it needs {need}, but {why}");
}

//! Runs the package's tests, which are written in Python, on the library that cargo has just built.

#[path = "../../../tests/support/peers.rs"]
mod peers;
#[path = "../../../tests/support/skip.rs"]
mod skip;
#[path = "../../../tests/support/stand_in/mod.rs"]
mod stand_in;

use std::path::Path;
use std::process::Command;

/// Runs pytest on a folder, with the package laid out as pip would install it.
fn pytest(folder: &str) {
    let Some(prefix) = peers::installed("torch", "torch") else { return };
    let (python, own) = (prefix.join("bin/python"), Path::new(env!("CARGO_MANIFEST_DIR")));
    let site = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = std::env::current_exe().unwrap().with_file_name("libtutti_python.so");
    assert!(
        Command::new(&python)
            .arg(own.join("tests/lay_out.py"))
            .args([&library, site.path()])
            .status()
            .unwrap()
            .success()
    );
    let mut command = Command::new(python);
    command.args(["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]).arg(own.join("tests").join(folder));
    command.env("PYTHONPATH", site.path()).env("STAND_IN", stand_in::variables()[0].1);
    assert!(command.status().unwrap().success());
}

#[test]
fn the_package() {
    pytest("package");
}

#[test]
fn the_torch_back_end() {
    pytest("backend");
}

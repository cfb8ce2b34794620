//! Installs the library, and builds and runs C programs against it as a user would.

#[path = "../../../tests/support/skip.rs"]
mod skip;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

fn own(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn output_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

struct Prefix(TempDir);

impl Prefix {
    fn install() -> Self {
        let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let library = std::env::current_exe().unwrap().with_file_name("libtutti.so");
        output_of(Command::new(own("../../scripts/install_c")).args([prefix.path(), &library]));
        Self(prefix)
    }

    fn pkg_config(&self, flags: &[&str]) -> String {
        output_of(
            Command::new("pkg-config")
                .args(flags)
                .arg("tutti")
                .env("PKG_CONFIG_PATH", self.0.path().join("lib/pkgconfig")),
        )
    }

    fn compile(&self, compiler: &str, source: &str) -> PathBuf {
        let (program, mut words) = (self.0.path().join("program"), compiler.split(' '));
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
            .args([&program, &own(source)]);
        output_of(command.args(self.pkg_config(&["--cflags", "--libs"]).split_whitespace()));
        program
    }
}

/// What the ranks of a job print.
fn run_job(program: &Path, ranks: usize) -> String {
    let start = |rank: usize| {
        let mut command = Command::new(program);
        command.env("TUTTI_RANK", rank.to_string()).env("TUTTI_WORLD_SIZE", ranks.to_string());
        output_of(command.env("TUTTI_JOB", program).env("TUTTI_TIMEOUT", "60"))
    };
    std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || start(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn the_header_is_that_of_the_source() {
    let config = cbindgen::Config::from_file(own("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(own("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(own("include/tutti.h"), &generated).unwrap();
    }
    assert!(
        std::fs::read(own("include/tutti.h")).unwrap() == generated,
        "run this test with UPDATE_HEADER=1"
    );
}

#[test]
fn the_example_runs_as_c_and_as_cxx() {
    let prefix = Prefix::install();
    assert_eq!(prefix.pkg_config(&["--modversion"]).trim(), env!("CARGO_PKG_VERSION"));
    for compiler in ["cc -std=c99 -pedantic", "c++ -x c++"] {
        let printed = run_job(&prefix.compile(compiler, "examples/average.c"), 4);
        assert!(printed.contains("rank 3 of 4: the average is 1.5, and rank 2 says hello"), "{printed}");
    }
}

#[test]
fn every_call_is_right_on_the_host() {
    let prefix = Prefix::install();
    let program = prefix.compile("cc", "tests/calls.c");
    for ranks in [1, 2, 5] {
        assert_eq!(run_job(&program, ranks), "passed\n".repeat(ranks));
    }
}

#[test]
fn every_call_is_right_on_a_gpu() {
    match tutti_cuda::device_count()
        .map_err(|error| error.to_string())
        .and(Command::new("nvcc").arg("-V").output().map_err(|error| format!("nvcc: {error}")))
    {
        Ok(_) => _ = output_of(Command::new(own("tests/on_gpu")).arg(Prefix::install().0.path())),
        Err(why) => skip::skip("gpu", why),
    }
}

#[test]
fn ranks_start_and_fail_cleanly() {
    let prefix = Prefix::install();
    assert_eq!(
        output_of(Command::new(prefix.compile("cc", "tests/lives.c")).env("TUTTI_TIMEOUT", "60")),
        "passed\n"
    );
}

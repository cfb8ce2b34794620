//! The other libraries and the test hosts, where they can be had.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::skip::skip;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// The folder of a package in .peers, where `.ci/run` installs them.
pub fn installed(need: &str, package: &str) -> Option<PathBuf> {
    let prefix = root().join(".peers").join(package);
    prefix.exists().then_some(prefix).or_else(|| {
        skip(need, format_args!("{package} is not installed in .peers"));
        None
    })
}

/// The environment of an MPI's user, who may be root and have few cores, on one host.
pub fn mpi_environment(prefix: &Path) -> Vec<(&'static str, String)> {
    let fixed = [
        ("I_MPI_FABRICS", "shm"),
        ("UCX_TLS", "self,sm"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,sm"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ];
    let path = format!("{}/bin:{}", prefix.display(), std::env::var("PATH").unwrap());
    fixed
        .map(|(name, value)| (name, value.to_owned()))
        .into_iter()
        .chain([("PATH", path), ("I_MPI_ROOT", prefix.display().to_string())])
        .collect()
}

/// Hosts in network namespaces of their own, at 10.88.0.1 and on.
pub struct Testnet {
    /// The words that run scripts/testnet for these hosts.
    words: [String; 3],
}

impl Testnet {
    pub fn create(hosts: usize) -> Option<Self> {
        static NETS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("TESTNET=test{}x{}", std::process::id(), NETS.fetch_add(1, Ordering::Relaxed));
        let net = Self { words: ["env".into(), name, root().join("scripts/testnet").display().to_string()] };
        let made = net.command(&["create", &hosts.to_string()]).output().unwrap();
        if !made.status.success() {
            skip("namespaces", String::from_utf8_lossy(&made.stderr).trim());
        }
        made.status.success().then_some(net)
    }

    pub fn words<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        self.words.iter().map(String::as_str).chain(arguments.iter().copied()).collect()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("env");
        command.args(self.words(arguments));
        command
    }
}

impl Drop for Testnet {
    fn drop(&mut self) {
        _ = self.command(&["destroy"]).output();
    }
}

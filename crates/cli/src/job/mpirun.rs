//! Starts ranks through `mpirun`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::failure::{Failure, NEGATIVE, Result};

/// The processes below one that run this program.
fn ranks_below(parent: &str) -> Vec<Pid> {
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    let ranks = |child: &str| match std::fs::read_link(format!("/proc/{child}/exe")).ok() {
        program if program == std::env::current_exe().ok() => {
            child.parse().ok().and_then(Pid::from_raw).into_iter().collect()
        }
        _ => ranks_below(child),
    };
    children.split_whitespace().flat_map(ranks).collect()
}

/// An `mpirun` that is interrupted drops what its ranks still print, so signals go to those on this host instead.
pub fn mpirun(arguments: impl IntoIterator<Item = OsString>) -> Result {
    let (mut signals, mut command) = (Signals::new([SIGINT, SIGTERM])?, Command::new("mpirun"));
    command.args(arguments).env(super::STARTED, "1").stdin(Stdio::null()).process_group(0);
    // SAFETY: the closure only makes a system call, which is allowed between fork and exec.
    let started =
        unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?)) }
            .spawn();
    let mut child = started.map_err(|error| {
        Failure::usage(format!("MPI needs an mpirun on the PATH to start its ranks: {error}"))
    })?;
    let launcher = Pid::from_child(&child);
    std::thread::spawn(move || {
        for _ in signals.forever() {
            let ranks = Some(ranks_below(&launcher.to_string())).filter(|ranks| !ranks.is_empty());
            ranks
                .unwrap_or(vec![launcher])
                .into_iter()
                .for_each(|pid| _ = process::kill_process(pid, Signal::INT));
        }
    });
    match child.wait()?.code() {
        Some(0) => Ok(()),
        code => Err(Failure::silent(code.map_or(NEGATIVE, |code| code as u8))),
    }
}

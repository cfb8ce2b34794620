//! `tutti run`: starts ranks, and stops them all when one fails.
//!
//! Ranks stay in the launcher's process group, so the terminal treats the job as one program.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::failure::{Failure, NEGATIVE, Result, tell};
use crate::pinning;

/// How long ranks get to end by themselves after a failure, and then after being asked to.
const GRACE: Duration = Duration::from_secs(1);
/// How long they get after an interrupt, unless there is a second one.
const GRACE_AFTER_INTERRUPT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: usize,
    /// Do not give each rank its own cores
    #[arg(long)]
    no_pin: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(self) -> Result {
        launch(&Launch {
            ranks: self.ranks,
            pin: !self.no_pin,
            command: &self.command,
            variables: &|_| Vec::new(),
            ranks_explain: false,
        })
    }
}

struct Job {
    /// The process of each rank, until it has ended.
    ranks: Vec<Option<Pid>>,
    /// The job's exit status, once it is being stopped.
    status: Option<u8>,
    /// The next signal for what is left of the job, and when.
    escalation: Option<(Signal, Instant)>,
    /// Whether ranks now end because of a signal that the user knows of.
    signalled: bool,
    ranks_explain: bool,
}

/// As under `nohup`, which a handler would undo for the launcher and its ranks.
pub fn ignores_hangups() -> bool {
    let mut current = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action this only fills in the current one, and zeros are a valid one.
    unsafe {
        libc::sigaction(SIGHUP, std::ptr::null(), current.as_mut_ptr());
        current.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

pub struct Launch<'a> {
    pub ranks: usize,
    pub pin: bool,
    pub command: &'a [OsString],
    /// More for the process with a number, which override the launcher's own.
    pub variables: &'a dyn Fn(usize) -> Vec<(&'static str, String)>,
    /// Whether the ranks say themselves why they exit.
    pub ranks_explain: bool,
}

pub fn launch(launch: &Launch) -> Result {
    let mut signals = SignalsInfo::<WithOrigin>::new(
        [SIGCHLD, SIGINT, SIGTERM].into_iter().chain((!ignores_hangups()).then_some(SIGHUP)),
    )?;
    let (sender, events) = mpsc::channel();
    std::thread::spawn(move || signals.forever().try_for_each(|origin| sender.send(origin)));
    // What a rank leaves behind, as a wrapper script does, comes to this process and can be stopped too.
    process::set_child_subreaper(Some(process::getpid())).map_err(std::io::Error::from)?;

    let mut job = Job {
        ranks: Vec::new(),
        status: None,
        escalation: None,
        signalled: false,
        ranks_explain: launch.ranks_explain,
    };
    job.start(launch).inspect_err(|_| job.signal(Signal::KILL))?;
    while job.reap() {
        let patience =
            job.escalation.map_or(Duration::MAX, |(_, due)| due.saturating_duration_since(Instant::now()));
        match events.recv_timeout(patience) {
            Ok(origin) if origin.signal == SIGCHLD => {}
            Ok(origin) => job.interrupt(origin.signal, origin.cause == Cause::Kernel),
            Err(_) => job.escalate(),
        }
    }
    job.status.map_or(Ok(()), |status| Err(Failure::silent(status)))
}

impl Job {
    fn start(&mut self, &Launch { ranks, pin, command, variables, .. }: &Launch) -> Result {
        let shares = pinning::shares(ranks).filter(|_| pin);
        let (launcher, name) = (process::getpid(), format!("{:032x}", fastrand::u128(..)));
        for rank in 0..ranks {
            let mut program = Command::new(&command[0]);
            program.args(&command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            program.env("TUTTI_RANK", rank.to_string()).env("TUTTI_WORLD_SIZE", ranks.to_string());
            program
                .env("TUTTI_JOB", format!("{launcher}-{name}"))
                .env_remove("TUTTI_ADDR")
                .envs(variables(rank));
            let share = shares.as_ref().map(|shares| shares[rank]);
            let prepare = move || {
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                if process::getppid() != Some(launcher) {
                    return Err(std::io::ErrorKind::BrokenPipe.into());
                }
                Ok(share.map_or(Ok(()), |share| rustix::thread::sched_setaffinity(None, &share))?)
            };
            // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
            let child = unsafe { program.pre_exec(prepare) }.spawn();
            let child = child
                .map_err(|error| Failure::usage(format!("cannot start {}: {error}", command[0].display())))?;
            self.ranks.push(Some(Pid::from_child(&child)));
        }
        Ok(())
    }

    /// Takes note of the processes that have ended, and says whether there is more to wait for.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.ended(pid, status),
                Ok(None) => return self.status.is_some() || self.ranks.iter().any(Option::is_some),
                Err(_) => return false,
            }
        }
    }

    fn ended(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.ranks.iter().position(|&process| process == Some(pid)) else { return };
        self.ranks[rank] = None;
        if self.signalled && self.ranks.iter().all(Option::is_none) {
            self.escalation = Some((Signal::TERM, Instant::now()));
        }
        let (code, how) = match (status.exit_status(), status.terminating_signal()) {
            (Some(0), _) => return,
            (Some(code), _) => (code as u8, format!("exited with status {code}")),
            (None, signal) => {
                let name = signal.and_then(signal_hook::low_level::signal_name);
                (NEGATIVE, format!("was killed by {}", name.unwrap_or("a signal")))
            }
        };
        let is_explained = self.ranks_explain && status.exited();
        if self.status.is_none() {
            (!is_explained).then(|| tell(format_args!("rank {rank} {how}; stopping the job")));
            (self.status, self.escalation) = (Some(code), Some((Signal::TERM, Instant::now() + GRACE)));
        } else if !self.signalled && !is_explained && (self.status != Some(code) || status.signaled()) {
            tell(format_args!("rank {rank} {how}"));
        }
    }

    /// A signal from the terminal has reached the ranks already.
    fn interrupt(&mut self, signal: i32, from_terminal: bool) {
        if std::mem::replace(&mut self.signalled, true) {
            return self.escalation = Some((Signal::KILL, Instant::now() + GRACE));
        }
        if let Some(signal) = Signal::from_named_raw(signal).filter(|_| !from_terminal) {
            self.signal(signal);
        }
        self.status.get_or_insert(128 + signal as u8);
        self.escalation = Some((Signal::TERM, Instant::now() + GRACE_AFTER_INTERRUPT));
    }

    fn escalate(&mut self) {
        if let Some((signal, _)) = self.escalation {
            self.signalled = true;
            self.signal(signal);
            // Orphans appear only when their parent has gone, so a kill is repeated.
            self.escalation = Some((
                Signal::KILL,
                Instant::now() + if signal == Signal::KILL { GRACE / 20 } else { GRACE },
            ));
        }
    }

    /// Signals the ranks, and the orphans that they have left.
    fn signal(&self, signal: Signal) {
        let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        let orphans = children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        for pid in self
            .ranks
            .iter()
            .flatten()
            .copied()
            .chain(orphans.filter(|&pid| !self.ranks.contains(&Some(pid))))
        {
            _ = process::kill_process(pid, signal);
        }
    }
}

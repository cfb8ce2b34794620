//! Says on stderr how far a job is.

use std::io::{self, IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use tutti_bench::{Case, LinkMatrix, Report, Row};

/// A terminal gets one line that is rewritten, and a log a new one this often.
const LOG_EVERY: Duration = Duration::from_secs(3);

pub struct Progress {
    began: Instant,
    logged: Instant,
    is_terminal: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { began: Instant::now(), logged: Instant::now(), is_terminal: stderr().is_terminal() }
    }

    fn show(&self, line: &str) -> io::Result<()> {
        _ = self.is_terminal.then(|| stderr().write_all(format!("\r\x1b[K{line}").as_bytes()));
        Ok(())
    }
}

impl Report for Progress {
    fn progress(&mut self, next: &str, done: usize, total: usize) {
        let of_total = if total == usize::MAX { String::new() } else { format!(" of {total}") };
        let line = format!("[{}{of_total}, {} s] {next}", done + 1, self.began.elapsed().as_secs());
        _ = self.show(&line);
        if !self.is_terminal && self.logged.elapsed() > LOG_EVERY {
            self.logged = Instant::now();
            crate::failure::tell(line);
        }
    }

    fn case(&mut self, _: &Case, _: &[Row]) -> io::Result<()> {
        self.show("")
    }

    fn links(&mut self, _: &LinkMatrix) -> io::Result<()> {
        self.show("")
    }

    fn finish(&mut self, _: bool) -> io::Result<()> {
        self.show("")
    }
}

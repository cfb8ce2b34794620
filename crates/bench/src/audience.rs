//! Who gets the results, and who may stop the run.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Case, Environment, LinkMatrix, Row};

/// Takes the results as they come.
pub trait Report: Send {
    /// Called first.
    fn begin(&mut self, _environment: &Environment) -> io::Result<()> {
        Ok(())
    }

    /// Says what is measured next, and how many of how many steps are done.
    fn progress(&mut self, _next: &str, _done: usize, _total: usize) {}

    /// Takes the contestants' rows for one case.
    fn case(&mut self, _case: &Case, _rows: &[Row]) -> io::Result<()> {
        Ok(())
    }

    /// Takes one contestant's links.
    fn links(&mut self, _matrix: &LinkMatrix) -> io::Result<()> {
        Ok(())
    }

    /// Called last, also after an interrupt or an error.
    fn finish(&mut self, _is_complete: bool) -> io::Result<()> {
        Ok(())
    }
}

/// A process's reports, which rank 0 feeds. Another thread may stop the run.
pub struct Audience {
    reports: Mutex<Vec<Box<dyn Report>>>,
    has_begun: AtomicBool,
    stop: AtomicBool,
}

impl Audience {
    /// The reports are told in this order.
    pub fn new(reports: Vec<Box<dyn Report>>) -> Self {
        Self { reports: Mutex::new(reports), has_begun: false.into(), stop: false.into() }
    }

    /// Makes all ranks stop when the calls under way have ended.
    pub fn interrupt(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_interrupted(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn reports(&self) -> MutexGuard<'_, Vec<Box<dyn Report>>> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One report that fails does not keep the news from the others.
    pub(crate) fn tell(&self, mut news: impl FnMut(&mut dyn Report) -> io::Result<()>) -> io::Result<()> {
        self.reports().iter_mut().map(|report| news(&mut **report)).fold(Ok(()), Result::and)
    }

    pub(crate) fn begin(&self, environment: &Environment) -> io::Result<()> {
        self.reports().iter_mut().try_for_each(|report| report.begin(environment))?;
        self.has_begun.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Ends the reports with what they have. Only the first call counts.
    pub fn finish(&self, is_complete: bool) -> io::Result<()> {
        let mut reports = self.reports();
        let begun = reports.drain(..).filter(|_| self.has_begun.load(Ordering::Relaxed));
        begun.map(|mut report| report.finish(is_complete)).fold(Ok(()), Result::and)
    }
}

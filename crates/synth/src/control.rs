//! When a search ends, and whom it tells how it is doing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Limits and watches a search. By default it has 60 seconds.
#[derive(Clone)]
pub struct Control {
    began: Instant,
    limit: Duration,
    interrupt: Arc<AtomicBool>,
    progress: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Default for Control {
    fn default() -> Self {
        Self::new(Duration::from_secs(60))
    }
}

impl Control {
    /// The time runs from now.
    pub fn new(limit: Duration) -> Self {
        Self { began: Instant::now(), limit, interrupt: Arc::default(), progress: Arc::new(|_| ()) }
    }

    /// Tells `progress` of each thing that is found or proven.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// Setting this ends the search as the time limit does.
    pub fn interrupt(&self) -> Arc<AtomicBool> {
        self.interrupt.clone()
    }

    /// Whether the time is up, or the search has been interrupted.
    pub fn is_over(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed) || self.began.elapsed() >= self.limit
    }

    /// The same with only a share of the time that is left.
    pub(crate) fn share(&self, parts: u32) -> Self {
        Self {
            began: Instant::now(),
            limit: self.limit.saturating_sub(self.began.elapsed()) / parts,
            ..self.clone()
        }
    }

    pub(crate) fn report(&self, news: std::fmt::Arguments) {
        (self.progress)(&news.to_string());
    }
}

impl cadical::Callbacks for Control {
    fn terminate(&mut self) -> bool {
        self.is_over()
    }
}

//! An endpoint that Python's threads take turns with.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak};

use pyo3::prelude::*;
use tutti_ccl::{AbortHandle, Communicator};
use tutti_dynamic::Endpoint;

use crate::errors::{Raise, invalid};
use crate::signals;

static OPEN: Mutex<Vec<Weak<Rank>>> = Mutex::new(Vec::new());

pub struct Rank {
    pub rank: usize,
    pub size: usize,
    pub abort: AbortHandle,
    /// `None` once it is closed.
    endpoint: Mutex<Option<Endpoint>>,
}

/// Python gets a panic as an exception and may go on, so the peers must not be left waiting.
struct AbortOnPanic<'a>(&'a AbortHandle);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort("Tutti has a bug");
        }
    }
}

impl Rank {
    pub fn new(comm: Communicator) -> Arc<Self> {
        let (rank, size, abort) = (comm.rank(), comm.size(), comm.abort_handle());
        let new = Arc::new(Self { rank, size, abort, endpoint: Mutex::new(Some(Endpoint::new(comm))) });
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|rank| rank.strong_count() > 0);
        open.push(Arc::downgrade(&new));
        new
    }

    /// The caller must not hold the GIL.
    #[inline]
    fn lock(&self) -> PyResult<MutexGuard<'_, Option<Endpoint>>> {
        match self.endpoint.try_lock() {
            Ok(endpoint) => Ok(endpoint),
            Err(TryLockError::WouldBlock) if signals::is_in_handler() => {
                Err(invalid("a signal handler cannot use a communicator that is in a call; it can abort it"))
            }
            Err(_) => self.wait_for_turn(),
        }
    }

    #[cold]
    fn wait_for_turn(&self) -> PyResult<MutexGuard<'_, Option<Endpoint>>> {
        while !signals::is_interrupted() {
            match self.endpoint.try_lock() {
                Ok(endpoint) => return Ok(endpoint),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_micros(200)),
            }
        }
        self.abort.abort("it was interrupted");
        Err(invalid("the call was interrupted"))
    }

    /// Runs `work` without the GIL.
    #[inline]
    pub fn with<T: Send, E: Raise>(
        &self,
        py: Python,
        work: impl FnOnce(&Endpoint) -> Result<T, E> + Send,
    ) -> PyResult<T> {
        let _guard = AbortOnPanic(&self.abort);
        signals::waiting(py, || {
            work(self.lock()?.as_ref().ok_or_else(|| invalid("the communicator is closed"))?)
                .map_err(Raise::raise)
        })
    }

    /// Fails the communicator over a wrong argument. Otherwise the peers would pair their call with this rank's next one.
    #[cold]
    pub fn refuse(&self, py: Python, problem: PyErr) -> PyErr {
        let told = tutti_dynamic::Error::invalid(problem.value(py).to_string());
        _ = self.with(py, |endpoint| Ok::<_, PyErr>(endpoint.fail(told)));
        problem
    }

    /// Waits for the non-blocking collectives first.
    pub fn close(&self, py: Python) -> PyResult<()> {
        signals::waiting(py, || {
            self.lock()
                .map(|mut endpoint| drop(endpoint.take().inspect(|open| open.comm().wait_for_background())))
        })
    }
}

/// Lets the ranks leave in good order when the interpreter exits, which may never free them. It waits for nothing.
#[pyfunction]
pub fn close_all(py: Python) {
    let open = std::mem::take(&mut *OPEN.lock().unwrap_or_else(PoisonError::into_inner));
    py.detach(|| {
        for rank in open.iter().rev().filter_map(Weak::upgrade) {
            _ = rank.endpoint.try_lock().map(|mut endpoint| endpoint.take());
        }
    });
}

//! The handle on a non-blocking call.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tutti_dynamic::{Arrived, Pending};

use crate::errors::{self, Raise, seconds};
use crate::signals;

/// A call that goes on in the background, and keeps its arrays alive until it is over.
#[pyclass(frozen, generic, module = "tutti_ccl")]
pub struct Request(Mutex<Pending>);

pub fn arrival(arrived: Option<Arrived>) -> Option<(usize, usize)> {
    arrived.map(|Arrived { source, len }| (source, len))
}

impl Request {
    pub fn new(pending: Pending) -> Self {
        Self(Mutex::new(pending))
    }

    /// `None` while another thread waits for it.
    fn claim(&self) -> Option<MutexGuard<'_, Pending>> {
        match self.0.try_lock() {
            Ok(pending) => Some(pending),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[pymethods]
impl Request {
    /// Whether the call is over, or has failed.
    fn done(&self, py: Python) -> bool {
        py.detach(|| self.claim().is_some_and(|mut pending| pending.is_done()))
    }

    /// Waits for the call, and returns what its blocking form would. After a timeout the call goes on.
    /// For a call on a CUDA stream, `stream` is made to wait for the GPU, by default that of the call.
    #[pyo3(signature = (timeout = None, *, stream = None))]
    fn wait(
        &self,
        py: Python,
        timeout: Option<f64>,
        stream: Option<usize>,
    ) -> PyResult<Option<(usize, usize)>> {
        let (began, limit) = (Instant::now(), timeout.map(seconds).transpose()?);
        signals::waiting(py, || {
            loop {
                if let Some(mut pending) =
                    self.claim().filter(|pending| limit.is_none() || pending.is_ready())
                {
                    // SAFETY: the caller vouches for its streams.
                    return unsafe { pending.wait(stream) }.map(arrival).map_err(Raise::raise);
                }
                if limit.is_some_and(|limit| began.elapsed() >= limit) || signals::is_interrupted() {
                    return Err(errors::timeout(format_args!(
                        "the call has not ended within {:?}",
                        limit.unwrap_or_default()
                    )));
                }
                std::thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
            }
        })
    }
}

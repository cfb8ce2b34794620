//! Making, asking and steering communicators.

use pyo3::prelude::*;
use tutti_ccl::{Algorithm, Kind, LateRanks, Placement, Settings};
use tutti_dynamic::SharedMemory;

use crate::calls::{Calls, Checked};
use crate::errors::{Raise, invalid, named, seconds};
use crate::rank::Rank;
use crate::schedule::Schedule;
use crate::signals::waiting;
use crate::store::Store;

/// One rank's handle on a group of ranks, which all make the same collective calls in the same order.
#[pyclass(frozen, extends = Calls, module = "tutti_ccl")]
pub struct Communicator(pub std::sync::Arc<Rank>);

/// Bytes that peers use without a copy.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Memory(SharedMemory);

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }
}

fn settings(timeout: Option<f64>) -> PyResult<Settings> {
    let settings = Settings::from_env().map_err(Raise::raise)?;
    match timeout.map(seconds).transpose()? {
        Some(timeout) if timeout.is_zero() => Err(invalid("the timeout must be more than 0")),
        Some(timeout) => Ok(settings.with_timeout(timeout)),
        None => Ok(settings),
    }
}

fn wrap(py: Python, comm: tutti_ccl::Communicator) -> PyResult<Py<Communicator>> {
    let rank = Rank::new(comm);
    Py::new(py, PyClassInitializer::from(Calls::new(rank.clone())).add_subclass(Communicator(rank)))
}

impl Communicator {
    fn ask<T: Send>(
        &self,
        py: Python,
        question: impl FnOnce(&tutti_ccl::Communicator) -> tutti_ccl::Result<T> + Send,
    ) -> PyResult<T> {
        self.0.with(py, |endpoint| question(endpoint.comm()))
    }
}

#[pymethods]
impl Communicator {
    /// Joins the job that `tutti run`, `mpirun`, `srun` or `torchrun` started. Without a launcher, it has one rank.
    #[staticmethod]
    #[pyo3(signature = (*, timeout = None))]
    fn world(py: Python, timeout: Option<f64>) -> PyResult<Py<Self>> {
        let settings = settings(timeout)?;
        wrap(py, waiting(py, || tutti_ccl::Communicator::world_with(&settings))?)
    }

    /// Joins processes that you have started: on this host by a job's name, at rank 0's `host:port`, or through a store like PyTorch's.
    #[staticmethod]
    #[pyo3(signature = (rank, size, *, name = None, address = None, store = None, timeout = None))]
    fn join(
        py: Python,
        rank: usize,
        size: usize,
        name: Option<&str>,
        address: Option<&str>,
        store: Option<Py<PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Py<Self>> {
        let (settings, store) = (settings(timeout)?, store.map(Store));
        let join = || match (name, address, &store) {
            (Some(name), None, None) => {
                tutti_ccl::Communicator::join(&Placement::new(rank, size, name), &settings)
            }
            (None, Some(address), None) => {
                tutti_ccl::Communicator::join(&Placement::at(rank, size, address)?, &settings)
            }
            (None, None, Some(store)) => tutti_ccl::Communicator::join_through(store, rank, size, &settings),
            _ => Err(tutti_ccl::Error::Invalid("give one of name, address and store".into())),
        };
        wrap(py, waiting(py, join)?)
    }

    /// Makes a job whose ranks are threads: one communicator for each, in rank order.
    #[staticmethod]
    #[pyo3(signature = (size, *, timeout = None))]
    fn threads(py: Python, size: usize, timeout: Option<f64>) -> PyResult<Vec<Py<Self>>> {
        let comms = tutti_ccl::Communicator::threads(size, &settings(timeout)?).map_err(Raise::raise)?;
        comms.into_iter().map(|comm| wrap(py, comm)).collect()
    }

    /// Divides the ranks into groups, one for each color, ordered by key and then by rank.
    #[pyo3(signature = (color, key = None), text_signature = "($self, color, key=0)")]
    fn split(&self, py: Python, color: &Bound<PyAny>, key: Option<&Bound<PyAny>>) -> PyResult<Py<Self>> {
        let number =
            |given: &Bound<PyAny>| given.extract::<usize>().map_err(|problem| self.0.refuse(py, problem));
        let (color, key) = (number(color)?, key.map_or(Ok(0), number)?);
        wrap(py, self.ask(py, |comm| comm.split(color, key))?)
    }

    /// This rank's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.0.size
    }

    /// This rank's number among those of its host.
    #[getter]
    fn local_rank(&self, py: Python) -> PyResult<usize> {
        self.ask(py, |comm| Ok(comm.local_rank()))
    }

    /// The transport between the hosts, or `shm` if there is one.
    #[getter]
    fn transport(&self, py: Python) -> PyResult<String> {
        self.ask(py, |comm| Ok(comm.transport().0.to_string()))
    }

    /// The algorithm of the last collective on the host, and how its data moved.
    #[getter]
    fn last_route(&self, py: Python) -> PyResult<Option<(String, &'static str)>> {
        self.ask(py, |comm| Ok(comm.last_route().map(|route| (route.algorithm, route.transfer))))
    }

    /// A send and a receive at the same time. The result is the source and the number of elements received.
    #[pyo3(signature = (data, to, buffer, source, tag = None), text_signature = "($self, data, to, buffer, source, tag=0)")]
    fn sendrecv(
        this: PyRef<Self>,
        data: &Bound<PyAny>,
        to: Checked<usize>,
        buffer: &Bound<PyAny>,
        source: Checked<usize>,
        tag: Option<Checked<u32>>,
    ) -> PyResult<Option<(usize, usize)>> {
        this.as_super().exchange([data, buffer], [to, source], tag)
    }

    /// Runs later calls of one collective with this algorithm, or with the cost model's choice.
    fn use_algorithm(&self, py: Python, collective: &str, algorithm: Option<&str>) -> PyResult<()> {
        let kind: Kind = named("collective", collective)?;
        let algorithm = algorithm.map(|name| named::<Algorithm>("algorithm", name)).transpose()?;
        self.ask(py, |comm| comm.use_algorithm(kind, algorithm))
    }

    /// Runs later calls of the schedule's collective with that schedule.
    fn use_schedule(&self, py: Python, schedule: &Schedule) -> PyResult<()> {
        self.ask(py, |comm| comm.use_schedule(schedule.verified.clone()))
    }

    /// Names the ranks that will come late to allreduces. With `None`, each call finds out. With none, all just wait.
    fn expect_late(&self, py: Python, ranks: Option<Vec<usize>>) -> PyResult<()> {
        let late = ranks.map_or(LateRanks::Detect, |ranks| {
            if ranks.is_empty() { LateRanks::Ignore } else { LateRanks::Known(ranks) }
        });
        self.ask(py, |comm| comm.expect_late(late))
    }

    /// For each rank, how often it came last and how many seconds the others waited for it. It is a collective call.
    fn lateness(&self, py: Python) -> PyResult<Vec<(u64, f64)>> {
        let ranks = self.ask(py, tutti_ccl::Communicator::lateness)?;
        Ok(ranks.iter().map(|rank| (rank.times_last, rank.others_waited.as_secs_f64())).collect())
    }

    /// Raises the communicator's error, if any of its ranks has failed.
    fn check(&self, py: Python) -> PyResult<()> {
        self.0.with(py, tutti_dynamic::Endpoint::check)
    }

    /// Fails the communicator on all ranks. Any thread may call it at any time.
    fn abort(&self, reason: &str) {
        self.0.abort.abort(reason);
    }

    /// Waits for this rank's non-blocking collectives, and leaves.
    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python,
        _kind: &Bound<PyAny>,
        error: Option<&Bound<PyAny>>,
        _traceback: &Bound<PyAny>,
    ) -> PyResult<()> {
        if let Some(error) = error {
            self.abort(&error.repr()?.to_cow()?);
        }
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<tutti_ccl.Communicator: rank {} of {}>", self.0.rank, self.0.size)
    }

    fn _alloc(&self, py: Python, bytes: usize, device: Option<usize>) -> PyResult<Memory> {
        self.0.with(py, |endpoint| endpoint.alloc(bytes, device)).map(Memory)
    }
}

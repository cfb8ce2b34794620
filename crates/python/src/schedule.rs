//! Making, searching for and verifying schedules.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;
use tutti_ccl::schedule::{self, Algorithm, Collective, Topology, Verified};
use tutti_synth::{Control, Model, Problem, Solution, Verdict};

use crate::errors::{Raise, invalid, named, no_schedule, seconds, timeout};
use crate::signals;

/// A schedule that the verifier has proven right.
#[pyclass(frozen, module = "tutti_ccl")]
pub struct Schedule {
    pub verified: Arc<Verified>,
    /// Its steps; for a synthesized one, those in which data leaves a rank.
    #[pyo3(get)]
    steps: usize,
    /// For a synthesized one, the rounds that it takes on its topology.
    #[pyo3(get)]
    rounds: Option<usize>,
    /// Whether the search has proven that none has fewer steps.
    #[pyo3(get)]
    has_fewest_steps: bool,
}

impl From<Verified> for Schedule {
    fn from(verified: Verified) -> Self {
        Self { steps: verified.steps.len(), verified: verified.into(), rounds: None, has_fewest_steps: false }
    }
}

impl From<Solution> for Schedule {
    fn from(Solution { schedule, steps, rounds, .. }: Solution) -> Self {
        Self { steps, rounds: Some(rounds), ..schedule.into() }
    }
}

#[pymethods]
impl Schedule {
    #[getter]
    fn name(&self) -> &str {
        &self.verified.name
    }

    #[getter]
    fn collective(&self) -> String {
        self.verified.collective.kind().to_string()
    }

    #[getter]
    fn ranks(&self) -> usize {
        self.verified.collective.ranks()
    }

    /// The chunks in a block.
    #[getter]
    fn chunks(&self) -> usize {
        self.verified.chunks
    }

    /// Whether all ranks sum in the same order.
    #[getter]
    fn same_bits(&self) -> bool {
        self.verified.same_bits()
    }

    fn to_json(&self) -> String {
        self.verified.to_json()
    }

    fn to_msccl_xml(&self) -> PyResult<String> {
        self.verified.to_msccl_xml(Default::default()).map_err(Raise::raise)
    }

    fn to_svg(&self) -> PyResult<String> {
        self.verified.to_svg().map_err(Raise::raise)
    }

    fn __repr__(&self) -> String {
        format!(
            "<tutti_ccl.Schedule: {} {}, {} steps>",
            self.verified.name, self.verified.collective, self.steps
        )
    }
}

/// Generates the schedule of a built-in algorithm.
#[pyfunction]
#[pyo3(signature = (collective, ranks, algorithm, *, root = 0))]
pub fn plan(py: Python, collective: &str, ranks: usize, algorithm: &str, root: usize) -> PyResult<Schedule> {
    let (kind, algorithm) = (named("collective", collective)?, named::<Algorithm>("algorithm", algorithm)?);
    signals::waiting(py, || algorithm.generate(Collective::rooted(kind, ranks, root)?)?.verify())
        .map(Schedule::from)
}

/// Proves the text of a schedule right, or says where it is wrong. It may be Tutti's JSON, msccl's, or MSCCL XML.
#[pyfunction]
pub fn verify(py: Python, text: &str) -> PyResult<Schedule> {
    signals::waiting(py, || schedule::Schedule::from_text(text)?.verify()).map(Schedule::from)
}

/// A collective and a topology are each a name, or the text of a file.
fn problem(collective: &str, topology: &str, root: usize, scratch: bool) -> PyResult<Problem> {
    let is_a_name = |text: &str| !text.contains(['\n', '{']);
    let topology = match is_a_name(topology) {
        true => topology.parse().map_err(invalid)?,
        false => Topology::from_text("topology", topology).map_err(Raise::raise)?,
    };
    let collective = match is_a_name(collective) {
        true => Collective::rooted(named("collective", collective)?, topology.nodes(), root),
        false => Collective::from_json(collective),
    };
    let model = if scratch { Model::Scratch } else { Model::Accumulator };
    collective.and_then(|collective| Problem::new(&topology, collective, model)).map_err(Raise::raise)
}

/// Searches on another thread, so that this one can run signal handlers.
fn search<T: Send>(
    py: Python,
    time_limit: f64,
    work: impl FnOnce(&Control) -> Result<T, schedule::Error> + Send,
) -> PyResult<T> {
    let control = &Control::new(seconds(time_limit)?);
    signals::waiting(py, || {
        std::thread::scope(|scope| {
            let (alive, ended) = channel::<()>();
            let searcher = scope.spawn(move || (work(control), alive).0);
            while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                control.interrupt().fetch_or(signals::is_interrupted(), Ordering::Relaxed);
            }
            searcher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// Searches for the schedule with the fewest steps on a topology, or for one with at most so many steps and rounds.
#[pyfunction]
#[pyo3(signature = (collective, topology, *, root = 0, chunks = None, steps = None, rounds = None, heuristic = None, scratch = false, time_limit = 60.0))]
#[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
pub fn synthesize(
    py: Python,
    collective: &str,
    topology: &str,
    root: usize,
    chunks: Option<usize>,
    steps: Option<usize>,
    rounds: Option<usize>,
    heuristic: Option<bool>,
    scratch: bool,
    time_limit: f64,
) -> PyResult<Schedule> {
    let problem = problem(collective, topology, root, scratch)?;
    match (steps, rounds, heuristic.unwrap_or(steps.is_none() && !problem.suits_exact_search())) {
        (None, None, true) => {
            search(py, time_limit, |control| problem.heuristic(chunks, control)).map(Schedule::from)
        }
        (None, None, false) => {
            search(py, time_limit, |control| problem.least_steps(chunks.unwrap_or(1), control))
                .map(|best| Schedule { has_fewest_steps: best.is_proven(), ..best.solution.into() })
        }
        (Some(steps), _, false) => {
            match search(py, time_limit, |control| {
                problem.instance(chunks.unwrap_or(1), steps, rounds.unwrap_or(steps), control)
            })? {
                Verdict::Found(solution) => Ok((*solution).into()),
                Verdict::Impossible(refutation) => {
                    Err(no_schedule(format_args!("there is no such schedule: {}", refutation.reason)))
                }
                Verdict::Undecided | Verdict::OutOfReach => {
                    Err(timeout("the search ended before it could tell"))
                }
            }
        }
        _ => Err(invalid("rounds needs steps, and neither goes with heuristic")),
    }
}

/// The schedules that trade steps against rounds for each chunk, and whether that list is proven complete.
#[pyfunction]
#[pyo3(signature = (collective, topology, *, root = 0, max_chunks = 6, scratch = false, time_limit = 60.0))]
pub fn pareto_front(
    py: Python,
    collective: &str,
    topology: &str,
    root: usize,
    max_chunks: usize,
    scratch: bool,
    time_limit: f64,
) -> PyResult<(Vec<Schedule>, bool)> {
    let problem = problem(collective, topology, root, scratch)?;
    let front = search(py, time_limit, |control| problem.pareto(max_chunks, control))?;
    Ok((front.points.into_iter().map(Schedule::from).collect(), front.is_complete))
}

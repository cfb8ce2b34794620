//! Joins and shuffles, on tables that come and go through Arrow's C stream interface.

use std::ffi::CStr;
use std::path::PathBuf;

use arrow_array::RecordBatchIterator;
use arrow_array::RecordBatchReader;
use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tutti_join::{Batches, Options};

use crate::communicator::Communicator;
use crate::errors::{invalid, named};

const CAPSULE: &CStr = c"arrow_array_stream";

/// A rank's share of a result, for any library that reads Arrow streams.
#[pyclass(frozen, module = "tutti_ccl")]
pub struct Table(Batches);

#[pymethods]
impl Table {
    /// The interface lets a producer ignore the requested schema.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let reader =
            RecordBatchIterator::new(self.0.batches.clone().into_iter().map(Ok), self.0.schema.clone());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), CAPSULE)
    }

    fn __len__(&self) -> usize {
        self.0.rows()
    }
}

/// A table that is yet to be read, and its rows if it tells them.
struct Input(RecordBatchStreamReader, Option<u64>);

impl Input {
    fn open(table: &Bound<PyAny>) -> PyResult<Self> {
        let Some(export) = table.getattr_opt("__arrow_c_stream__")? else {
            let name = table.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected a table with __arrow_c_stream__, not {name}"
            )));
        };
        let capsule = export.call0()?.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule of this name holds a stream. It is moved out, and a released one is left there.
        let reader = unsafe {
            RecordBatchStreamReader::from_raw(capsule.pointer_checked(Some(CAPSULE))?.cast().as_ptr())
        };
        Ok(Self(reader.map_err(invalid)?, table.len().ok().map(|rows| rows as u64)))
    }

    fn table(self) -> tutti_join::Table<'static> {
        tutti_join::Table::new(self.0, self.1)
    }
}

/// Runs a call on the arguments that `prepare` makes, whose failure the other ranks are told of.
fn run<A: Send>(
    comm: &Bound<Communicator>,
    prepare: impl FnOnce() -> PyResult<A>,
    call: impl FnOnce(&tutti_ccl::Communicator, A) -> tutti_join::Result<Batches> + Send,
) -> PyResult<Table> {
    let (py, rank) = (comm.py(), &comm.get().0);
    let arguments = prepare().map_err(|problem| rank.refuse(py, problem))?;
    rank.with(py, |endpoint| call(endpoint.comm(), arguments)).map(Table)
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Terms {
    on: Vec<[String; 2]>,
    how: String,
    device: String,
    nulls_equal: bool,
    memory_limit: Option<usize>,
    spill_folder: Option<PathBuf>,
}

#[pyfunction]
pub fn join(
    comm: &Bound<Communicator>,
    left: &Bound<PyAny>,
    right: &Bound<PyAny>,
    terms: &Bound<PyAny>,
) -> PyResult<Table> {
    let prepare = || {
        let Terms { on, how, device, nulls_equal, memory_limit, spill_folder } = terms.extract()?;
        let device = named("device", &device)?;
        let defaults = Options::on::<String>([], named("kind of join", &how)?);
        Ok((
            Input::open(left)?,
            Input::open(right)?,
            Options { on, device, nulls_equal, memory_limit, spill_folder, ..defaults },
        ))
    };
    run(comm, prepare, |comm, (left, right, options)| {
        tutti_join::join(comm, left.table(), right.table(), &options)
    })
}

#[pyfunction]
pub fn shuffle_on(comm: &Bound<Communicator>, table: &Bound<PyAny>, keys: Vec<String>) -> PyResult<Table> {
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    run(comm, || Input::open(table), |comm, table| tutti_join::shuffle_on(comm, table.table(), &keys))
}

#[pyfunction]
pub fn distribute(comm: &Bound<Communicator>, whole: Option<&Bound<PyAny>>) -> PyResult<Table> {
    let read = |whole| {
        let Input(reader, _) = Input::open(whole)?;
        Ok(Batches { schema: reader.schema(), batches: reader.collect::<Result<_, _>>().map_err(invalid)? })
    };
    run(comm, || whole.map(read).transpose(), tutti_join::distribute)
}

#[pyfunction]
pub fn collect(comm: &Bound<Communicator>, share: &Bound<PyAny>, root: usize) -> PyResult<Table> {
    run(comm, || Input::open(share), |comm, share| tutti_join::collect(comm, share.table(), root))
}

//! `tutti_ccl._native`. It translates Python's objects and errors; `python/tutti_ccl/_native.pyi` describes it.

mod array;
mod calls;
mod communicator;
mod errors;
mod join;
mod rank;
mod request;
mod schedule;
mod signals;
mod store;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `tutti` command.
#[pyfunction]
fn main(py: Python, program: Vec<OsString>, words: Vec<OsString>) -> u8 {
    py.detach(|| tutti_command::main(program, words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    tutti_ccl::set_interrupt_check(signals::is_interrupted);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<calls::Calls>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<communicator::Memory>()?;
    module.add_class::<join::Table>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<schedule::Schedule>()?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(rank::close_all, module)?)?;
    module.add_function(wrap_pyfunction!(join::join, module)?)?;
    module.add_function(wrap_pyfunction!(join::shuffle_on, module)?)?;
    module.add_function(wrap_pyfunction!(join::distribute, module)?)?;
    module.add_function(wrap_pyfunction!(join::collect, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::plan, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::verify, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::synthesize, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::pareto_front, module)?)
}

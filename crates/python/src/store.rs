//! A store with the methods of PyTorch's, for starting a job.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tutti_ccl::{Error, Result};

pub struct Store(pub Py<PyAny>);

impl Store {
    fn ask<T>(&self, question: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| question(self.0.bind(py))).map_err(|raised| {
            // The caller gets it as it is, be it the store's own or a signal handler's.
            crate::signals::keep_for_the_wait(raised);
            Error::Interrupted
        })
    }
}

impl tutti_ccl::Store for Store {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    fn take(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.ask(|store| {
            if !store.call_method1("check", (vec![key],))?.is_truthy()? {
                return Ok(None);
            }
            let value = store.call_method1("get", (key,))?.extract()?;
            store.call_method1("delete_key", (key,)).map(|_| Some(value))
        })
    }
}

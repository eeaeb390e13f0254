//! The `threads` argument.

use kvpack::Job;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{Borrowed, IntoPyObjectExt};

use crate::error::{Refusal, Result, refuse, repr};
use crate::ids;

#[derive(Clone, Copy)]
pub enum Threads {
    UpTo(usize),
    OpenMp,
}

impl Threads {
    pub const ONE: Self = Self::UpTo(1);

    pub fn run(self, job: Job<'_>) {
        match self {
            Self::UpTo(threads) => job.run_on_threads(threads),
            #[cfg(target_os = "linux")]
            Self::OpenMp => crate::openmp::run(job),
            #[cfg(not(target_os = "linux"))]
            Self::OpenMp => job.run(),
        }
    }
}

impl<'py> IntoPyObject<'py> for Threads {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::UpTo(threads) => threads.into_bound_py_any(py),
            Self::OpenMp => "openmp".into_bound_py_any(py),
        }
    }
}

impl FromPyObject<'_, '_> for Threads {
    type Error = Refusal;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
        match object.cast::<PyString>() {
            Ok(name) if *name == "openmp" => Ok(Self::OpenMp),
            Ok(_) => refuse!(Value, "threads is {}: expected a count or \"openmp\"", repr(&object)?),
            Err(_) => match ids::count("threads", &object)? {
                0 => refuse!(Value, "threads is 0: it must be at least 1"),
                threads => Ok(Self::UpTo(threads)),
            },
        }
    }
}

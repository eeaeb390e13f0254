//! The types of torch and NumPy, if the caller has imported them.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

pub static TENSOR: LoadedType = LoadedType::new("torch", "Tensor");
pub static ARRAY: LoadedType = LoadedType::new("numpy", "ndarray");

/// A type from a module that kvpack never imports itself.
pub struct LoadedType {
    module: &'static str,
    name: &'static str,
    found: PyOnceLock<Py<PyType>>,
}

impl LoadedType {
    const fn new(module: &'static str, name: &'static str) -> Self {
        Self { module, name, found: PyOnceLock::new() }
    }

    /// Whether the object has exactly this type. It is false until [`includes`](Self::includes) has found that.
    pub fn is_type_of(&self, object: &Bound<'_, PyAny>) -> bool {
        self.found.get(object.py()).is_some_and(|found| found.as_ptr() == object.get_type_ptr().cast())
    }

    pub fn includes(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        if self.is_type_of(object) {
            return Ok(true);
        }
        if self.found.get(py).is_none()
            && let Some(module) = MODULES.import(py, "sys", "modules")?.get_item(self.module)?
            && let Some(Ok(found)) = module.getattr_opt(self.name)?.map(Bound::cast_into::<PyType>)
        {
            self.found.get_or_init(py, || found.unbind());
        }
        self.found.get(py).map_or(Ok(false), |found| object.get_type().is_subclass(found.bind(py)))
    }
}

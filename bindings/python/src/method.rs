//! Calling an extension's methods without looking them up each time, which takes as long as they do.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyString, PyType};

/// A method that takes no arguments.
pub struct Method {
    name: &'static str,
    interned: PyOnceLock<Py<PyString>>,
    /// The type that it was first expected of, and what that type does if it is written in C.
    usual: PyOnceLock<(Py<PyType>, Option<ffi::PyCFunction>)>,
}

impl Method {
    pub const fn new(name: &'static str) -> Self {
        Self { name, interned: PyOnceLock::new(), usual: PyOnceLock::new() }
    }

    /// `is_usual` says that the object's type is the one worth remembering. Any other is asked by name.
    pub fn call<'py>(&self, object: &Bound<'py, PyAny>, is_usual: bool) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        if is_usual
            && let (class, Some(function)) = self.usual.get_or_try_init(py, || self.find(object))?
            && class.as_ptr() == object.get_type_ptr().cast()
        {
            // SAFETY: Python bound this function to an object of the same type, and calls it in just this way.
            return unsafe {
                Bound::from_owned_ptr_or_err(py, function(object.as_ptr(), std::ptr::null_mut()))
            };
        }
        object.call_method0(self.interned.get_or_init(py, || PyString::intern(py, self.name).unbind()))
    }

    #[cold]
    fn find(&self, object: &Bound<'_, PyAny>) -> PyResult<(Py<PyType>, Option<ffi::PyCFunction>)> {
        let bound = object.getattr(self.name)?;
        // SAFETY: the accessors are used only on a live function that is written in C.
        let function = unsafe {
            let is_simple = bound.is_exact_instance_of::<PyCFunction>()
                && ffi::PyCFunction_GetFlags(bound.as_ptr()) == ffi::METH_NOARGS
                && ffi::PyCFunction_GetSelf(bound.as_ptr()) == object.as_ptr();
            if is_simple { ffi::PyCFunction_GetFunction(bound.as_ptr()) } else { None }
        };
        Ok((object.get_type().unbind(), function))
    }
}

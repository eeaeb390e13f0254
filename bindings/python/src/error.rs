//! Refusals, as Python's exceptions.

use std::fmt::Display;

use kvpack::{Error, ErrorKind};
use pyo3::exceptions::{
    PyAssertionError, PyAttributeError, PyBufferError, PyIndexError, PyMemoryError, PyNotImplementedError,
    PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Refusal>;

/// An exception whose message can still be told which argument it is about.
#[derive(Debug)]
pub enum Refusal {
    Type(String),
    Value(String),
    Index(String),
    Memory(String),
    /// A `ValueError`, caused by another library's refusal.
    Caused(String, PyErr),
    /// Raised by other code, and passed on as it is.
    Python(PyErr),
}

/// Returns a [`Refusal`] of this kind, with a formatted message.
macro_rules! refuse {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::error::Refusal::$kind(format!($($message)*)).into())
    };
}
pub(crate) use refuse;

impl Refusal {
    pub fn about(mut self, subject: impl Display) -> Self {
        if let Self::Type(message)
        | Self::Value(message)
        | Self::Index(message)
        | Self::Memory(message)
        | Self::Caused(message, _) = &mut self
        {
            *message = format!("{subject}: {message}");
        }
        self
    }

    /// Names the layer, where there is more than one.
    pub fn in_layer(self, layer: usize, layers: usize) -> Self {
        if layers > 1 { self.about(format_args!("layer {layer}")) } else { self }
    }

    /// The library's error, in the words that `message` finds for it.
    pub fn worded(error: &Error, message: fn(&Error) -> String) -> Self {
        let kind = match error.kind() {
            ErrorKind::OutOfRange | ErrorKind::HeadRange => Self::Index,
            ErrorKind::Cast => Self::Type,
            ErrorKind::Memory => Self::Memory,
            _ => Self::Value,
        };
        kind(message(error))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::worded(&error, crate::message::of)
    }
}

impl From<PyErr> for Refusal {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Refusal> for PyErr {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Type(message) => PyTypeError::new_err(message),
            Refusal::Value(message) => PyValueError::new_err(message),
            Refusal::Index(message) => PyIndexError::new_err(message),
            Refusal::Memory(message) => PyMemoryError::new_err(message),
            Refusal::Caused(message, cause) => {
                let error = PyValueError::new_err(message);
                Python::attach(|py| error.set_cause(py, Some(cause)));
                error
            }
            Refusal::Python(error) => error,
        }
    }
}

/// Whether this is how a library says no. Only then may it be reworded, or another way be tried.
///
/// An interrupt, a lack of memory, a timeout or a class of the caller's own must reach the caller as it is.
pub fn is_refusal(py: Python<'_>, error: &PyErr) -> bool {
    let refusals = [
        py.get_type::<PyAssertionError>(),
        py.get_type::<PyAttributeError>(),
        py.get_type::<PyBufferError>(),
        py.get_type::<PyIndexError>(),
        py.get_type::<PyNotImplementedError>(),
        py.get_type::<PyOverflowError>(),
        py.get_type::<PyRuntimeError>(),
        py.get_type::<PyTypeError>(),
        py.get_type::<PyValueError>(),
    ];
    refusals.iter().any(|refusal| error.get_type(py).is(refusal))
}

/// Whether it is a refusal by the interpreter or an extension. One from Python code has a traceback.
pub fn is_native_refusal(py: Python<'_>, error: &PyErr) -> bool {
    is_refusal(py, error) && error.traceback(py).is_none()
}

/// `str(object)`. Formatting an object with `{}` or `{:?}` would swallow what it raises, even an interrupt.
pub fn text(object: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(object.str()?.to_string_lossy().into_owned())
}

/// `repr(object)`, as with [`text`].
pub fn repr(object: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(object.repr()?.to_string_lossy().into_owned())
}

/// The name of an object's type, for a message.
pub fn type_name(object: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(object.get_type().name()?.to_string_lossy().into_owned())
}

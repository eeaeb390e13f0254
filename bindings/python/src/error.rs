//! Refusals, as Python's exceptions and in Python's words.

use std::fmt::Display;

use kvpack::{DType, Error, ErrorKind};
use pyo3::exceptions::{
    PyAssertionError, PyAttributeError, PyBufferError, PyIndexError, PyMemoryError, PyNotImplementedError,
    PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

use crate::dtype::{is_bits, name, python_name};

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
        Self::worded(&error, message)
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

/// The library's error in Python's words: its keywords, and the dtypes of torch and NumPy.
fn message(error: &Error) -> String {
    let remedy = match *error {
        Error::InvalidCast { from, to, rule, .. } => return invalid_cast(from, to, rule),
        Error::LayoutElement { layout, dtype, sizes, .. } => {
            return format!("the {layout} layout cannot hold {}: it takes elements of {sizes}", name(dtype));
        }
        Error::InvalidModelType { model, .. } => {
            return format!("model_dtype is {}: a model computes in {WIDE}", name(model));
        }
        Error::NotPlainAndPacked { layout, .. } => {
            return format!("pack and unpack take a packed layout, such as \"vec\", not layout=\"{layout}\"");
        }
        Error::BlockCountMismatch { sources, unit, destinations, expected, .. } => {
            let advice =
                if unit == "blocks" { " (give num_tokens if the last block is partial)" } else { "" };
            return format!(
                "{sources} source {unit} fill {expected} destination blocks, but {destinations} are listed in \
                 destination_blocks{advice}"
            );
        }
        Error::HeadCountMismatch { from, to, .. } => {
            return format!(
                "the source has {from} heads but the destination has {to}: choose which to move with {HEADS}"
            );
        }
        Error::HeadsOutOfRange { .. } => &format!("choose them with {HEADS}"),
        Error::InvalidScale { half, .. } => {
            &format!("see {half}_scale in cast=kvpack.Quantize(...), Dequantize(...) or Rescale(...)")
        }
        Error::InvalidRotary { .. } => "see rotary_dim",
        Error::BlockOutOfRange { side, block, .. } if block.cast_signed() < 0 => {
            let list = if side == "destination" { "destination_blocks" } else { "blocks" };
            return format!("{list}: {error}; see num_tokens and null_block");
        }
        Error::NotInPlace { .. } => "the source and the destination start at the same address",
        Error::SlotCountMismatch { .. } => "see source_slots and slots",
        Error::DuplicateDestination { .. } => "see destination_blocks",
        Error::UnmappedBlocks { .. } => "give destination_blocks",
        Error::TooManyTokens { .. } => "see num_tokens, or the length of slots",
        Error::AmbiguousTokens { .. } => {
            "if it is a null block, give null_block; otherwise list each block once, or leave num_tokens out"
        }
        Error::TokensWithSkippedSlots { .. } => "see num_tokens and source_slots",
        Error::AmbiguousNullBlock { .. } | Error::NullBlockWithSlots { .. } => {
            "give null_block=(source's, destination's), with None for none"
        }
        Error::TokensWithSlots { .. } => "give slots or num_tokens, not both",
        Error::BackendUnavailable { .. } => "see kvpack.backends()",
        Error::Overflow { what, .. } => {
            return format!("{what} overflows: it must be at most sys.maxsize bytes");
        }
        _ => return error.to_string(),
    };
    format!("{error}; {remedy}")
}

/// Why `reshape_and_cache` has no plan. It has none of the keywords that [`message`] advises.
pub fn message_of_reshape_and_cache(error: &Error) -> String {
    match *error {
        Error::InvalidCast { from, to, .. } => format!(
            "cannot convert {from} to {to} ({} to {}): key and value must have the caches' dtype or, with an fp8 \
             kv_cache_dtype, be {WIDE}",
            python_name(from),
            python_name(to)
        ),
        Error::InvalidScale { half, .. } => format!("{error}; see {}_scale", &half[..1]),
        Error::HeadCountMismatch { from, to, .. } => {
            format!("key and value have {from} heads but the caches have {to}")
        }
        _ => message(error),
    }
}

const WIDE: &str = "float16, bfloat16 or float32";
const HEADS: &str = "heads=range(start, stop) and destination_head";

/// The library's `rule` says which casts suit and what they lose. This adds how they are spelled.
fn invalid_cast(from: DType, to: DType, rule: &str) -> String {
    if is_bits(from) || is_bits(to) {
        let side = if is_bits(from) { "source" } else { "destination" };
        return format!(
            "cannot convert {} to {}: {rule}, so give the {side}'s Cache a dtype=... that says what its integers hold, \
             which for 8-bit numbers is \"int8\"",
            name(from),
            name(to)
        );
    }
    let remedy = match (from.size(), to.size()) {
        (1, 1) if from == to => "leave cast out, or give cast=kvpack.Rescale(key_scale, value_scale)",
        _ if from == to => "leave cast out",
        (1, 1) => "give cast=kvpack.Rescale(key_scale, value_scale), or cast=\"round\"",
        (1, _) => "give cast=kvpack.Dequantize(key_scale, value_scale), or cast=\"round\"",
        (_, 1) => "give cast=kvpack.Quantize(key_scale, value_scale)",
        _ => "give cast=\"round\"",
    };
    // OpenVINO, for one, keeps bf16 in arrays of float16, and a cast of those would give wrong numbers.
    let restating = if from == to {
        ""
    } else {
        ". If a tensor only carries another type's bits, state that type as its Cache's dtype"
    };
    format!(
        "cannot convert {from} to {to} ({} to {}): {rule}; {remedy}{restating}",
        python_name(from),
        python_name(to)
    )
}

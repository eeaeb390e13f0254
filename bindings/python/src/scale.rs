//! The scale of keys or values, from a number, an array or nested lists.

use std::fmt;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{Borrowed, IntoPyObjectExt, intern};

use crate::error::{Result, refuse};

/// NumPy's limit. It also ends a list that holds itself.
const MOST_AXES: usize = 64;
/// Sixty times what a large model has in all its layers and heads.
const MOST_NUMBERS: usize = 1 << 20;

/// A copy, so that a cast stays as it was made.
#[derive(Clone)]
pub enum Scale {
    Number(f32),
    ByHead(Vec<f32>),
    /// One or more rows of `columns`.
    ByLayer {
        numbers: Vec<f32>,
        columns: usize,
    },
}

impl Scale {
    pub const ONE: Self = Self::Number(1.0);

    /// A float, or lists of them.
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Number(number) => number.into_bound_py_any(py),
            Self::ByHead(row) => row.into_bound_py_any(py),
            Self::ByLayer { numbers, columns } => {
                PyList::new(py, numbers.chunks(*columns)).map(Bound::into_any)
            }
        }
    }
}

impl FromPyObject<'_, '_> for Scale {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let mut numbers = Vec::new();
        let shape = flatten(&object, MOST_AXES, &mut numbers)?;
        match (&shape[..], &numbers[..]) {
            ([] | [_] | [_, _], &[number]) => Ok(Self::Number(number)),
            ([_], [_, ..]) => Ok(Self::ByHead(numbers)),
            (&[_, columns], [_, ..]) => Ok(Self::ByLayer { numbers, columns }),
            _ => refuse!(
                Value,
                "a scale has shape {shape:?}: expected a number, [heads], [1, heads], [layers, heads] or [layers, 1]"
            ),
        }
    }
}

/// Appends the numbers, and gives their shape.
fn flatten(object: &Bound<'_, PyAny>, axes: usize, numbers: &mut Vec<f32>) -> Result<Vec<usize>> {
    // This reads an array of any library, type and device.
    let listed =
        object.getattr_opt(intern!(object.py(), "tolist"))?.map(|method| method.call0()).transpose()?;
    let object = listed.as_ref().unwrap_or(object);
    if axes == 0 || !(object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()) {
        if numbers.len() == MOST_NUMBERS {
            refuse!(Value, "a scale has at most {MOST_NUMBERS} numbers");
        }
        numbers.push(object.extract()?);
        return Ok(Vec::new());
    }
    let (mut len, mut first) = (0, None);
    for item in object.try_iter()? {
        let shape = flatten(&item?, axes - 1, numbers)?;
        let first = first.get_or_insert_with(|| shape.clone());
        if shape != *first {
            refuse!(Value, "a scale is ragged: its items have the shapes {first:?} and {shape:?}");
        }
        len += 1;
    }
    Ok([vec![len], first.unwrap_or_default()].concat())
}

impl fmt::Display for Scale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number:?}"),
            Self::ByHead(row) => write!(f, "{row:?}"),
            Self::ByLayer { numbers, columns } => f.debug_list().entries(numbers.chunks(*columns)).finish(),
        }
    }
}

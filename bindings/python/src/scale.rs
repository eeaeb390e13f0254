//! The scale of keys or values, from a number, an array or nested lists.

use std::fmt;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{Borrowed, intern};

use crate::error::refuse;

/// NumPy's limit. It also ends a list that holds itself.
const MOST_AXES: usize = 64;

/// A copy, so that a cast stays as it was made.
#[derive(Clone, IntoPyObject)]
pub enum Scale {
    Number(f32),
    ByHead(Vec<f32>),
    /// There is a row, and all are equally long.
    ByLayer(Vec<Vec<f32>>),
}

impl Scale {
    pub const ONE: Self = Self::Number(1.0);
}

impl FromPyObject<'_, '_> for Scale {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let mut numbers = Vec::new();
        let shape = flatten(&object, MOST_AXES, &mut numbers)?;
        match (&shape[..], &numbers[..]) {
            // Engines keep a layer's one scale in a tensor of any rank.
            (_, &[number]) => Ok(Self::Number(number)),
            ([_], [_, ..]) => Ok(Self::ByHead(numbers)),
            (&[_, heads], [_, ..]) => Ok(Self::ByLayer(numbers.chunks(heads).map(<[_]>::to_vec).collect())),
            _ => refuse!(
                Value,
                "a scale has shape {shape:?}: expected a number, [heads], [layers, heads] or [layers, 1]"
            ),
        }
    }
}

/// Appends the numbers, and gives their shape. Arrays of any library, type and device have `tolist`.
fn flatten(object: &Bound<'_, PyAny>, axes: usize, numbers: &mut Vec<f32>) -> PyResult<Vec<usize>> {
    let listed = object.getattr_opt(intern!(object.py(), "tolist"))?.map(|list| list.call0()).transpose()?;
    let object = listed.as_ref().unwrap_or(object);
    if axes == 0 || !(object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()) {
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
            Self::ByLayer(rows) => write!(f, "{rows:?}"),
        }
    }
}

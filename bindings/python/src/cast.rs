//! The `cast` argument, whose scales may differ by layer and head.

use std::fmt;
use std::sync::Arc;

use kvpack::Cast;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use pyo3::{Borrowed, IntoPyObjectExt, intern};

use crate::error::{Result, refuse, repr, type_name};

macro_rules! scaled_casts {
    ($($(#[$doc:meta])* $name:ident)*) => {
        $(
            $(#[$doc])*
            ///
            /// A scale is a number, or an array of shape [heads], [1, heads], [layers, heads] or [layers, 1], by the
            /// source's heads. One scale serves both the keys and the values, and none means 1.
            #[pyclass(frozen, module = "kvpack")]
            pub struct $name([Scale; 2]);

            #[pymethods]
            impl $name {
                #[new]
                #[pyo3(signature = (key_scale=None, value_scale=None))]
                fn new(key_scale: Option<Scale>, value_scale: Option<Scale>) -> Result<Self> {
                    both_scales(key_scale, value_scale).map(Self)
                }

                #[getter]
                fn key_scale<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
                    self.0[0].to_python(py)
                }

                #[getter]
                fn value_scale<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
                    self.0[1].to_python(py)
                }

                fn __repr__(&self) -> String {
                    format!("{}(key_scale={}, value_scale={})", stringify!($name), self.0[0], self.0[1])
                }
            }
        )*

        fn scaled<'a>(object: &'a Bound<'_, PyAny>) -> Option<Argument<'a>> {
            None$(.or_else(|| {
                let cast = |key_scale, value_scale| Cast::$name { key_scale, value_scale };
                Some(Argument { cast, scales: &object.cast::<$name>().ok()?.get().0 })
            }))*
        }
    };
}

scaled_casts! {
    /// The cast to fp8 or int8: multiply by 1 / scale in f32, saturate, and round to nearest even.
    Quantize
    /// The cast from fp8 or int8: widen to f32, multiply by the scale, and round to nearest even.
    Dequantize
    /// The cast from 8 bits to 8 bits: multiply by the scale in f32, saturate, and round to nearest even.
    Rescale
}

fn both_scales(keys: Option<Scale>, values: Option<Scale>) -> Result<[Scale; 2]> {
    match (keys, values) {
        (Some(keys), Some(values)) => Ok([keys, values]),
        (Some(Scale::ByHead(pair)), None) if pair.len() == 2 => refuse!(
            Value,
            "a lone pair of scales is ambiguous: give two arguments for the keys and the values, or the shape \
             [1, heads] or [layers, 1]"
        ),
        (Some(both), None) => Ok([both.clone(), both]),
        (None, None) => Ok([Scale::ONE; 2]),
        (None, Some(_)) => {
            refuse!(Type, "value_scale needs key_scale too, which is 1 to leave the keys unscaled")
        }
    }
}

/// One cast for all of a layer's heads, or one for each.
pub type Casts = Arc<[Cast]>;

/// The key scale and the value scale of a cast, which are 1 if it has none.
pub fn scales(cast: &Cast) -> [f32; 2] {
    match *cast {
        Cast::Quantize { key_scale, value_scale }
        | Cast::Dequantize { key_scale, value_scale }
        | Cast::Rescale { key_scale, value_scale } => [key_scale, value_scale],
        _ => [1.0; 2],
    }
}

pub struct Argument<'a> {
    cast: fn(f32, f32) -> Cast,
    scales: &'a [Scale; 2],
}

/// One of the source's layers.
#[derive(Clone, Copy)]
pub struct Layer {
    pub index: usize,
    pub count: usize,
    pub heads: usize,
}

const NAMES: [&str; 2] = ["key_scale", "value_scale"];

impl<'a> Argument<'a> {
    pub fn new(cast: &'a Bound<'_, PyAny>) -> Result<Self> {
        const EXPECTED: &str = "\"round\" or a kvpack.Quantize, kvpack.Dequantize or kvpack.Rescale";
        static NO_SCALES: [Scale; 2] = [Scale::ONE; 2];
        match (scaled(cast), cast.cast::<PyString>()) {
            (Some(scaled), _) => Ok(scaled),
            (_, Ok(name)) if name == "round" => Ok(Self { cast: |_, _| Cast::Round, scales: &NO_SCALES }),
            (_, Ok(name)) => refuse!(Value, "unknown cast {}: expected {EXPECTED}", repr(name)?),
            _ => refuse!(Type, "cast must be {EXPECTED}, not {}", type_name(cast)?),
        }
    }

    pub fn of_layer(&self, layer: Layer) -> Result<Casts> {
        let (keys, values) = (layer.row(NAMES[0], &self.scales[0])?, layer.row(NAMES[1], &self.scales[1])?);
        let len = keys.len().max(values.len());
        Ok((0..len).map(|head| (self.cast)(keys[head % keys.len()], values[head % values.len()])).collect())
    }
}

impl Layer {
    /// One number, or one for each head.
    fn row<'a>(self, name: &str, scale: &'a Scale) -> Result<&'a [f32]> {
        let Self { index, count, heads } = self;
        let shape = match *scale {
            Scale::Number(ref number) => return Ok(std::slice::from_ref(number)),
            Scale::ByHead(ref row) if row.len() == count => refuse!(
                Value,
                "{name} is a flat list of as many scales as there are layers ({count}): give it the shape [layers, 1] \
                 for a scale for each layer, or [1, heads] for one for each head"
            ),
            Scale::ByHead(ref row) if row.len() == heads => return Ok(row),
            Scale::ByHead(ref row) => vec![row.len()],
            Scale::ByLayer { ref numbers, columns } => match numbers.len() / columns {
                rows if [1, count].contains(&rows) && [1, heads].contains(&columns) => {
                    return Ok(&numbers[index % rows * columns..][..columns]);
                }
                rows => vec![rows, columns],
            },
        };
        refuse!(
            Value,
            "{name} has shape {shape:?}, but the source has {count} layer(s) of {heads} head(s): expected a number, \
             [{heads}], [1, {heads}], [{count}, {heads}] or [{count}, 1]"
        )
    }
}

/// NumPy's limit. It also ends a list that holds itself.
const MOST_AXES: usize = 64;
/// Sixty times what a large model has in all its layers and heads.
const MOST_NUMBERS: usize = 1 << 20;

/// A copy, so that a cast stays as it was made.
#[derive(Clone)]
enum Scale {
    Number(f32),
    ByHead(Vec<f32>),
    /// One or more rows of `columns`.
    ByLayer {
        numbers: Vec<f32>,
        columns: usize,
    },
}

impl Scale {
    const ONE: Self = Self::Number(1.0);

    /// A float, or lists of them.
    fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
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

//! The `cast` argument, whose scales may differ by layer and head.

use std::sync::Arc;

use kvpack::Cast;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{Result, refuse, repr, type_name};
use crate::scale::Scale;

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

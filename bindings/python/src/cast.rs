//! The `cast` argument, whose scales may differ by layer and head.

use kvpack::Cast;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{Result, refuse, repr, type_name};
use crate::scale::Scale;

macro_rules! scaled_cast {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// A scale is a number, or an array of shape [heads], [layers, heads] or [layers, 1], by the source's heads.
        #[pyclass(frozen, get_all, module = "kvpack")]
        pub struct $name {
            key_scale: Scale,
            value_scale: Scale,
        }

        #[pymethods]
        impl $name {
            #[new]
            #[pyo3(
                signature = (key_scale=Scale::ONE, value_scale=Scale::ONE),
                text_signature = "(key_scale=1.0, value_scale=1.0)"
            )]
            fn new(key_scale: Scale, value_scale: Scale) -> Self {
                Self { key_scale, value_scale }
            }

            fn __repr__(&self) -> String {
                format!("{}(key_scale={}, value_scale={})", stringify!($name), self.key_scale, self.value_scale)
            }
        }

        impl $name {
            fn of_layer(&self, layer: Layer) -> Result<Vec<Cast>> {
                let scales = layer.scales(&self.key_scale, &self.value_scale)?;
                Ok(scales.map(|(key_scale, value_scale)| Cast::$name { key_scale, value_scale }).collect())
            }
        }
    };
}

scaled_cast! {
    /// The cast to fp8: multiply by 1 / scale in f32, saturate, and round to nearest even.
    Quantize
}

scaled_cast! {
    /// The cast from fp8: widen to f32, multiply by the scale, and round to nearest even.
    Dequantize
}

pub enum Argument<'a> {
    Round,
    Quantize(&'a Quantize),
    Dequantize(&'a Dequantize),
}

/// One of the source's layers.
#[derive(Clone, Copy)]
pub struct Layer {
    pub index: usize,
    pub count: usize,
    pub heads: usize,
}

impl<'a> Argument<'a> {
    pub fn new(cast: &'a Bound<'_, PyAny>) -> Result<Self> {
        const EXPECTED: &str = "\"round\" or a kvpack.Quantize or kvpack.Dequantize";
        if let Ok(quantize) = cast.cast::<Quantize>() {
            return Ok(Self::Quantize(quantize.get()));
        }
        if let Ok(dequantize) = cast.cast::<Dequantize>() {
            return Ok(Self::Dequantize(dequantize.get()));
        }
        match cast.cast::<PyString>() {
            Ok(name) if name == "round" => Ok(Self::Round),
            Ok(name) => refuse!(Value, "unknown cast {}: expected {EXPECTED}", repr(name)?),
            Err(_) => refuse!(Type, "cast must be {EXPECTED}, not {}", type_name(cast)?),
        }
    }

    /// One for all the layer's heads, or one for each.
    pub fn of_layer(&self, layer: Layer) -> Result<Vec<Cast>> {
        match self {
            Self::Round => Ok(vec![Cast::Round]),
            Self::Quantize(quantize) => quantize.of_layer(layer),
            Self::Dequantize(dequantize) => dequantize.of_layer(layer),
        }
    }
}

impl Layer {
    fn scales<'a>(self, keys: &'a Scale, values: &'a Scale) -> Result<impl Iterator<Item = (f32, f32)> + 'a> {
        let (keys, values) = (self.row("key_scale", keys)?, self.row("value_scale", values)?);
        Ok(std::iter::zip(keys.iter().copied().cycle(), values.iter().copied().cycle())
            .take(keys.len().max(values.len())))
    }

    /// One number, or one for each head.
    fn row<'a>(self, name: &str, scale: &'a Scale) -> Result<&'a [f32]> {
        let Self { index, count, heads } = self;
        let (row, shape) = match scale {
            Scale::Number(number) => return Ok(std::slice::from_ref(number)),
            Scale::ByHead(row) if row.len() == heads => return Ok(row),
            Scale::ByLayer(rows) if rows.len() == count && [1, heads].contains(&rows[index].len()) => {
                return Ok(&rows[index]);
            }
            Scale::ByHead(row) => (row.len(), String::new()),
            Scale::ByLayer(rows) => (rows[0].len(), format!("{}, ", rows.len())),
        };
        refuse!(
            Value,
            "{name} has shape [{shape}{row}], but the source has {count} layer(s) of {heads} head(s): expected a \
             number, [{heads}], [{count}, {heads}] or [{count}, 1]"
        )
    }
}

//! A source or a destination, as the nested tuples that `kvpack._device.sides` reads.

use kvpack::{Format, Layout};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::cache::Layer;
use crate::place::{Axis, Place};

pub struct Side {
    pub format: Format,
    pub device: Option<String>,
    pub first_head: usize,
    /// The keys' and, unless the cache is latent, the values'.
    pub places: Vec<Place>,
    /// Each key and its value as one run of channels, if they are plain and fused.
    pub whole_rows: Option<Place>,
}

impl Side {
    pub fn new(layer: &Layer, first_head: usize) -> Self {
        let (format, places) = (layer.format, Place::all(&layer.format));
        let whole_rows = match places[..] {
            [keys, values] if format.layout() == Layout::Plain && layer.memory().1.is_none() => {
                let len = keys.channels.len + values.channels.len;
                Some(Place { channels: Axis { len, run: len, outer: len, inner: 1 }, ..keys })
            }
            _ => None,
        };
        Self { format, device: layer.device().map(str::to_owned), first_head, places, whole_rows }
    }

    pub fn is_packed(&self) -> bool {
        self.format.layout() != Layout::Plain
    }
}

impl<'py> IntoPyObject<'py> for &Side {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let (dtype, shape) = (self.format.dtype(), self.format.shape());
        let fp8 = dtype.fp8().map(|fp8| {
            (fp8.mantissa_bits, fp8.least_exponent, fp8.largest_code, fp8.has_infinity, fp8.nan_code)
        });
        let axis = |Axis { len, run, outer, inner }| (len, run, outer, inner);
        let place = |Place { offset, block, head, tokens, channels }| {
            (offset, block, head, axis(tokens), axis(channels))
        };
        let places = PyTuple::new(py, self.places.iter().copied().map(place))?;
        let (element, rows) = ((dtype.name(), dtype.size(), fp8), self.whole_rows.map(place));
        let side = (
            &self.device,
            element,
            shape.blocks,
            shape.heads,
            self.first_head,
            self.is_packed(),
            places,
            rows,
        );
        Ok(side.into_pyobject(py)?.into_any())
    }
}

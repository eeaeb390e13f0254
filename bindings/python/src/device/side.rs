//! A source or a destination, as the nested tuples that `kvpack._device.sides` reads.

use kvpack::outline::{self, Axis, Place};
use kvpack::{Format, Layout};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

#[derive(Clone)]
pub struct Side {
    pub format: Format,
    pub device: Option<String>,
    pub first_head: usize,
}

impl Side {
    pub fn new(&format: &Format, device: Option<&str>, first_head: usize) -> Self {
        Self { format, device: device.map(str::to_owned), first_head }
    }

    pub fn is_packed(&self) -> bool {
        self.format.layout() != Layout::Plain
    }
}

impl<'py> IntoPyObject<'py> for Side {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let (dtype, shape) = (self.format.dtype(), self.format.shape());
        let fp8 = outline::fp8(dtype).map(|fp8| {
            (fp8.mantissa_bits, fp8.least_exponent, fp8.largest_code, fp8.has_infinity, fp8.nan_code)
        });
        let axis = |Axis { len, run, outer, inner }| (len, run, outer, inner);
        let place = |Place { offset, block, head, tokens, channels }| {
            (offset, block, head, axis(tokens), axis(channels))
        };
        let places = PyTuple::new(py, Vec::from_iter(outline::places(&self.format).map(place)))?;
        let (element, rows) =
            ((dtype.name(), dtype.size(), fp8), outline::whole_rows(&self.format).map(place));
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

//! What `kvpack._device` sees of some like layers.

use kvpack::offload::Move;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyList};

use super::layers::Layers;
use super::side::Side;
use super::table::{Table, bytes_of};
use crate::error::Result;

/// Layers that differ only in their addresses and scales. There is at least one, and it has a token to write.
#[pyclass(frozen, name = "_Batch", module = "kvpack")]
pub struct Batch(pub(super) Layers);

#[pymethods]
impl Batch {
    /// The source and the destination.
    #[getter]
    fn sides(&self) -> (&Side, &Side) {
        self.0.sides.each_ref().into()
    }

    #[getter]
    fn heads(&self) -> usize {
        self.0.heads
    }

    /// Its name, and how many channels rotate.
    #[getter]
    fn rotary(&self) -> Option<(&'static str, usize)> {
        self.0.rotary
    }

    /// Where each tensor in CPU memory starts and ends.
    #[getter]
    fn host_spans(&self) -> &[(usize, usize)] {
        &self.0.host_spans
    }

    fn __len__(&self) -> usize {
        self.0.all.len()
    }

    /// Its index in the caches, each side's tensors on a device, and the scales of all the source's heads or of each.
    fn layer<'py>(&self, py: Python<'py>, position: usize) -> PyResult<Bound<'py, PyAny>> {
        let layer = &self.0.all[position];
        Ok((layer.index, &layer.tensors, PyList::new(py, layer.scales())?).into_pyobject(py)?.into_any())
    }

    /// Pairs of int64: a slot that is written, and the source's slot that fills it, or -1 for zeros.
    fn moves<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        let pairs = self.0.moves.iter().flat_map(|&Move { source, destination, len, .. }| {
            (0..len)
                .flat_map(move |at| [(destination + at) as i64, source.map_or(-1, |slot| (slot + at) as i64)])
        });
        bytes_of(py, 2 * self.0.slots(), pairs)
    }

    /// The direct kernel's input, if that covers these layers.
    fn table<'py>(&self, py: Python<'py>) -> Result<Option<Table<'py>>> {
        Table::new(py, &self.0)
    }
}

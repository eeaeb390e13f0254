//! What `kvpack._device` needs to run the layers of a checked job that are on an accelerator.

mod side;
mod table;

use std::collections::HashMap;

use kvpack::Job;
use kvpack::outline::{self, Move, Outline};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::job::Step;
use side::Side;
use table::Table;

/// Layers that differ only in their addresses and scales.
#[pyclass(frozen, name = "_Batch", module = "kvpack")]
pub struct Batch {
    /// The source and the destination.
    #[pyo3(get)]
    sides: (Side, Side),
    #[pyo3(get)]
    heads: usize,
    /// Its name, and how many channels rotate.
    #[pyo3(get)]
    rotary: Option<(&'static str, usize)>,
    /// Whether the moves fill whole blocks, one after another.
    #[pyo3(get)]
    fills_blocks: bool,
    /// Where each tensor in CPU memory starts and ends.
    #[pyo3(get)]
    host_spans: Vec<(usize, usize)>,
    layers: Vec<Layer>,
    moves: Vec<Move>,
}

struct Layer {
    index: usize,
    /// For each side, those of the keys' tensor and the values'.
    addresses: [[usize; 2]; 2],
    /// Likewise, on a device.
    tensors: [Vec<Py<PyAny>>; 2],
    /// For each of the source's heads.
    scales: Vec<[f32; 2]>,
}

/// The steps must be the job's layers.
pub fn batches(py: Python<'_>, job: &Job, steps: &[Step]) -> Vec<Batch> {
    let (mut batches, mut positions) = (Vec::<Batch>::new(), HashMap::new());
    for outline in outline::layers(job).filter(|outline| steps[outline.index()].devices() != [None; 2]) {
        let step = &steps[outline.index()];
        let position = *positions.entry((step.formats(), step.devices())).or_insert(batches.len());
        if position == batches.len() {
            batches.push(Batch::new(outline, step));
        }
        batches[position].push(py, outline, step);
    }
    batches
}

impl Batch {
    fn new(outline: Outline, step: &Step) -> Self {
        let side = |at: usize| Side::new(step.formats()[at], step.devices()[at], outline.heads()[at].start);
        Self {
            sides: (side(0), side(1)),
            heads: outline.heads()[0].len(),
            rotary: outline.rotary().map(|(rotary, channels)| (rotary.name(), channels)),
            fills_blocks: outline.fills_blocks(),
            host_spans: Vec::new(),
            layers: Vec::new(),
            moves: outline.moves(),
        }
    }

    fn push(&mut self, py: Python<'_>, outline: Outline, step: &Step) {
        let tensors = [step.source.tensors(), step.destination.tensors()];
        for bytes in tensors
            .as_flattened()
            .iter()
            .filter(|tensor| tensor.device().is_none())
            .map(|tensor| tensor.bytes())
        {
            let span = (bytes.addr(), bytes.addr() + bytes.len());
            if self.host_spans.last() != Some(&span) {
                self.host_spans.push(span);
            }
        }
        self.layers.push(Layer {
            index: outline.index(),
            addresses: tensors.map(|pair| pair.map(|tensor| tensor.start().addr())),
            tensors: tensors.map(|pair| {
                let on_a_device = pair.into_iter().filter(|tensor| tensor.device().is_some());
                on_a_device.filter_map(|tensor| Some(tensor.torch()?.clone_ref(py))).collect()
            }),
            scales: (0..step.source.format.shape().heads).map(|head| outline.scales(head)).collect(),
        });
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        if self.moves.is_empty() { 0 } else { self.layers.len() }
    }

    /// Its index in the caches, each side's tensors on a device, and each source head's scales.
    fn layer<'py>(&self, py: Python<'py>, position: usize) -> PyResult<Bound<'py, PyAny>> {
        let Layer { index, tensors, scales, .. } = &self.layers[position];
        Ok((index, tensors, scales).into_pyobject(py)?.into_any())
    }

    /// Pairs of int64: a slot that is written, and the source's slot that fills it, or -1 for zeros.
    fn moves<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        let mut words = Vec::new();
        for &Move { to, from, len } in &self.moves {
            (0..len)
                .for_each(|at| words.extend([(to + at) as i64, from.map_or(-1, |from| (from + at) as i64)]));
        }
        bytes_of(py, &words)
    }

    /// The direct kernel's input, if that covers these formats.
    fn table<'py>(&self, py: Python<'py>) -> Option<Table<'py>> {
        Table::new(py, self)
    }
}

fn bytes_of<'py>(py: Python<'py>, words: &[i64]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, Vec::from_iter(words.iter().map(|word| word.to_ne_bytes())).as_flattened())
}

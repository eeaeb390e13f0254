//! The layers that are on an accelerator: checking them, and having `kvpack._device` run them.

mod table;

use std::collections::HashMap;

use kvpack::offload::{DryRun, Move, Moves};
use kvpack::{Cast, Format, Layout, Plan, Request};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyList, PyTuple};

use crate::cache::{Cache, Layer};
use crate::cast;
use crate::cast::Casts;
use crate::error::{Refusal, Result};
use crate::job::Step;
use crate::place::{Axis, Place};
use crate::plan_cache::{Options, PlanKey};
use crate::threads::Threads;
use table::{Table, bytes_of};

/// The source, the destination, the cast and the backend, as `convert` was given them.
pub type Arguments<'a, 'py> =
    (&'a Bound<'py, Cache>, &'a Bound<'py, Cache>, Option<&'a Bound<'py, PyAny>>, Option<&'a str>);

/// Checks all `count` layers of a call against each other, and gathers those that involve a device.
pub fn check<'a>(
    py: Python<'_>,
    planned: impl Iterator<Item = (&'a Plan, &'a Step<'a>)>,
    count: usize,
    request: Request<'a>,
) -> Result<Vec<Batch>> {
    let (mut dry_run, mut batches, mut positions) = (DryRun::new(request), Vec::new(), HashMap::new());
    for (index, (plan, step)) in planned.enumerate() {
        let mut add = || {
            let source = (!step.is_in_place()).then(|| step.source.addresses());
            let moves = dry_run.add(plan, source.as_deref(), &step.destination.addresses());
            check_in_place(step, moves.as_ref().ok().copied().flatten())?;
            let Some(moves) = moves?.filter(|_| !step.is_on_the_cpu()) else { return Ok(()) };
            let kind = (step.formats(), step.devices(), moves.may_overwrite_its_source());
            let position = *positions.entry(kind).or_insert(batches.len());
            if position == batches.len() {
                batches.push(Batch::new(step, moves)?);
            }
            batches[position].push(py, index, step);
            Ok(())
        };
        add().map_err(|refusal: Refusal| refusal.in_layer(index, count))?;
    }
    batches.retain(|batch| !batch.moves.is_empty());
    Ok(batches)
}

/// Tokens may move within a device's cache, but nothing there is converted where it lies.
fn check_in_place(step: &Step, moves: Option<&Moves>) -> Result<()> {
    let devices @ [source, destination] = step.devices();
    if let Some(device) = source.or(destination).filter(|_| step.is_in_place())
        && (devices != [Some(device); 2] || (moves.is_some_and(Moves::stays_in_place) && !step.only_moves()))
    {
        return Err(not_in_place(device));
    }
    Ok(())
}

pub fn not_in_place(device: &str) -> Refusal {
    Refusal::Value(format!(
        "the tensor is on {device}: kvpack converts in place only in CPU memory, so convert it into another tensor"
    ))
}

/// Batches that have their memory and their kernels, and have written nothing yet.
pub struct Work<'py>(Bound<'py, PyAny>);

impl<'py> Work<'py> {
    pub fn prepare(
        py: Python<'py>,
        batches: Vec<Batch>,
        arguments: Option<Arguments<'_, 'py>>,
        threads: Threads,
    ) -> PyResult<Self> {
        static WORK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        WORK.import(py, "kvpack._device", "Work")?.call1((batches, arguments, threads)).map(Self)
    }

    /// Whatever interrupts it, the device has stopped writing when it returns. Python code could itself be interrupted
    /// on its way to waiting.
    pub fn run(self) -> PyResult<()> {
        let is_interrupt = |error: PyErr| error.is_instance_of::<PyKeyboardInterrupt>(self.0.py());
        let result = self.0.call_method0("run");
        while result.is_err() && self.0.call_method0("wait").is_err_and(is_interrupt) {}
        result.map(drop)
    }
}

/// Layers that differ only in their addresses and scales. Python sees only one that has a token to write.
#[pyclass(frozen, name = "_Batch", module = "kvpack")]
pub struct Batch {
    /// The source and the destination.
    pub sides: [Side; 2],
    pub heads: usize,
    /// Its name, and how many channels rotate.
    pub rotary: Option<(&'static str, usize)>,
    pub moves: Vec<Move>,
    pub may_overwrite_its_source: bool,
    /// Where each tensor in CPU memory starts and ends.
    pub host_spans: Vec<(usize, usize)>,
    pub layers: Vec<BatchLayer>,
}

pub struct BatchLayer {
    pub index: usize,
    /// For each side, those of the keys' tensor and the values'.
    pub addresses: [[usize; 2]; 2],
    /// Likewise, on a device.
    pub tensors: [Vec<Py<PyAny>>; 2],
    pub casts: Casts,
}

impl Batch {
    /// None yet, but they are to be like this step.
    pub fn new(step: &Step, moves: &Moves) -> Result<Self> {
        let (options, source) = (options(step), &step.source.format);
        let (heads, first) = options.heads(source);
        Ok(Self {
            sides: [Side::new(step.source, heads.start), Side::new(step.destination, first)],
            heads: heads.len(),
            rotary: options
                .rotary
                .map(|(rotary, channels)| (rotary.name(), channels.unwrap_or(source.shape().key_dim))),
            moves: moves.to_vec()?,
            may_overwrite_its_source: moves.may_overwrite_its_source(),
            host_spans: Vec::new(),
            layers: Vec::new(),
        })
    }

    /// How many are written in each layer.
    pub fn slots(&self) -> usize {
        self.moves.iter().map(|run| run.len).sum()
    }

    pub fn push(&mut self, py: Python<'_>, index: usize, step: &Step) {
        let sides = [step.source, step.destination];
        let on_the_host =
            sides.iter().filter(|side| side.device().is_none()).flat_map(|side| side.addresses());
        self.host_spans.extend(on_the_host.map(|span| (span.start, span.end)));
        self.layers.push(BatchLayer {
            index,
            addresses: sides.map(|side| side.tensors().map(|tensor| tensor.start().addr())),
            tensors: sides.map(|side| {
                let on_a_device = side.tensors().into_iter().filter(|tensor| tensor.device().is_some());
                on_a_device.filter_map(|tensor| Some(tensor.torch()?.clone_ref(py))).collect()
            }),
            casts: options(step).casts.unwrap_or_else(|| vec![Cast::Round].into()),
        });
    }
}

impl BatchLayer {
    /// What the elements of one of the source's heads are multiplied by.
    pub fn factor(&self, half: usize, head: usize) -> f32 {
        let cast = self.casts.get(head).unwrap_or(&self.casts[0]);
        let scale = cast::scales(cast)[half];
        if matches!(cast, Cast::Quantize { .. }) { scale.recip() } else { scale }
    }

    pub fn scales(&self) -> impl ExactSizeIterator<Item = [f32; 2]> {
        self.casts.iter().map(cast::scales)
    }
}

fn options(step: &Step) -> Options {
    if let PlanKey::Convert(options) = &step.key { options.clone() } else { Options::default() }
}

#[pymethods]
impl Batch {
    /// The source and the destination.
    #[getter]
    fn sides(&self) -> (&Side, &Side) {
        self.sides.each_ref().into()
    }

    #[getter]
    fn heads(&self) -> usize {
        self.heads
    }

    /// Its name, and how many channels rotate.
    #[getter]
    fn rotary(&self) -> Option<(&'static str, usize)> {
        self.rotary
    }

    /// Where each tensor in CPU memory starts and ends.
    #[getter]
    fn host_spans(&self) -> &[(usize, usize)] {
        &self.host_spans
    }

    fn __len__(&self) -> usize {
        self.layers.len()
    }

    /// Its index in the caches, each side's tensors on a device, and the scales of all the source's heads or of each.
    fn layer<'py>(&self, py: Python<'py>, position: usize) -> PyResult<Bound<'py, PyAny>> {
        let layer = &self.layers[position];
        Ok((layer.index, &layer.tensors, PyList::new(py, layer.scales())?).into_pyobject(py)?.into_any())
    }

    /// Pairs of int64: a slot that is written, and the source's slot that fills it, or -1 for zeros.
    fn moves<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        let pairs = self.moves.iter().flat_map(|&Move { source, destination, len, .. }| {
            (0..len)
                .flat_map(move |at| [(destination + at) as i64, source.map_or(-1, |slot| (slot + at) as i64)])
        });
        bytes_of(py, 2 * self.slots(), pairs)
    }

    /// The direct kernel's input, if that covers these layers.
    fn table<'py>(&self, py: Python<'py>) -> Result<Option<Table<'py>>> {
        Table::new(py, self)
    }
}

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

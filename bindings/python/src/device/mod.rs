//! The layers that are on an accelerator: checking them, and having `kvpack._device` run them.

mod batch;
mod layers;
mod side;
mod table;

use std::collections::HashMap;

use kvpack::offload::{DryRun, Moves};
use kvpack::{Plan, Request};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::cache::Cache;
use crate::error::{Refusal, Result};
use crate::step::Step;
use crate::threads::Threads;
pub use batch::Batch;
use layers::Layers;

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
                batches.push(Batch(Layers::new(step, moves)?));
            }
            batches[position].0.push(py, index, step);
            Ok(())
        };
        add().map_err(|refusal: Refusal| refusal.in_layer(index, count))?;
    }
    batches.retain(|batch| !batch.0.moves.is_empty());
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

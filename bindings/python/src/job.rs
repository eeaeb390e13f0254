//! Planning, checking and running all the layers of a call as one job.

use kvpack::{Buffer, BufferMut, Format, Job, Request};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::autograd;
use crate::cache::Layer;
use crate::device::{self, Batch};
use crate::error::{Refusal, Result};
use crate::plans::Recipe;
use crate::threads::Threads;

/// One layer's work. The destination was opened for writing; in place, it has the source's memory.
#[derive(Clone)]
pub struct Step<'a> {
    pub source: &'a Layer,
    pub destination: &'a Layer,
    /// The destination's format, in any layout that [`Layer::format_in`] gave.
    pub format: Format,
    pub recipe: Recipe,
}

impl Step<'_> {
    pub fn formats(&self) -> [&Format; 2] {
        [&self.source.format, &self.format]
    }

    fn is_in_place(&self) -> bool {
        self.source.starts() == self.destination.starts()
    }

    pub fn devices(&self) -> [Option<&str>; 2] {
        [self.source.device(), self.destination.device()]
    }

    /// The torch tensors whose memory changes. In place, the source may be an alias with a counter of its own.
    fn written(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let is_alias = self.is_in_place() && !std::ptr::eq(self.source, self.destination);
        [self.destination].into_iter().chain(is_alias.then_some(self.source)).flat_map(Layer::torch_tensors)
    }
}

/// Checks the steps, runs those in CPU memory without the GIL, and gives the rest. Each run of layers with the same
/// formats and recipe shares a plan.
pub fn run(py: Python<'_>, steps: &[Step<'_>], request: Request<'_>, threads: Threads) -> Result<Vec<Batch>> {
    let mut plans = Vec::with_capacity(1);
    let mut layers = 0;
    for alike in steps.chunk_by(|a, b| a.formats() == b.formats() && a.recipe == b.recipe) {
        let plan = alike[0]
            .recipe
            .plan(alike[0].formats())
            .map_err(|refusal| refusal.in_layer(layers, steps.len()))?;
        plans.push((plan, alike));
        layers += alike.len();
    }

    let mut job = Job::new(request);
    let planned = plans.iter().flat_map(|(plan, alike)| alike.iter().map(move |step| (plan, step)));
    for (layer, (plan, step)) in planned.enumerate() {
        if let Some(device) = step.source.device().filter(|_| step.is_in_place()) {
            let rule = "kvpack converts in place only in CPU memory, so convert it into another tensor";
            return Err(
                Refusal::Value(format!("the tensor is on {device}: {rule}")).in_layer(layer, steps.len())
            );
        }
        let (keys, values) = step.destination.memory();
        // SAFETY: the format's elements are those of writable tensors, which the layer keeps alive for longer
        // than the job. As with any library's kernel, other Python threads must leave them alone meanwhile.
        // A job that has a device's addresses only compares them, and is never run.
        let destination = unsafe { BufferMut::from_raw(keys, values) };
        let added = if step.is_in_place() {
            job.add_in_place(plan, destination)
        } else {
            let (keys, values) = step.source.memory();
            // SAFETY: as above, but they are only read.
            job.add(plan, unsafe { Buffer::from_raw(keys, values.map(<*mut _>::cast_const)) }, destination)
        };
        added.map_err(|error| Refusal::from(error).in_layer(layer, steps.len()))?;
    }
    // After the last check, so that a refusal bumps nothing, and before the first write, in case it raises.
    let written = PyList::empty(py);
    steps.iter().flat_map(Step::written).try_for_each(|tensor| written.append(tensor))?;
    autograd::mark_written(&written)?;
    let is_on_the_cpu = |step: &&Step| step.devices() == [None; 2];
    if steps.iter().all(|step| is_on_the_cpu(&step)) {
        py.detach(|| threads.run(job));
        return Ok(Vec::new());
    }
    let batches = device::batches(py, &job, steps);
    run(py, &Vec::from_iter(steps.iter().filter(is_on_the_cpu).cloned()), request, threads)?;
    Ok(batches)
}

//! Planning, checking and running all the layers of a call as one job.

use kvpack::{Buffer, BufferMut, Format, Job, Request};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::autograd;
use crate::cache::Layer;
use crate::error::{Refusal, Result};
use crate::plans::Recipe;
use crate::threads::Threads;

/// One layer's work. The destination was opened for writing; in place, it has the source's memory.
pub struct Step<'a> {
    pub source: &'a Layer,
    pub destination: &'a Layer,
    /// The destination's format, in any layout that [`Layer::format_in`] gave.
    pub format: Format,
    pub recipe: Recipe,
}

impl Step<'_> {
    fn formats(&self) -> [&Format; 2] {
        [&self.source.format, &self.format]
    }

    fn is_in_place(&self) -> bool {
        self.source.starts() == self.destination.starts()
    }

    /// The torch tensors whose memory changes. In place, the source may be an alias with a counter of its own.
    fn written(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let is_alias = self.is_in_place() && !std::ptr::eq(self.source, self.destination);
        [self.destination].into_iter().chain(is_alias.then_some(self.source)).flat_map(Layer::torch_tensors)
    }
}

/// Runs the steps without the GIL. Each run of layers with the same formats and recipe shares a plan.
pub fn run(py: Python<'_>, steps: &[Step<'_>], request: Request<'_>, threads: Threads) -> Result<()> {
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
        let (keys, values) = step.destination.memory();
        // SAFETY: the format's elements are those of writable tensors, which the layer keeps alive for longer
        // than the job. As with any library's kernel, other Python threads must leave them alone meanwhile.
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
    py.detach(|| threads.run(job));
    Ok(())
}

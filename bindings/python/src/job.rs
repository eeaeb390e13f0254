//! Planning, checking and running all the layers of a call. All that can fail comes before the first write.

use kvpack::{Buffer, BufferMut, Job, Plan, Request};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::autograd;
use crate::device::{self, Arguments};
use crate::error::{Refusal, Result};
use crate::step::Step;
use crate::threads::Threads;

/// Only `convert` has work for an accelerator, and gives its `arguments` for that.
pub fn run<'py>(
    py: Python<'py>,
    steps: &[Step<'_>],
    request: Request<'_>,
    threads: Threads,
    arguments: Option<Arguments<'_, 'py>>,
) -> Result<()> {
    // Each run of layers with the same formats and recipe shares a plan.
    let (mut plans, mut layers) = (Vec::with_capacity(1), 0);
    for alike in steps.chunk_by(|a, b| a.formats() == b.formats() && a.recipe == b.recipe) {
        let plan = alike[0].recipe.plan(alike[0].formats());
        plans.push((plan.map_err(|refusal| refusal.in_layer(layers, steps.len()))?, alike));
        layers += alike.len();
    }
    let planned = || plans.iter().flat_map(|(plan, alike)| alike.iter().map(move |step| (&**plan, step)));

    let has_devices = !steps.iter().all(Step::is_on_the_cpu);
    let batches = if has_devices { device::check(py, planned(), steps.len(), request)? } else { Vec::new() };
    let mut job = Job::new(request);
    for (layer, (plan, step)) in planned().enumerate().filter(|(_, (_, step))| step.is_on_the_cpu()) {
        add(&mut job, plan, step).map_err(|error| Refusal::from(error).in_layer(layer, steps.len()))?;
    }
    let work = has_devices.then(|| device::Work::prepare(py, batches, arguments, threads)).transpose()?;

    // After the last check, so that a refusal bumps nothing, and before the first write, in case it raises.
    let written = PyList::empty(py);
    steps.iter().flat_map(Step::written).try_for_each(|tensor| written.append(tensor))?;
    autograd::mark_written(&written)?;
    work.map(device::Work::run).transpose()?;
    py.detach(|| threads.run(job));
    Ok(())
}

fn add<'a>(job: &mut Job<'a>, plan: &'a Plan, step: &'a Step) -> kvpack::Result<()> {
    assert!(step.is_on_the_cpu());
    let (keys, values) = step.destination.memory();
    // SAFETY: the format's elements are those of writable tensors in CPU memory, which the step keeps alive for longer
    // than the job. As with any library's kernel, other Python threads must leave them alone meanwhile.
    let destination = unsafe { BufferMut::from_raw(keys, values) };
    if step.is_in_place() {
        return job.add_in_place(plan, destination);
    }
    let (keys, values) = step.source.memory();
    // SAFETY: as above, but they are only read.
    job.add(plan, unsafe { Buffer::from_raw(keys, values.map(<*mut _>::cast_const)) }, destination)
}

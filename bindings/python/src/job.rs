//! Planning, checking and running all the layers of a call. All that can fail comes before the first write.

use kvpack::{Buffer, BufferMut, Format, Job, Plan, Request};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

use crate::cache::Layer;
use crate::device;
use crate::device::Arguments;
use crate::error::{Refusal, Result, is_refusal};
use crate::plan_cache::{Options, PlanKey};
use crate::threads::Threads;

/// One layer's work. The destination was opened for writing; in place, it has the source's memory.
pub struct Step<'a> {
    pub source: &'a Layer,
    pub destination: &'a Layer,
    /// The destination's format, in any layout that [`Layer::format_in`] gave.
    pub format: Format,
    pub key: PlanKey,
}

impl Step<'_> {
    pub fn formats(&self) -> [&Format; 2] {
        [&self.source.format, &self.format]
    }

    pub fn is_in_place(&self) -> bool {
        self.source.starts() == self.destination.starts()
    }

    /// Whether every token keeps its bytes, and their order.
    pub fn only_moves(&self) -> bool {
        self.source.format == self.format
            && matches!(self.key, PlanKey::Convert(Options { casts: None, rotary: None, .. }))
    }

    pub fn devices(&self) -> [Option<&str>; 2] {
        [self.source.device(), self.destination.device()]
    }

    pub fn is_on_the_cpu(&self) -> bool {
        self.devices() == [None; 2]
    }

    /// The torch tensors whose memory changes. In place, the source may be an alias with a counter of its own.
    pub fn written(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let is_alias = self.is_in_place() && !std::ptr::eq(self.source, self.destination);
        [self.destination].into_iter().chain(is_alias.then_some(self.source)).flat_map(Layer::torch_tensors)
    }
}

/// Only `convert` has work for an accelerator, and gives its `arguments` for that.
pub fn run<'py>(
    py: Python<'py>,
    steps: &[Step<'_>],
    request: Request<'_>,
    threads: Threads,
    arguments: Option<Arguments<'_, 'py>>,
) -> Result<()> {
    // Each run of layers with the same formats and key shares a plan.
    let (mut plans, mut layers) = (Vec::with_capacity(1), 0);
    for alike in steps.chunk_by(|a, b| a.formats() == b.formats() && a.key == b.key) {
        let plan = alike[0].key.plan(alike[0].formats());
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
    mark_written(&written)?;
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

/// Bumps each torch tensor's version counter, so that `backward()` refuses the values that it saved from them.
/// Inference tensors have none.
pub fn mark_written(tensors: &Bound<'_, PyList>) -> PyResult<()> {
    static INCREMENT: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
    let py = tensors.py();
    // Without one, torch may not be installed.
    if tensors.is_empty() {
        return Ok(());
    }
    // `torch.autograd.graph.increment_version` only wraps this, and takes three times as long.
    let increment = INCREMENT.get_or_try_init(py, || {
        PyResult::Ok(py.import("torch._C")?.getattr_opt("_increment_version")?.map(Bound::unbind))
    })?;
    match increment.as_ref().map(|increment| increment.call1(py, (tensors,))) {
        Some(Ok(_)) => return Ok(()),
        Some(Err(error)) if !is_refusal(py, &error) => return Err(error),
        _ => {}
    }
    // Another torch lacks that function, or takes no list. But a view shares its counter, even an empty one.
    for tensor in tensors {
        if !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
            tensor.call_method1(intern!(py, "narrow"), (0, 0, 0))?.call_method0(intern!(py, "zero_"))?;
        }
    }
    Ok(())
}

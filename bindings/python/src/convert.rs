//! Converting between any two descriptions.

use std::ops::Range;

use kvpack::Request;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyRange, PyRangeMethods};

use crate::cache::{Cache, Layer};
use crate::error::{Result, refuse, repr};
use crate::job::{self, Step};
use crate::plans::{Options, Recipe};
use crate::tensor::Access;
use crate::threads::Threads;
use crate::{cast, ids};

/// Moves tokens from one `Cache` to another, in one pass. If both start at the same address, it is in place.
///
/// Either may hold torch tensors on an accelerator. The call then follows what is queued on the current stream,
/// and returns when the bytes are in place.
///
/// The tokens of `blocks` go to `destination_blocks`, by default the same ids, and slots past `num_tokens`
/// become zero. Entries equal to `null_block`, or to each list's in a pair, are neither read nor written.
/// Or the source's token i goes to `slots[i]`, unless that is negative.
/// The source's `heads` go to the heads from `destination_head` on. `cast` allows a change of dtype: "round",
/// `Quantize` or `Dequantize`. `rotary`, "to-interleaved" or "to-halves", reorders each key's channels, or its
/// first `rotary_dim`. `backend` forces one. `threads` is a count, or "openmp" for the process's team.
#[pyfunction]
#[pyo3(
    signature = (
        source, destination, blocks=None, destination_blocks=None, *, slots=None, num_tokens=None, null_block=None,
        heads=None, destination_head=None, cast=None, rotary=None, rotary_dim=None, backend=None, threads=Threads::ONE
    ),
    text_signature = "(source, destination, blocks=None, destination_blocks=None, *, slots=None, \
        num_tokens=None, null_block=None, heads=None, destination_head=None, cast=None, rotary=None, \
        rotary_dim=None, backend=None, threads=1)"
)]
#[allow(clippy::too_many_arguments, reason = "Python's keywords")]
pub fn convert(
    py: Python<'_>,
    source: &Bound<'_, Cache>,
    destination: &Bound<'_, Cache>,
    blocks: Option<&Bound<'_, PyAny>>,
    destination_blocks: Option<&Bound<'_, PyAny>>,
    slots: Option<&Bound<'_, PyAny>>,
    num_tokens: Option<&Bound<'_, PyAny>>,
    null_block: Option<&Bound<'_, PyAny>>,
    heads: Option<&Bound<'_, PyRange>>,
    destination_head: Option<&Bound<'_, PyAny>>,
    cast: Option<&Bound<'_, PyAny>>,
    rotary: Option<&str>,
    rotary_dim: Option<&Bound<'_, PyAny>>,
    backend: Option<&str>,
    threads: Threads,
) -> Result<()> {
    let rotary = match (rotary, ids::optional_count("rotary_dim", rotary_dim)?) {
        (Some(rotary), channels) => Some((rotary.parse()?, channels)),
        (None, None) => None,
        (None, Some(_)) => refuse!(Value, "rotary_dim needs rotary=\"to-interleaved\" or \"to-halves\""),
    };
    let cast = cast.map(cast::Argument::new).transpose()?;
    let options = Options {
        heads: heads.map(head_range).transpose()?,
        destination_head: ids::optional_count("destination_head", destination_head)?,
        casts: Vec::new(),
        rotary,
        backend: backend.map(str::parse).transpose()?,
    };
    let blocks = blocks.map(|ids| ids::blocks("blocks", ids)).transpose()?;
    let destination_blocks =
        destination_blocks.map(|ids| ids::blocks("destination_blocks", ids)).transpose()?;
    let slots = slots.map(ids::slots).transpose()?;
    let request = match (&blocks, &destination_blocks, &slots) {
        (Some(blocks), None, None) => Request::blocks(blocks),
        (Some(from), Some(to), None) => Request::mapped(from, to),
        (None, None, Some(slots)) => Request::slots(slots),
        (None, _, None) => refuse!(Type, "give blocks or slots (an unpaged source is blocks=[0])"),
        _ => refuse!(Type, "give blocks or slots, not both"),
    };
    let tokens = ids::optional_count("num_tokens", num_tokens)?;

    let (caches, source, destination) = ((source, destination), source.get(), destination.get());
    if source.len() != destination.len() {
        refuse!(
            Value,
            "the source has {} layers but the destination has {}",
            source.len(),
            destination.len()
        );
    }
    let sources = source.open(py, "source", Access::Read)?;
    let destinations = destination.open(py, "destination", Access::Write)?;
    let paged = [&sources, &destinations].map(|layers| layers.iter().any(Layer::is_paged));
    // An unpaged cache's block 0 is not null, unless the list is the other cache's too.
    let paged = if destination_blocks.is_some() { paged } else { [true; 2] };
    let request = ids::qualify(request, tokens, ids::null_blocks(null_block, paged)?);
    let mut steps = Vec::with_capacity(sources.len());
    for (index, (source, destination)) in std::iter::zip(&sources, &destinations).enumerate() {
        let layer = cast::Layer { index, count: sources.len(), heads: source.format.shape().heads };
        let casts = cast.as_ref().map(|cast| cast.of_layer(layer)).transpose()?.unwrap_or_default();
        let recipe = Recipe::Convert(Options { casts, ..options.clone() });
        steps.push(Step { source, destination, format: destination.format, recipe });
    }
    for batch in job::run(py, &steps, request, threads)? {
        static RUN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        RUN.import(py, "kvpack._device", "run")?.call1((batch, caches, backend, threads))?;
    }
    Ok(())
}

fn head_range(heads: &Bound<'_, PyRange>) -> Result<Range<usize>> {
    // A range runs no code of the caller's, so these fail only where a number is too large.
    if heads.step().ok() != Some(1) {
        refuse!(Value, "heads is {}: its step must be 1", repr(heads)?);
    }
    let index = |bound: PyResult<isize>| usize::try_from(bound.ok()?).ok();
    match (index(heads.start()), index(heads.stop())) {
        (Some(start), Some(stop)) => Ok(start..stop),
        _ => refuse!(Index, "heads is {}, which is out of range", repr(heads)?),
    }
}

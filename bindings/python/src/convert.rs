//! Converting between any two descriptions.

use std::ops::Range;

use kvpack::{Cast, Request};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods, PyString};

use crate::cache::Cache;
use crate::error::{Result, refuse, repr, type_name};
use crate::ids;
use crate::job::{self, Step};
use crate::plans::{Options, Recipe};
use crate::tensor::Access;
use crate::threads::Threads;

/// The cast to fp8: multiply by 1 / scale in f32, saturate, and round to nearest even.
#[pyclass(frozen, get_all, module = "kvpack")]
pub struct Quantize {
    key_scale: f32,
    value_scale: f32,
}

#[pymethods]
impl Quantize {
    #[new]
    #[pyo3(signature = (key_scale=1.0, value_scale=1.0))]
    fn new(key_scale: f32, value_scale: f32) -> Self {
        Self { key_scale, value_scale }
    }

    fn __repr__(&self) -> String {
        format!("Quantize(key_scale={:?}, value_scale={:?})", self.key_scale, self.value_scale)
    }
}

/// Moves tokens from one `Cache` to another, in one pass. If both start at the same address, it is in place.
///
/// The tokens of `blocks` go to `destination_blocks`, by default the same ids, and slots past `num_tokens`
/// become zero. Or the source's token i goes to `slots[i]`, unless that is negative.
/// The source's `heads` go to the heads from `destination_head` on. `cast` allows a change of dtype: "round",
/// or a `Quantize` for fp8. `backend` forces one. `threads` is a count, or "openmp" for the process's team.
#[pyfunction]
#[pyo3(
    signature = (
        source, destination, blocks=None, destination_blocks=None, *, slots=None, num_tokens=None, heads=None,
        destination_head=None, cast=None, backend=None, threads=Threads::ONE
    ),
    text_signature = "(source, destination, blocks=None, destination_blocks=None, *, slots=None, \
        num_tokens=None, heads=None, destination_head=None, cast=None, backend=None, threads=1)"
)]
#[allow(clippy::too_many_arguments, reason = "Python's keywords")]
pub fn convert(
    py: Python<'_>,
    source: &Cache,
    destination: &Cache,
    blocks: Option<&Bound<'_, PyAny>>,
    destination_blocks: Option<&Bound<'_, PyAny>>,
    slots: Option<&Bound<'_, PyAny>>,
    num_tokens: Option<&Bound<'_, PyAny>>,
    heads: Option<&Bound<'_, PyRange>>,
    destination_head: Option<&Bound<'_, PyAny>>,
    cast: Option<&Bound<'_, PyAny>>,
    backend: Option<&str>,
    threads: Threads,
) -> Result<()> {
    let options = Options {
        heads: heads.map(head_range).transpose()?,
        destination_head: ids::optional_count("destination_head", destination_head)?,
        cast: cast.map(parse_cast).transpose()?,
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
    let request = ids::optional_count("num_tokens", num_tokens)?.map_or(request, |n| request.with_tokens(n));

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
    let steps: Vec<_> = std::iter::zip(&sources, &destinations)
        .map(|(source, destination)| Step { source, destination, format: destination.format })
        .collect();
    job::run(py, &steps, &Recipe::Convert(options), request, threads)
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

fn parse_cast(cast: &Bound<'_, PyAny>) -> Result<Cast> {
    if let Ok(quantize) = cast.cast::<Quantize>() {
        let &Quantize { key_scale, value_scale } = quantize.get();
        return Ok(Cast::Quantize { key_scale, value_scale });
    }
    match cast.cast::<PyString>() {
        Ok(name) if name == "round" => Ok(Cast::Round),
        Ok(name) => refuse!(Value, "unknown cast {}: expected \"round\" or a kvpack.Quantize", repr(name)?),
        Err(_) => refuse!(Type, "cast must be \"round\" or a kvpack.Quantize, not {}", type_name(cast)?),
    }
}

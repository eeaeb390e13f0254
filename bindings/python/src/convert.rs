//! Converting between any two descriptions, and packing vLLM's fused cache in place.

use std::ops::Range;

use kvpack::{DType, Format, Layout, Request, Tokens};
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};

use crate::cache::{Cache, Layer};
use crate::error::{Result, refuse, repr};
use crate::export::Access;
use crate::ids::{Ids, Unit};
use crate::job::Step;
use crate::plan_cache::{Options, PlanKey};
use crate::threads::Threads;
use crate::{cast, device, dtype, ids, job};

/// Moves tokens from one `Cache` to another, in one pass. If both start at the same address, it is in place,
/// and every token is read before any is written.
///
/// Either may hold torch tensors on an accelerator. The call then follows what is queued on the current stream,
/// and returns when the bytes are in place.
///
/// The tokens of `blocks` go to `destination_blocks`, by default the same ids, and slots past `num_tokens`
/// become zero. Entries equal to `null_block`, or to each list's in a pair, are neither read nor written.
/// `source_slots` may stand for `blocks`, and `slots` for `destination_blocks`. A token with a negative slot is
/// skipped. With `slots` alone, the source's token i goes to `slots[i]`.
/// The source's `heads` go to the heads from `destination_head` on. `cast` allows a change of dtype: "round",
/// `Quantize`, `Dequantize` or `Rescale`.
/// `rotary`, "to-interleaved" or "to-halves", reorders each key's channels, or its
/// first `rotary_dim`. `backend` forces one. `threads` is a count, or "openmp" for the process's team.
#[pyfunction]
#[pyo3(
    signature = (
        source, destination, blocks=None, destination_blocks=None, *, slots=None, source_slots=None, num_tokens=None,
        null_block=None, heads=None, destination_head=None, cast=None, rotary=None, rotary_dim=None, backend=None,
        threads=Threads::ONE
    ),
    text_signature = "(source, destination, blocks=None, destination_blocks=None, *, slots=None, \
        source_slots=None, num_tokens=None, null_block=None, heads=None, destination_head=None, cast=None, \
        rotary=None, rotary_dim=None, backend=None, threads=1)"
)]
#[allow(clippy::too_many_arguments, reason = "Python's keywords")]
pub fn convert<'py>(
    py: Python<'py>,
    source: &Bound<'py, Cache>,
    destination: &Bound<'py, Cache>,
    blocks: Option<&Bound<'_, PyAny>>,
    destination_blocks: Option<&Bound<'_, PyAny>>,
    slots: Option<&Bound<'_, PyAny>>,
    source_slots: Option<&Bound<'_, PyAny>>,
    num_tokens: Option<&Bound<'_, PyAny>>,
    null_block: Option<&Bound<'_, PyAny>>,
    heads: Option<&Bound<'_, PyRange>>,
    destination_head: Option<&Bound<'_, PyAny>>,
    cast: Option<&Bound<'py, PyAny>>,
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
    let arguments = (source, destination, cast, backend);
    let cast = cast.map(cast::Argument::new).transpose()?;
    let options = Options {
        heads: heads.map(head_range).transpose()?,
        destination_head: ids::optional_count("destination_head", destination_head)?,
        casts: None,
        rotary,
        backend: backend.map(str::parse).transpose()?,
    };
    let list = |name, ids: Option<_>| ids.map(|ids| Ids::new(name, ids)).transpose();
    let from = [list("blocks", blocks)?, list("source_slots", source_slots)?];
    let to = [list("destination_blocks", destination_blocks)?, list("slots", slots)?];
    let tokens = ids::optional_count("num_tokens", num_tokens)?;
    let null_blocks = ids::null_blocks(null_block)?;

    let (source, destination, count) = (source.get(), destination.get(), source.get().len());
    if source.len() != destination.len() {
        refuse!(
            Value,
            "the source has {} layers but the destination has {}",
            source.len(),
            destination.len()
        );
    }
    let mut sources = source.open(py, "source", Access::Read)?;
    let mut destinations = destination.open(py, "destination", Access::Write)?;
    let (from, to) = (within(from, &sources)?, within(to, &destinations)?);
    let request = ids::qualify(request(&from, &to)?, tokens, null_blocks);
    for (index, (source, destination)) in sources.iter_mut().zip(&mut destinations).enumerate() {
        join_if_in_place(source, destination).map_err(|refusal| refusal.in_layer(index, count))?;
    }

    let mut steps = Vec::with_capacity(count);
    for (index, (source, destination)) in std::iter::zip(&sources, &destinations).enumerate() {
        let layer = cast::Layer { index, count, heads: source.format.shape().heads };
        let casts = cast.as_ref().map(|cast| cast.of_layer(layer)).transpose()?;
        let key = PlanKey::Convert(Options { casts, ..options.clone() });
        steps.push(Step { source, destination, format: destination.format, key });
    }
    job::run(py, &steps, request, threads, Some(arguments))
}

/// The blocks and the slots that were given for one side.
type Lists = [Option<Vec<i64>>; 2];

fn within([blocks, slots]: [Option<Ids>; 2], layers: &[Layer]) -> Result<Lists> {
    let shapes = || layers.iter().map(|layer| layer.format.shape());
    Ok([
        blocks.map(|ids| ids.within(shapes(), Unit::Blocks)).transpose()?,
        slots.map(|ids| ids.within(shapes(), Unit::Slots)).transpose()?,
    ])
}

/// Two descriptions of one cache may disagree on where its values start.
fn join_if_in_place(source: &mut Layer, destination: &mut Layer) -> Result<()> {
    if source.starts() == destination.starts() || source.lowest_address() != destination.lowest_address() {
        return Ok(());
    }
    match source.device().or(destination.device()) {
        Some(device) => Err(device::not_in_place(device)),
        None => source.join().and_then(|()| destination.join()),
    }
}

fn request<'a>(from: &'a Lists, to: &'a Lists) -> Result<Request<'a>> {
    let side = |lists: &'a Lists, names: &str| match lists {
        [Some(_), Some(_)] => refuse!(Type, "give {names}, not both"),
        [blocks, slots] => {
            Result::Ok(blocks.as_deref().map(Tokens::blocks).or(slots.as_deref().map(Tokens::slots)))
        }
    };
    match (side(from, "blocks or source_slots")?, side(to, "destination_blocks or slots")?, &to[1]) {
        (Some(source), Some(destination), _) => Ok(Request::between(source, destination)),
        (Some(blocks), None, _) if from[0].is_some() => Ok(blocks.into()),
        (Some(_), None, _) => refuse!(Type, "source_slots needs destination_blocks or slots"),
        (None, _, Some(slots)) => Ok(Request::slots(slots)),
        (None, ..) => refuse!(Type, "give blocks or slots (an unpaged source is blocks=[0])"),
    }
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

/// Packs `blocks` of a fused [blocks, heads, block_size, key_dim + value_dim] cache in place.
///
/// `cache` is a tensor, or a list with one for each layer. `blocks` are ids in the request's token order.
/// `layout="auto"` is the layout that vLLM reads on this CPU. Slots past `num_tokens` become zero.
/// Negative ids past the last token are skipped, and so is any entry equal to `null_block`.
/// `key_dim` is half the last axis unless stated. `threads` is a count, or "openmp" for the process's team.
#[pyfunction]
#[pyo3(
    signature = (cache, blocks, *, layout="auto", num_tokens=None, null_block=None, key_dim=None, threads=Threads::ONE),
    text_signature = "(cache, blocks, *, layout='auto', num_tokens=None, null_block=None, key_dim=None, threads=1)"
)]
pub fn pack(
    cache: &Bound<'_, PyAny>,
    blocks: &Bound<'_, PyAny>,
    layout: &str,
    num_tokens: Option<&Bound<'_, PyAny>>,
    null_block: Option<&Bound<'_, PyAny>>,
    key_dim: Option<&Bound<'_, PyAny>>,
    threads: Threads,
) -> Result<()> {
    in_place(cache, blocks, layout, num_tokens, null_block, key_dim, threads, &PlanKey::Pack)
}

/// The inverse of `pack`: returns `blocks` from `layout` to plain order, in place.
#[pyfunction]
#[pyo3(
    signature = (cache, blocks, *, layout="auto", num_tokens=None, null_block=None, key_dim=None, threads=Threads::ONE),
    text_signature = "(cache, blocks, *, layout='auto', num_tokens=None, null_block=None, key_dim=None, threads=1)"
)]
pub fn unpack(
    cache: &Bound<'_, PyAny>,
    blocks: &Bound<'_, PyAny>,
    layout: &str,
    num_tokens: Option<&Bound<'_, PyAny>>,
    null_block: Option<&Bound<'_, PyAny>>,
    key_dim: Option<&Bound<'_, PyAny>>,
    threads: Threads,
) -> Result<()> {
    in_place(cache, blocks, layout, num_tokens, null_block, key_dim, threads, &PlanKey::Unpack)
}

#[allow(clippy::too_many_arguments, reason = "Python's keywords")]
fn in_place(
    cache: &Bound<'_, PyAny>,
    blocks: &Bound<'_, PyAny>,
    layout: &str,
    num_tokens: Option<&Bound<'_, PyAny>>,
    null_block: Option<&Bound<'_, PyAny>>,
    key_dim: Option<&Bound<'_, PyAny>>,
    threads: Threads,
    key: &PlanKey,
) -> Result<()> {
    let py = cache.py();
    let blocks = Ids::new("blocks", blocks)?;
    let tokens = ids::optional_count("num_tokens", num_tokens)?;
    let null_blocks = ids::null_blocks(null_block)?;
    let layout = (layout != "auto").then(|| layout.parse()).transpose()?;
    let layers =
        Cache::fused(cache, "head-major", "plain", key_dim, None)?.open(py, "cache", Access::Write)?;
    let blocks = blocks.within(layers.iter().map(|layer| layer.format.shape()), Unit::Blocks)?;
    let request = ids::qualify(Request::blocks(&blocks), tokens, null_blocks);

    let mut steps = Vec::with_capacity(layers.len());
    for (index, layer) in layers.iter().enumerate() {
        let packed = packed(layer, layout).map_err(|refusal| refusal.in_layer(index, layers.len()))?;
        steps.push(Step { source: layer, destination: layer, format: packed, key: key.clone() });
    }
    job::run(py, &steps, request, threads, None)
}

fn packed(layer: &Layer, layout: Option<Layout>) -> Result<Format> {
    if layer.rank() != 4 {
        refuse!(
            Value,
            "expected the 4 axes [blocks, heads, block_size, key_dim + value_dim], not {}: a latent (MLA) \
             cache is never packed, and an unpaged one goes through convert",
            layer.rank()
        );
    }
    layer.format_in(match (layout, layer.format.dtype()) {
        (Some(layout), _) => layout,
        (None, dtype @ (DType::F16 | DType::Bf16 | DType::F32)) => {
            Layout::read_by_vllm(dtype, dtype, layer.format.shape())?
        }
        (None, dtype) => refuse!(
            Value,
            "layout=\"auto\" cannot decide for a tensor of {}, whose layout depends on the model's \
             dtype: name one, or ask kvpack.vllm_layout",
            dtype::python_name(dtype)
        ),
    })
}

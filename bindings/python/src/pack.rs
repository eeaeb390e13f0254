//! Packing and unpacking vLLM's fused cache in place.

use kvpack::{DType, Format, Layout, Request};
use pyo3::prelude::*;

use crate::cache::{Cache, Layer};
use crate::error::{Result, refuse};
use crate::export::Access;
use crate::ids::{Ids, Unit};
use crate::plans::Recipe;
use crate::step::Step;
use crate::threads::Threads;
use crate::{ids, job, names};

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
    in_place(cache, blocks, layout, num_tokens, null_block, key_dim, threads, &Recipe::Pack)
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
    in_place(cache, blocks, layout, num_tokens, null_block, key_dim, threads, &Recipe::Unpack)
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
    recipe: &Recipe,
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
        steps.push(Step { source: layer, destination: layer, format: packed, recipe: recipe.clone() });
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
            names::python_name(dtype)
        ),
    })
}

//! `kvpack.vllm.reshape_and_cache`, which runs for every layer of every decoded token.

use kvpack::{Cast, DType, Format, Layout, Order, Request};
use pyo3::prelude::*;

use crate::cache::Layer;
use crate::error::{Result, refuse};
use crate::export::Access;
use crate::job::Step;
use crate::plan_cache::PlanKey;
use crate::tensor::Tensor;
use crate::threads::Threads;
use crate::{dtype, ids, job};

/// vLLM's names for a cache's type, and the type where it is fp8.
const KV_CACHE_DTYPES: [(&str, Option<DType>); 6] = [
    ("auto", None),
    ("bfloat16", None),
    ("float16", None),
    ("fp8", Some(DType::F8E4M3)),
    ("fp8_e4m3", Some(DType::F8E4M3)),
    ("fp8_e5m2", Some(DType::F8E5M2)),
];

/// A drop-in for vLLM's `cpu_attn_reshape_and_cache`, which runs on the same OpenMP team.
///
/// Token `i` of `key` and `value`, `[tokens, heads, dim]`, goes to slot `slot_mapping[i]` of the packed
/// `[blocks, heads, block_size, dim]` caches. Negative slots are skipped. The scales apply only to fp8.
#[pyfunction]
#[pyo3(signature = (key, value, key_cache, value_cache, slot_mapping, isa, k_scale=1.0, v_scale=1.0, kv_cache_dtype="auto"))]
#[allow(clippy::too_many_arguments, reason = "they are vLLM's")]
pub fn reshape_and_cache(
    key: &Bound<'_, PyAny>,
    value: &Bound<'_, PyAny>,
    key_cache: &Bound<'_, PyAny>,
    value_cache: &Bound<'_, PyAny>,
    slot_mapping: &Bound<'_, PyAny>,
    isa: &str,
    k_scale: f32,
    v_scale: f32,
    kv_cache_dtype: &str,
) -> Result<()> {
    let py = key.py();
    let Some(&(_, stated)) = KV_CACHE_DTYPES.iter().find(|known| known.0 == kv_cache_dtype) else {
        let known = KV_CACHE_DTYPES.map(|known| known.0).join(", ");
        refuse!(Value, "unknown kv_cache_dtype {kv_cache_dtype:?}: expected one of {known}");
    };
    let slots = ids::list("slot_mapping", slot_mapping)?;
    let key = open("key", key, Some(3), Access::Read)?;
    let tokens @ 1.. = key.axes()[0].len else { return Ok(()) };
    // Like vLLM's op, ignore the padding of a longer mapping.
    if slots.len() < tokens {
        refuse!(Value, "slot_mapping has {} slots for {tokens} tokens", slots.len());
    }
    let cast = stated.map(|_| Cast::Quantize { key_scale: k_scale, value_scale: v_scale });

    let source = Layer::split(key, open("value", value, None, Access::Read)?, Order::TokenMajor, None)
        .map_err(|refusal| refusal.about("key and value"))?;
    let key_cache = open("key_cache", key_cache, Some(4), Access::Write)?;
    let value_cache = open("value_cache", value_cache, None, Access::Write)?;
    // Unlike the `dtype` of a `Cache`, vLLM's name restates only bytes.
    for cache in [&key_cache, &value_cache] {
        let own = dtype::held_by(cache.element(), None)?;
        if let Some(stated) = stated.filter(|&stated| own != stated && !dtype::is_bits(own)) {
            refuse!(Type, "the caches: a tensor of {} cannot hold {stated}", dtype::python_name(own));
        }
    }
    let caches = Layer::split(key_cache, value_cache, Order::HeadMajor, stated)
        .map_err(|refusal| refusal.about("the caches"))?;
    let layout = layout_of(isa, &caches.format)?;
    let packed = caches.format_in(layout).map_err(|refusal| refusal.about("the caches"))?;

    let step =
        Step { source: &source, destination: &caches, format: packed, key: PlanKey::ReshapeAndCache(cast) };
    job::run(py, &[step], Request::slots(&slots[..tokens]), Threads::OpenMp, None)
}

/// What vLLM's op writes on this CPU when it is given `isa`.
fn layout_of(isa: &str, cache: &Format) -> Result<Layout> {
    Ok(match (isa, cache.dtype()) {
        ("amx", _) => Layout::Amx,
        ("amx_fp8", _) => Layout::AmxFp8,
        ("neon", bf16 @ DType::Bf16)
            if Layout::read_by_vllm(bf16, bf16, cache.shape())? == Layout::Bfmmla =>
        {
            Layout::Bfmmla
        }
        ("neon" | "rvv" | "vec" | "vec16" | "vsx" | "vxe", _) => Layout::Vec,
        _ => refuse!(
            Value,
            "unknown isa {isa:?}: expected one of amx, amx_fp8, neon, rvv, vec, vec16, vsx, vxe"
        ),
    })
}

fn open(name: &str, object: &Bound<'_, PyAny>, axes: Option<usize>, access: Access) -> Result<Tensor> {
    let tensor = Tensor::new(object, access).map_err(|refusal| refusal.about(name))?;
    if let Some(axes) = axes.filter(|&axes| axes != tensor.axes().len()) {
        refuse!(Value, "{name} has {} axes: expected {axes}", tensor.axes().len());
    }
    Ok(tensor)
}

//! The work of `kvpack.vllm.reshape_and_cache`, which runs for every layer of every decoded token.

use kvpack::{Cast, Layout, Order, Request};
use pyo3::prelude::*;

use crate::cache::Layer;
use crate::error::{Refusal, Result, refuse, type_name};
use crate::export::is_tensor;
use crate::ids;
use crate::job::{self, Step};
use crate::plans::Recipe;
use crate::tensor::{Access, Tensor};
use crate::threads::Threads;

/// `fp8` is the caches' element type, the key's scale and the value's.
#[pyfunction]
#[pyo3(name = "_reshape_and_cache", signature = (key, value, key_cache, value_cache, slot_mapping, isa, fp8, /))]
pub fn reshape_and_cache(
    key: &Bound<'_, PyAny>,
    value: &Bound<'_, PyAny>,
    key_cache: &Bound<'_, PyAny>,
    value_cache: &Bound<'_, PyAny>,
    slot_mapping: &Bound<'_, PyAny>,
    isa: &str,
    fp8: Option<(Bound<'_, PyAny>, f32, f32)>,
) -> Result<()> {
    let py = key.py();
    let stated = fp8.as_ref().map(|fp8| Result::Ok(fp8.0.extract::<&str>()?.parse()?)).transpose()?;
    let cast = fp8.map(|(_, key_scale, value_scale)| Cast::Quantize { key_scale, value_scale });

    let key = match open("key", key, Some(3), Access::Read) {
        // A batch without tokens may come as a tensor that has no memory to share.
        Err(refusal) if !matches!(refusal, Refusal::Python(_)) && has_no_tokens(key)? => return Ok(()),
        key => key?,
    };
    let slot_mapping = open("slot_mapping", slot_mapping, Some(1), Access::Read)?;
    let (tokens, slots) = (key.axes()[0].len, slot_mapping.axes()[0].len);
    if slots < tokens {
        refuse!(Value, "slot_mapping has {slots} slots for {tokens} tokens");
    }
    if tokens == 0 {
        return Ok(());
    }
    // Like vLLM's op, ignore the padding of a longer mapping.
    let slots =
        ids::from_tensor(&slot_mapping, tokens, Ok).map_err(|refusal| refusal.about("slot_mapping"))?;

    let source = Layer::split(key, open("value", value, None, Access::Read)?, Order::TokenMajor, None)
        .map_err(|refusal| refusal.about("key and value"))?;
    let key_cache = open("key_cache", key_cache, Some(4), Access::Write)?;
    let value_cache = open("value_cache", value_cache, None, Access::Write)?;
    let caches = Layer::split(key_cache, value_cache, Order::HeadMajor, stated)
        .map_err(|refusal| refusal.about("the caches"))?;
    let layout = Layout::of_vllm_isa(isa, caches.format.dtype(), caches.format.shape())?;
    let packed = caches.format_in(layout).map_err(|refusal| refusal.about("the caches"))?;

    let step =
        Step { source: &source, destination: &caches, format: packed, recipe: Recipe::ReshapeAndCache(cast) };
    job::run(py, &[step], Request::slots(&slots), Threads::OpenMp).map(drop)
}

fn open(name: &str, object: &Bound<'_, PyAny>, axes: Option<usize>, access: Access) -> Result<Tensor> {
    if !is_tensor(object)? {
        refuse!(Type, "{name} must be a tensor, not {}", type_name(object)?);
    }
    let tensor = Tensor::new(object, access).map_err(|refusal| refusal.about(name))?;
    if let Some(axes) = axes.filter(|&axes| axes != tensor.axes().len()) {
        refuse!(Value, "{name} has {} axes: expected {axes}", tensor.axes().len());
    }
    Ok(tensor)
}

fn has_no_tokens(key: &Bound<'_, PyAny>) -> PyResult<bool> {
    let shape = key.getattr_opt("shape")?.map(|shape| shape.extract::<Vec<usize>>()).transpose()?;
    Ok(matches!(shape.as_deref(), Some([0, _, _])))
}

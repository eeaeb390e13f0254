//! Decode attention over one layer's cache.

use kvpack::{Attention, Buffer, BufferMut, DType};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::cache::Cache;
use crate::error::{Refusal, Result, refuse};
use crate::export::Access;
use crate::ids::Table;
use crate::tensor::Tensor;
use crate::threads::Threads;
use crate::{cast, dtype, ids, job};

/// Writes decode attention over `cache`, a `Cache` of one layer in any layout, to `out`.
///
/// `query` and `out` are [tokens, query_heads, dim], in float16, bfloat16 or float32. `block_tables` is
/// [requests, width], and `lengths` counts each request's tokens, its queries' own included. `query_starts` says
/// where each request's tokens start and where the last end, by default one for each. Several are causal among
/// themselves. `scale` is 1 / sqrt(dim) unless given, and `window` counts the query's own token. `sinks` has a logit
/// for each query head. `cast` is the `Dequantize` of an 8-bit cache. `backend` and `threads` are as for `convert`.
#[pyfunction]
#[pyo3(
    signature = (
        query, cache, block_tables, lengths, *, out, query_starts=None, scale=None, window=None, soft_cap=None,
        sinks=None, cast=None, backend=None, threads=Threads::ONE
    ),
    text_signature = "(query, cache, block_tables, lengths, *, out, query_starts=None, scale=None, window=None, \
        soft_cap=None, sinks=None, cast=None, backend=None, threads=1)"
)]
#[allow(clippy::too_many_arguments, reason = "Python's keywords")]
pub fn attend(
    query: &Bound<'_, PyAny>,
    cache: &Bound<'_, Cache>,
    block_tables: &Bound<'_, PyAny>,
    lengths: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
    query_starts: Option<&Bound<'_, PyAny>>,
    scale: Option<f32>,
    window: Option<&Bound<'_, PyAny>>,
    soft_cap: Option<f32>,
    sinks: Option<&Bound<'_, PyAny>>,
    cast: Option<&Bound<'_, PyAny>>,
    backend: Option<&str>,
    threads: Threads,
) -> Result<()> {
    let (py, cache) = (query.py(), cache.get());
    let (window, sinks) = (ids::optional_count("window", window)?, sinks.map(logits).transpose()?);
    let lengths = ids::list("lengths", lengths)?;
    let starts = query_starts.map(|starts| ids::list("query_starts", starts)).transpose()?;
    let mut table =
        Table::new(block_tables, lengths.len()).map_err(|refusal| refusal.about("block_tables"))?;
    if cache.len() != 1 {
        refuse!(Value, "cache has {} layers: attention reads a Cache of one", cache.len());
    }
    let layer = &cache.open(py, "cache", Access::Read)?[0];
    if let Some(device) = layer.device() {
        refuse!(Value, "cache: the tensor is on {device}: it must be in CPU memory");
    }
    let shape = layer.format.shape();
    let query = Rows::open(query, shape.key_dim, Access::Read).map_err(|refusal| refusal.about("query"))?;
    let out = Rows::open(out, shape.value_dim, Access::Write).map_err(|refusal| refusal.about("out"))?;
    let [tokens, query_heads] = query.lens;
    if out.lens != query.lens {
        refuse!(Value, "[tokens, query_heads] is {:?} in query but {:?} in out", query.lens, out.lens);
    }
    match starts.as_ref().map(|starts| starts.last()) {
        Some(Some(&end)) if end > tokens as i64 => {
            refuse!(Value, "query_starts ends at {end}, but query has {tokens} tokens")
        }
        None if tokens != lengths.len() => refuse!(
            Value,
            "query has {tokens} tokens for {} requests: give query_starts, unless each has one",
            lengths.len()
        ),
        _ => {}
    }

    let mut builder = Attention::builder(layer.format, query_heads, query.dtype)
        .output(out.dtype)
        .strides(query.strides, out.strides);
    if let Some(cast) = cast {
        let casts =
            cast::Argument::new(cast)?.of_layer(cast::Layer { index: 0, count: 1, heads: shape.heads })?;
        builder = if let [cast] = *casts {
            builder.cast(cast)
        } else {
            builder.cast_by_head(casts.iter().copied())
        };
    }
    builder = scale.into_iter().fold(builder, |builder, scale| builder.scale(scale));
    builder = window.into_iter().fold(builder, |builder, window| builder.window(window));
    builder = soft_cap.into_iter().fold(builder, |builder, cap| builder.soft_cap(cap));
    builder = sinks.into_iter().fold(builder, |builder, sinks| builder.sinks(sinks));
    builder = backend
        .map(str::parse)
        .transpose()?
        .into_iter()
        .fold(builder, |builder, backend| builder.backend(backend));
    let attention = builder.build()?;

    let batch = table.batch(&lengths, shape.block_size).map_err(|refusal| refusal.about("block_tables"))?;
    let batch = starts.as_ref().map_or(batch, |starts| batch.with_query_starts(starts));
    let (keys, values) = layer.memory();
    // SAFETY: the elements that the strides name are those of tensors in CPU memory, which outlive the job, and `out` is
    // writable. As with any library's kernel, other Python threads must leave them alone meanwhile.
    let job = unsafe {
        let cache = Buffer::from_raw(keys, values.map(<*mut _>::cast_const));
        attention.job(
            Buffer::from_raw(query.tensor.bytes(), None),
            cache,
            batch,
            BufferMut::from_raw(out.tensor.bytes(), None),
        )
    }?;
    job::mark_written(&PyList::new(py, out.tensor.torch().as_slice())?)?;
    py.detach(|| threads.run(job));
    Ok(())
}

/// A `[tokens, query_heads, dim]` tensor, with the lengths and strides of its first two axes.
struct Rows {
    tensor: Tensor,
    dtype: DType,
    lens: [usize; 2],
    strides: [usize; 2],
}

impl Rows {
    fn open(object: &Bound<'_, PyAny>, dim: usize, access: Access) -> Result<Self> {
        let tensor = Tensor::new(object, access)?;
        let dtype = dtype::held_by(tensor.element(), None)?;
        if !matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) {
            refuse!(Type, "expected float16, bfloat16 or float32, not {}", dtype::describe(tensor.element()));
        }
        let &[token, head, channel] = tensor.axes() else {
            refuse!(Value, "expected [tokens, query_heads, dim], not {} axes", tensor.axes().len());
        };
        // A latent cache has no values, and is refused for that.
        if channel.len != dim && dim > 0 {
            refuse!(Value, "its rows have {} channels, but the cache's have {dim}", channel.len);
        }
        if token.len > 0 && ((channel.len > 1 && channel.stride != 1) || token.stride < 0 || head.stride < 0)
        {
            let strides = [token, head, channel].map(|axis| axis.stride);
            refuse!(Value, "rows must be dense and no stride negative, but the strides are {strides:?}");
        }
        let axes = [token, head];
        Ok(Self {
            tensor,
            dtype,
            lens: axes.map(|axis| axis.len),
            strides: axes.map(|axis| axis.stride.unsigned_abs()),
        })
    }
}

/// A sequence of numbers, or an array of any library, type and device.
fn logits(sinks: &Bound<'_, PyAny>) -> Result<Vec<f32>> {
    let listed =
        sinks.getattr_opt(intern!(sinks.py(), "tolist"))?.map(|method| method.call0()).transpose()?;
    listed.as_ref().unwrap_or(sinks).extract().map_err(|error| {
        match crate::error::is_native_refusal(sinks.py(), &error) {
            true => Refusal::Type(
                "sinks: expected a flat list or array of numbers, one for each query head".to_owned(),
            ),
            false => error.into(),
        }
    })
}

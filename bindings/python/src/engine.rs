//! What an engine expects of its cache.

use kvpack::{Layout, Shape};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::error::Result;
use crate::{dtype, ids};

/// The KV heads that `rank` holds when a model's `heads` are shared out over `ranks` tensor-parallel ranks.
#[pyfunction]
pub fn heads_of_rank<'py>(
    heads: &Bound<'py, PyAny>,
    ranks: &Bound<'py, PyAny>,
    rank: &Bound<'py, PyAny>,
) -> Result<Bound<'py, PyRange>> {
    let held = kvpack::heads_of_rank(
        ids::count("heads", heads)?,
        ids::count("ranks", ranks)?,
        ids::count("rank", rank)?,
    )?;
    Ok(PyRange::new(heads.py(), held.start as isize, held.end as isize)?)
}

/// The layout that vLLM reads on this CPU. The cache's dtype is the model's, and `value_dim` is `key_dim`,
/// unless stated.
#[pyfunction]
#[pyo3(signature = (model_dtype, cache_dtype=None, *, block_size, key_dim, value_dim=None))]
pub fn vllm_layout(
    model_dtype: &Bound<'_, PyAny>,
    cache_dtype: Option<&Bound<'_, PyAny>>,
    block_size: &Bound<'_, PyAny>,
    key_dim: &Bound<'_, PyAny>,
    value_dim: Option<&Bound<'_, PyAny>>,
) -> Result<&'static str> {
    let model = dtype::parse(model_dtype)?;
    let cache = cache_dtype.map_or(Ok(model), dtype::parse)?;
    let (block_size, key_dim) = (ids::count("block_size", block_size)?, ids::count("key_dim", key_dim)?);
    let value_dim = ids::optional_count("value_dim", value_dim)?.unwrap_or(key_dim);
    let shape = Shape { blocks: 1, heads: 1, block_size, key_dim, value_dim };
    Ok(Layout::read_by_vllm(model, cache, shape)?.name())
}

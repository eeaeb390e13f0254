//! The functions that only answer: which backends there are, and what an engine expects of its cache.

use kvpack::{Layout, Shape};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::error::Result;
use crate::{dtype, ids};

/// A backend's state when it was asked for.
#[pyclass(frozen, get_all, module = "kvpack")]
pub struct Backend {
    /// What `convert` and KVPACK_BACKEND call it.
    name: &'static str,
    /// Whether it can run here.
    available: bool,
    /// Why it cannot run or, from `selected_backend`, why it was chosen.
    reason: Option<String>,
}

impl Backend {
    fn new(backend: kvpack::Backend, state: kvpack::Result<()>) -> Self {
        let reason = state.err().map(|error| match error {
            kvpack::Error::BackendUnavailable { reason, .. } => reason.to_owned(),
            other => other.to_string(),
        });
        Self { name: backend.name(), available: reason.is_none(), reason }
    }
}

#[pymethods]
impl Backend {
    fn __repr__(&self) -> String {
        let state = if self.available { "available" } else { "not available" };
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        format!("<kvpack.Backend {}: {state}{reason}>", self.name)
    }
}

/// Every backend, whether or not it can run here.
#[pyfunction]
pub fn backends() -> Vec<Backend> {
    kvpack::Backend::ALL.iter().map(|&backend| Backend::new(backend, backend.available())).collect()
}

/// The backend that calls use unless they force another: KVPACK_BACKEND's, or the fastest available.
#[pyfunction]
pub fn selected_backend() -> Result<Backend> {
    let selection = kvpack::Backend::selected()?;
    Ok(Backend { name: selection.backend.name(), available: true, reason: Some(selection.reason.clone()) })
}

/// Asks the operating system for any permission that a backend needs, and gives its state afterwards.
///
/// Only "amx" needs one. Linux grants it to the whole process, so kvpack never asks unless told to.
#[pyfunction]
pub fn enable_backend(name: &str) -> Result<Backend> {
    let backend: kvpack::Backend = name.parse()?;
    Ok(Backend::new(backend, backend.enable()))
}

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

//! Telling torch that tensors are written, so that `backward()` refuses the values that it saved from them.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

use crate::error::is_refusal;

/// Bumps the version counter of each torch tensor that has one. Inference tensors have none.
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

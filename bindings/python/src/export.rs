//! Getting a DLPack export from an object, and refusing what DLPack would hide.

use dlpark::ffi::{DLDataType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::{PyException, PyMemoryError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyType};

use crate::dtype;
use crate::error::{Refusal, Result, is_refusal, refuse, text, type_name};

/// An object's memory, and what its library knows beyond DLPack.
pub struct Export {
    pub dlpack: ImportedDlpack,
    /// The true element type, where integers were exported in its place.
    pub element: Option<DLDataType>,
    /// The elements from the first to the end of the allocation.
    pub room: Option<usize>,
    pub writable: Writable,
    /// The object, if it is torch's.
    pub torch: Option<Py<PyAny>>,
}

/// What the absence of DLPack's read-only flag means.
#[derive(Clone, Copy)]
pub enum Writable {
    Yes,
    /// The library has no such notion, and the memory is not its own.
    UnlessProtected,
    Unknown,
}

pub fn export(object: &Bound<'_, PyAny>) -> Result<Export> {
    static TENSOR: LoadedType = LoadedType::new("torch", "Tensor");
    static ARRAY: LoadedType = LoadedType::new("numpy", "ndarray");

    let export = if TENSOR.includes(object)? {
        from_torch(object)
    } else if ARRAY.includes(object)? {
        from_numpy(object)
    } else if object.hasattr(intern!(object.py(), "__dlpack__"))? {
        from_any(object)
    } else {
        refuse!(Type, "expected a torch tensor or a NumPy array, not {}", type_name(object)?);
    };
    match export {
        // Libraries refuse with BufferError, RuntimeError and classes of their own.
        Err(Refusal::Python(error))
            if error.is_instance_of::<PyException>(object.py())
                && !error.is_instance_of::<PyMemoryError>(object.py()) =>
        {
            let reason = text(error.value(object.py()))?;
            let reason = reason.lines().next().unwrap_or_default();
            Err(Refusal::Caused(format!("the tensor cannot be shared: {reason}"), error))
        }
        export => export,
    }
}

fn from_any(object: &Bound<'_, PyAny>) -> Result<Export> {
    let dlpack = call_dlpack(object)?;
    let writable = if let ImportedDlpack::Versioned(_) = dlpack { Writable::Yes } else { Writable::Unknown };
    Ok(Export { dlpack, element: None, room: None, writable, torch: None })
}

/// torch's `__dlpack__` costs as much as packing a tile. Its C exchange API is quick, but checks nothing.
fn from_torch(tensor: &Bound<'_, PyAny>) -> Result<Export> {
    let py = tensor.py();
    if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        refuse!(Value, "the tensor is on {}: it must be in CPU memory", text(&tensor.getattr("device")?)?);
    }
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        refuse!(Value, "the tensor requires grad: pass tensor.detach()");
    }
    // The conjugate bit is only on complex tensors, which are refused for their dtype.
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        refuse!(Value, "the tensor has its negative bit set, so its memory does not hold its values");
    }
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let room = room_in_storage(tensor, &storage)?;
    let is_torchs_own = storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
    let writable = if is_torchs_own { Writable::Yes } else { Writable::UnlessProtected };

    let exchanged = ExchangeApi::from_object(tensor.as_borrowed())
        .and_then(|api| api.map(|api| api.import_managed_no_sync(tensor.as_borrowed())).transpose());
    let dlpack = match exchanged {
        Ok(Some(exchanged)) => ImportedDlpack::Versioned(exchanged.into_parts().0),
        Err(error) if !is_refusal(py, &error) => return Err(error.into()),
        _ => call_dlpack(tensor)?,
    };
    Ok(Export { dlpack, element: None, room: Some(room), writable, torch: Some(tensor.clone().unbind()) })
}

/// A storage can be shrunk or freed under its tensors, and that of a fake or zero tensor has no memory.
fn room_in_storage(tensor: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = tensor.py();
    let number = |object: &Bound<'_, PyAny>, method: &Bound<'_, PyString>| {
        object.call_method0(method)?.extract::<usize>()
    };
    if number(storage, intern!(py, "data_ptr"))? == 0 {
        return Ok(0);
    }
    let elements =
        number(storage, intern!(py, "nbytes"))? / number(tensor, intern!(py, "element_size"))?.max(1);
    Ok(elements.saturating_sub(number(tensor, intern!(py, "storage_offset"))?))
}

/// NumPy exports none of ml_dtypes' types, so they go as a view of integers.
fn from_numpy(array: &Bound<'_, PyAny>) -> Result<Export> {
    let py = array.py();
    let descriptor = array.getattr(intern!(py, "dtype"))?;
    if !descriptor.getattr(intern!(py, "isnative"))?.is_truthy()? {
        refuse!(Type, "the array's dtype {} is not in this machine's byte order", text(&descriptor)?);
    }
    let name = descriptor.getattr(intern!(py, "type"))?.getattr(intern!(py, "__name__"))?;
    let name: &str = name.extract()?;
    let element = dtype::float_element(name);
    let dlpack = match (name, element) {
        ("float16" | "float32", _) => call_dlpack(array)?,
        (_, Some(DLDataType { bits, .. })) => {
            let integers = if bits == 8 { intern!(py, "u1") } else { intern!(py, "u2") };
            call_dlpack(&array.call_method1(intern!(py, "view"), (integers,))?)?
        }
        _ if matches!(descriptor.getattr(intern!(py, "kind"))?.extract()?, 'i' | 'u') => call_dlpack(array)?,
        _ => return Err(dtype::unsupported(name)),
    };
    // Before it had the flag, NumPy refused to export a read-only array.
    Ok(Export { dlpack, element, room: None, writable: Writable::Yes, torch: None })
}

/// Skips `__dlpack_device__`, which is slow, and for pinned memory disagrees with the export.
fn call_dlpack(object: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
    static KEYWORDS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = object.py();
    let method = intern!(py, "__dlpack__");
    let keywords = KEYWORDS.get_or_try_init(py, || {
        let keywords = PyDict::new(py);
        keywords.set_item(intern!(py, "max_version"), (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
        keywords.set_item(intern!(py, "copy"), false)?;
        PyResult::Ok(keywords.unbind())
    })?;
    let capsule = match object.call_method(method, (), Some(keywords.bind(py))) {
        // Libraries from before DLPack 1.0 know neither keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0(method)?,
        capsule => capsule?,
    };
    from_dlpack(capsule.as_borrowed(), None, None)
}

/// A type from a module that kvpack never imports itself.
struct LoadedType {
    module: &'static str,
    name: &'static str,
    found: PyOnceLock<Py<PyType>>,
}

impl LoadedType {
    const fn new(module: &'static str, name: &'static str) -> Self {
        Self { module, name, found: PyOnceLock::new() }
    }

    fn includes(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        if self.found.get(py).is_none()
            && let Some(module) = MODULES.import(py, "sys", "modules")?.get_item(self.module)?
            && let Some(Ok(found)) = module.getattr_opt(self.name)?.map(Bound::cast_into::<PyType>)
        {
            self.found.get_or_init(py, || found.unbind());
        }
        self.found.get(py).map_or(Ok(false), |found| object.get_type().is_subclass(found.bind(py)))
    }
}

//! Getting a DLPack export from an object, and refusing what DLPack would hide.

mod torch;

use dlpark::ffi::{DLDataType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLTensor};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use pyo3::exceptions::{PyException, PyMemoryError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use crate::dtype;
use crate::error::{Refusal, Result, refuse, text, type_name};
use crate::tensor::Access;
use torch::Torch;

/// An object's memory, and what its library knows beyond DLPack.
pub struct Export {
    pub dlpack: Dlpack,
    /// The true element type, where integers were exported in its place.
    pub element: Option<DLDataType>,
    pub writable: Writable,
    /// torch's name for its accelerator. The CPU must never use such a tensor's addresses.
    pub device: Option<String>,
    pub torch: Option<Torch>,
}

pub enum Dlpack {
    Owned(ImportedDlpack),
    /// Its shape and strides are the torch tensor's own, and last only until Python code next runs.
    Lent(DLTensor),
    /// Its shape and strides are in the vectors.
    Described {
        tensor: DLTensor,
        _axes: [Vec<i64>; 2],
    },
}

impl Dlpack {
    /// # Safety
    ///
    /// No Python code may have run since the export, nor may any while the view is used.
    pub unsafe fn view(&self) -> std::result::Result<TensorRef<'_>, dlpark::tensor::Error> {
        match self {
            Self::Owned(owned) => owned.validate(),
            // SAFETY: torch filled it in, and nothing has had the chance to change or free the tensor.
            Self::Lent(lent) => unsafe { TensorRef::from_raw(lent) },
            // SAFETY: it has as many axes as its vectors, which are alive.
            Self::Described { tensor, .. } => unsafe { TensorRef::from_raw(tensor) },
        }
    }

    pub fn flags(&self) -> DlpackFlags {
        if let Self::Owned(owned) = self { owned.flags() } else { DlpackFlags::empty() }
    }
}

/// What the absence of DLPack's read-only flag means.
#[derive(Clone, Copy)]
pub enum Writable {
    Yes,
    /// The library has no such notion, and the memory is not its own.
    UnlessProtected,
    Unknown,
}

static TENSOR: LoadedType = LoadedType::new("torch", "Tensor");
static ARRAY: LoadedType = LoadedType::new("numpy", "ndarray");

/// Whether it offers DLPack.
pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(TENSOR.is_type_of(object) || object.hasattr(intern!(object.py(), "__dlpack__"))?)
}

/// A copy in CPU memory, if it is a torch tensor on an accelerator.
pub fn fetched<'py>(object: &Bound<'py, PyAny>) -> Result<Option<Bound<'py, PyAny>>> {
    let is_away = TENSOR.includes(object)? && torch::accelerator(object)?.is_some();
    Ok(is_away.then(|| object.call_method0("cpu")).transpose()?)
}

pub fn export(object: &Bound<'_, PyAny>, access: Access) -> Result<Export> {
    let export = if TENSOR.includes(object)? {
        torch::export(object, access)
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
    Ok(Export { dlpack: Dlpack::Owned(dlpack), element: None, writable, device: None, torch: None })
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
    Ok(Export { dlpack: Dlpack::Owned(dlpack), element, writable: Writable::Yes, device: None, torch: None })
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

    /// Whether the object has exactly this type. It is false until [`includes`](Self::includes) has found that.
    fn is_type_of(&self, object: &Bound<'_, PyAny>) -> bool {
        self.found.get(object.py()).is_some_and(|found| found.as_ptr() == object.get_type_ptr().cast())
    }

    fn includes(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        if self.is_type_of(object) {
            return Ok(true);
        }
        if self.found.get(py).is_none()
            && let Some(module) = MODULES.import(py, "sys", "modules")?.get_item(self.module)?
            && let Some(Ok(found)) = module.getattr_opt(self.name)?.map(Bound::cast_into::<PyType>)
        {
            self.found.get_or_init(py, || found.unbind());
        }
        self.found.get(py).map_or(Ok(false), |found| object.get_type().is_subclass(found.bind(py)))
    }
}

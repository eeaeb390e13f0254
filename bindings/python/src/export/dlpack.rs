//! An export, whichever library it comes from.

use dlpark::ffi::{DLDataType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLTensor};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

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

/// A torch tensor, and where it lies in its storage.
pub struct Torch {
    pub tensor: Py<PyAny>,
    /// Keeps the memory alive, even if the tensor is given another storage.
    pub(super) _storage: Py<PyAny>,
    pub(super) storage_bytes: usize,
    /// In elements.
    pub(super) offset: usize,
}

impl Torch {
    /// The elements of `size` bytes from the first, at `start`, to the end of the storage.
    ///
    /// A storage can be shrunk or freed under its tensors, and that of a fake or zero tensor has no memory.
    pub fn room(&self, start: *mut u8, size: usize) -> usize {
        let has_memory = start.addr() > self.offset.saturating_mul(size);
        if has_memory { (self.storage_bytes / size).saturating_sub(self.offset) } else { 0 }
    }
}

/// Skips `__dlpack_device__`, which is slow, and for pinned memory disagrees with the export.
pub(super) fn call_dlpack(object: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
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

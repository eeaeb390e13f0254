//! Getting a DLPack export from an object, and refusing what DLPack would hide.

use dlpark::ffi::{
    DLDataType, DLDeviceType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
    DLPackDLTensorFromPyObjectNoSync as Lender, DLPackExchangeAPI, DLTensor,
};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use pyo3::exceptions::{PyException, PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyCapsule, PyDict, PyString, PyType};
use pyo3::{ffi, intern};

use crate::dtype;
use crate::error::{Refusal, Result, is_refusal, refuse, text, type_name};

/// Whether it offers DLPack.
pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(TENSOR.is_type_of(object) || object.hasattr(intern!(object.py(), "__dlpack__"))?)
}

pub fn export(object: &Bound<'_, PyAny>, access: Access) -> Result<Export> {
    let export = if TENSOR.includes(object)? {
        from_torch(object, access)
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
    _storage: Py<PyAny>,
    storage_bytes: usize,
    /// In elements.
    offset: usize,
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

fn from_torch(tensor: &Bound<'_, PyAny>, access: Access) -> Result<Export> {
    // A subclass may claim any device. A plain tensor is asked only if its export does not settle it.
    let mut failure = None;
    if TENSOR.is_type_of(tensor) {
        match share(tensor, access, true, None) {
            Ok(export @ Export { dlpack: Dlpack::Lent(DLTensor { device, .. }), .. }) => {
                match device.device_type {
                    DLDeviceType::CPU => return Ok(export),
                    DLDeviceType::CUDA => {
                        return Ok(Export { device: Some(format!("cuda:{}", device.device_id)), ..export });
                    }
                    _ => {}
                }
            }
            Err(Refusal::Python(error)) if !is_refusal(tensor.py(), &error) => return Err(error.into()),
            other => failure = other.err(),
        }
    }
    // Asking runs Python, which ends a loan.
    match (accelerator(tensor)?, failure) {
        (None, Some(failure)) => Err(failure),
        (device, _) => share(tensor, access, false, device),
    }
}

/// Its device, unless that is the CPU.
fn accelerator(tensor: &Bound<'_, PyAny>) -> Result<Option<String>> {
    if tensor.getattr(intern!(tensor.py(), "is_cpu"))?.is_truthy()? {
        return Ok(None);
    }
    match text(&tensor.getattr(intern!(tensor.py(), "device"))?)? {
        device if device == "meta" => {
            refuse!(Value, "the tensor is on meta: it must be in CPU memory or a device's")
        }
        device => Ok(Some(device)),
    }
}

/// torch's `__dlpack__` costs as much as packing a tile. Its C exchange API is quick, but checks nothing.
fn share(
    tensor: &Bound<'_, PyAny>,
    access: Access,
    is_plain: bool,
    device: Option<String>,
) -> Result<Export> {
    static IS_NEG: Method = Method::new("is_neg");
    static UNTYPED_STORAGE: Method = Method::new("untyped_storage");
    static RESIZABLE: Method = Method::new("resizable");
    static STORAGE_OFFSET: Method = Method::new("storage_offset");

    let py = tensor.py();
    let detached = match (tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?, access) {
        (false, _) => None,
        (true, Access::Read) => Some(tensor.call_method0(intern!(py, "detach"))?),
        (true, Access::Write) => {
            refuse!(Value, "the tensor requires grad, and would be written: pass tensor.detach()")
        }
    };
    let (tensor, is_plain) = (detached.as_ref().unwrap_or(tensor), is_plain && detached.is_none());
    // The conjugate bit is only on complex tensors, which are refused for their dtype.
    if IS_NEG.call(tensor, is_plain)?.is_truthy()? {
        refuse!(Value, "the tensor has its negative bit set, so its memory does not hold its values");
    }
    let storage = UNTYPED_STORAGE.call(tensor, is_plain)?;
    let is_torchs_own = access == Access::Write && RESIZABLE.call(&storage, is_plain)?.is_truthy()?;
    let writable = if is_torchs_own { Writable::Yes } else { Writable::UnlessProtected };
    let torch = Torch {
        offset: STORAGE_OFFSET.call(tensor, is_plain)?.extract()?,
        storage_bytes: storage.len()?,
        _storage: storage.unbind(),
        tensor: tensor.clone().unbind(),
    };
    let dlpack = match device.is_none().then(|| lend(tensor, is_plain)) {
        None => describe(tensor)?,
        Some(Ok(Some(lent))) => Dlpack::Lent(lent),
        Some(Err(error)) if !is_refusal(py, &error) => return Err(error.into()),
        _ => Dlpack::Owned(call_dlpack(tensor)?),
    };
    Ok(Export { dlpack, element: None, writable, device, torch: Some(torch) })
}

/// Not every device has a number in DLPack, but every tensor has these attributes.
fn describe(tensor: &Bound<'_, PyAny>) -> Result<Dlpack> {
    let mut shape: Vec<i64> = tensor.getattr("shape")?.extract()?;
    let mut strides: Vec<i64> = tensor.call_method0("stride")?.extract()?;
    strides.resize(shape.len(), 0);
    let described = DLTensor {
        data: std::ptr::without_provenance_mut(tensor.call_method0("data_ptr")?.extract()?),
        ndim: shape.len().try_into().unwrap_or(i32::MAX),
        dtype: dtype::element(&text(&tensor.getattr("dtype")?)?)?,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        ..DLTensor::default()
    };
    Ok(Dlpack::Described { tensor: described, _axes: [shape, strides] })
}

/// The exchange API's export that owns nothing, if the tensor's type has it.
fn lend(tensor: &Bound<'_, PyAny>, is_plain: bool) -> PyResult<Option<DLTensor>> {
    static OF_TENSOR: PyOnceLock<Lender> = PyOnceLock::new();
    let (py, find) = (tensor.py(), || find_lender(&tensor.get_type()));
    let lender = if is_plain { *OF_TENSOR.get_or_try_init(py, find)? } else { find()? };
    let (Some(lender), mut lent) = (lender, DLTensor::default()) else { return Ok(None) };
    // SAFETY: the function belongs to the tensor's type, and this thread holds the GIL.
    let status = unsafe { lender(tensor.as_ptr().cast(), &raw mut lent) };
    if status == 0 { Ok(Some(lent)) } else { Err(PyErr::fetch(py)) }
}

/// dlpark's wrapper would also ask for a stream on every call, which memory on the CPU does not have.
fn find_lender(class: &Bound<'_, PyType>) -> PyResult<Lender> {
    let api = class.getattr_opt(intern!(class.py(), "__dlpack_c_exchange_api__"))?;
    let Some(Ok(capsule)) = api.map(Bound::cast_into::<PyCapsule>) else { return Ok(None) };
    let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>().as_ptr();
    // SAFETY: a capsule of that name holds a constant table. Every version has the header, which tells the rest.
    Ok(unsafe {
        if (*table).header.version.major == DLPACK_MAJOR_VERSION {
            (*table).dltensor_from_py_object_no_sync
        } else {
            None
        }
    })
}

static TENSOR: LoadedType = LoadedType::new("torch", "Tensor");
static ARRAY: LoadedType = LoadedType::new("numpy", "ndarray");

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

/// A method that takes no arguments. It is not looked up each time, which takes as long as it does.
struct Method {
    name: &'static str,
    interned: PyOnceLock<Py<PyString>>,
    /// The type that it was first expected of, and what that type does if it is written in C.
    usual: PyOnceLock<(Py<PyType>, Option<ffi::PyCFunction>)>,
}

impl Method {
    const fn new(name: &'static str) -> Self {
        Self { name, interned: PyOnceLock::new(), usual: PyOnceLock::new() }
    }

    /// `is_usual` says that the object's type is the one worth remembering. Any other is asked by name.
    fn call<'py>(&self, object: &Bound<'py, PyAny>, is_usual: bool) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        if is_usual
            && let (class, Some(function)) = self.usual.get_or_try_init(py, || self.find(object))?
            && class.as_ptr() == object.get_type_ptr().cast()
        {
            // SAFETY: Python bound this function to an object of the same type, and calls it in just this way.
            return unsafe {
                Bound::from_owned_ptr_or_err(py, function(object.as_ptr(), std::ptr::null_mut()))
            };
        }
        object.call_method0(self.interned.get_or_init(py, || PyString::intern(py, self.name).unbind()))
    }

    #[cold]
    fn find(&self, object: &Bound<'_, PyAny>) -> PyResult<(Py<PyType>, Option<ffi::PyCFunction>)> {
        let bound = object.getattr(self.name)?;
        // SAFETY: the accessors are used only on a live function that is written in C.
        let function = unsafe {
            let is_simple = bound.is_exact_instance_of::<PyCFunction>()
                && ffi::PyCFunction_GetFlags(bound.as_ptr()) == ffi::METH_NOARGS
                && ffi::PyCFunction_GetSelf(bound.as_ptr()) == object.as_ptr();
            if is_simple { ffi::PyCFunction_GetFunction(bound.as_ptr()) } else { None }
        };
        Ok((object.get_type().unbind(), function))
    }
}

//! Exporting torch's tensors, which may be on an accelerator.

use dlpark::ffi::{
    DLDeviceType, DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync as Lender, DLPackExchangeAPI,
    DLTensor,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

use super::dlpack::{Access, Dlpack, Export, Torch, Writable, call_dlpack};
use super::loaded::TENSOR;
use crate::dtype;
use crate::error::{Refusal, Result, is_refusal, refuse, text};
use crate::method::Method;

pub fn export(tensor: &Bound<'_, PyAny>, access: Access) -> Result<Export> {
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

//! Getting a DLPack export from an object, and refusing what DLPack would hide.

mod dlpack;
mod loaded;
mod torch;

use dlpark::ffi::DLDataType;
use dlpark::python::ImportedDlpack;
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::dtype;
use crate::error::{Refusal, Result, refuse, text, type_name};
pub use dlpack::{Access, Export, Writable};
use dlpack::{Dlpack, call_dlpack};
use loaded::{ARRAY, TENSOR};

/// Whether it offers DLPack.
pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(TENSOR.is_type_of(object) || object.hasattr(intern!(object.py(), "__dlpack__"))?)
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

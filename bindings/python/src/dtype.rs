//! The element type of a tensor, or of an argument.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use kvpack::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::{Refusal, Result, refuse, text};
use crate::names::{FLOATS, INTEGERS, SUPPORTED, describe, name};

/// The DLPack type of a float that a library calls `name`.
pub fn float_element(name: &str) -> Option<DLDataType> {
    let &(dtype, _, code) = FLOATS.iter().find(|&&(_, known, _)| known == name)?;
    Some(DLDataType { code, bits: dtype.size() as u8 * 8, lanes: 1 })
}

/// The DLPack type of what torch calls `name`, if a cache or a list of ids can hold it.
pub fn element(name: &str) -> Result<DLDataType> {
    let name = name.strip_prefix("torch.").unwrap_or(name);
    let (code, signed) = name.strip_prefix('u').map_or((Code::INT, name), |signed| (Code::UINT, signed));
    let bits = signed.strip_prefix("int").and_then(|bits| bits.parse().ok());
    let integer = bits.map(|bits| DLDataType { code, bits, lanes: 1 });
    float_element(name).or(integer).ok_or_else(|| unsupported(name))
}

/// A dtype argument: kvpack's name for it, or a dtype of torch or NumPy. Of the integers, only int8 is a number.
pub fn parse(object: &Bound<'_, PyAny>) -> Result<DType> {
    let text = match object.cast::<PyType>() {
        Ok(scalar_type) => text(&scalar_type.getattr(intern!(object.py(), "__name__"))?)?,
        Err(_) => text(object)?,
    };
    let name = text.strip_prefix("torch.").unwrap_or(&text);
    let float = FLOATS.iter().find(|&&(_, known, _)| known == name).map(|&(dtype, ..)| dtype);
    let signed = name.strip_prefix('u').unwrap_or(name);
    let integer = INTEGERS.iter().find(|&&(_, known)| known == signed).map(|&(dtype, _)| dtype);
    let known = name.parse().ok().or(float).or(integer);
    known.ok_or_else(|| Refusal::Value(format!("unknown element type {text:?}: {SUPPORTED}")))
}

/// What a tensor of `element` holds: its own type, or whatever of its size is `stated`.
pub fn held_by(element: DLDataType, stated: Option<DType>) -> Result<DType> {
    let fits = |dtype: &DType| dtype.size() * 8 == usize::from(element.bits);
    let own = match element.code {
        Code::INT | Code::UINT => INTEGERS.iter().map(|&(dtype, _)| dtype).find(fits),
        code => FLOATS.iter().filter(|float| float.2 == code).map(|float| float.0).find(fits),
    };
    match (own, stated) {
        (None, _) => Err(unsupported(&describe(element))),
        (Some(own), None) => Ok(own),
        (Some(_), Some(stated)) if fits(&stated) => Ok(stated),
        (Some(_), Some(stated)) => {
            refuse!(Type, "a tensor of {} cannot hold {}", describe(element), name(stated))
        }
    }
}

pub fn unsupported(name: &str) -> Refusal {
    Refusal::Type(format!("unsupported dtype {name}: {SUPPORTED}"))
}

//! Element types, as DLPack and Python name them.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use kvpack::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::{Refusal, Result, refuse, text};

/// The name in torch, NumPy and ml_dtypes, and the code in DLPack.
const FLOATS: [(DType, &str, Code); 5] = [
    (DType::Bf16, "bfloat16", Code::BFLOAT),
    (DType::F16, "float16", Code::FLOAT),
    (DType::F32, "float32", Code::FLOAT),
    (DType::F8E4M3, "float8_e4m3fn", Code::FLOAT8_E4M3FN),
    (DType::F8E5M2, "float8_e5m2", Code::FLOAT8_E5M2),
];
const INTEGERS: [(DType, &str); 3] =
    [(DType::Bits8, "int8"), (DType::Bits16, "int16"), (DType::Bits32, "int32")];

fn is_bits(dtype: DType) -> bool {
    INTEGERS.iter().any(|&(bits, _)| bits == dtype)
}

/// The DLPack type of a float that a library calls `name`.
pub fn float_element(name: &str) -> Option<DLDataType> {
    let &(dtype, _, code) = FLOATS.iter().find(|&&(_, known, _)| known == name)?;
    Some(DLDataType { code, bits: dtype.size() as u8 * 8, lanes: 1 })
}

/// A dtype argument: kvpack's name for it, or a dtype of torch or NumPy.
pub fn parse(object: &Bound<'_, PyAny>) -> Result<DType> {
    let text = match object.cast::<PyType>() {
        Ok(scalar_type) => text(&scalar_type.getattr(intern!(object.py(), "__name__"))?)?,
        Err(_) => text(object)?,
    };
    let name = text.strip_prefix("torch.").unwrap_or(&text);
    let float = FLOATS.iter().find(|&&(_, known, _)| known == name).map(|&(dtype, ..)| dtype);
    let signed = name.strip_prefix('u').unwrap_or(name);
    let integer = INTEGERS.iter().find(|&&(_, known)| known == signed).map(|&(dtype, _)| dtype);
    Ok(float.or(integer).map_or_else(|| text.parse(), Ok)?)
}

/// What a tensor of `element` holds. Integers hold whatever of their size is `stated`.
pub fn held_by(element: DLDataType, stated: Option<DType>) -> Result<DType> {
    let fits = |dtype: &DType| dtype.size() * 8 == usize::from(element.bits);
    let own = match element.code {
        Code::INT | Code::UINT => INTEGERS.iter().map(|&(dtype, _)| dtype).find(fits),
        code => FLOATS.iter().filter(|float| float.2 == code).map(|float| float.0).find(fits),
    };
    match (own, stated) {
        (None, _) => Err(unsupported(&describe(element))),
        (Some(own), None) => Ok(own),
        (Some(own), Some(stated)) if own == stated || (is_bits(own) && fits(&stated)) => Ok(stated),
        (Some(_), Some(stated)) => refuse!(Type, "a tensor of {} cannot hold {stated}", describe(element)),
    }
}

pub fn unsupported(name: &str) -> Refusal {
    Refusal::Type(format!(
        "unsupported dtype {name}: a cache holds float16, bfloat16, float32, float8_e4m3fn, float8_e5m2, \
         or integers of 8, 16 or 32 bits"
    ))
}

pub fn describe(DLDataType { code, bits, .. }: DLDataType) -> String {
    let family = match code {
        Code::INT => "int",
        Code::UINT => "uint",
        Code::FLOAT => "float",
        Code::COMPLEX => "complex",
        Code::BOOL => return "bool".to_owned(),
        _ => {
            let float = FLOATS.iter().find(|float| float.2 == code);
            return float
                .map_or_else(|| format!("{bits}-bit DLPack type {}", code.0), |float| float.1.to_owned());
        }
    };
    format!("{family}{bits}")
}

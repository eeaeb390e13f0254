//! The element type of a tensor or an argument, and what torch, NumPy and DLPack call each.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use kvpack::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::{Refusal, Result, refuse, text};

/// The name in torch, NumPy and ml_dtypes, and the code in DLPack.
const FLOATS: [(DType, &str, Code); 7] = [
    (DType::Bf16, "bfloat16", Code::BFLOAT),
    (DType::F16, "float16", Code::FLOAT),
    (DType::F32, "float32", Code::FLOAT),
    (DType::F8E4M3, "float8_e4m3fn", Code::FLOAT8_E4M3FN),
    (DType::F8E5M2, "float8_e5m2", Code::FLOAT8_E5M2),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz", Code::FLOAT8_E4M3FNUZ),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz", Code::FLOAT8_E5M2FNUZ),
];
const INTEGERS: [(DType, &str); 3] =
    [(DType::Bits8, "int8"), (DType::Bits16, "int16"), (DType::Bits32, "int32")];

const SUPPORTED: &str = "a cache holds float16, bfloat16, float32, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, \
    float8_e5m2fnuz, or integers of 8, 16 or 32 bits";

pub fn is_bits(dtype: DType) -> bool {
    INTEGERS.iter().any(|&(bits, _)| bits == dtype)
}

/// What torch and NumPy call it. Bits may be signed or not.
pub fn python_name(dtype: DType) -> String {
    match FLOATS.iter().find(|float| float.0 == dtype) {
        Some(float) => float.1.to_owned(),
        None if is_bits(dtype) => format!("{}-bit integers", dtype.size() * 8),
        None => dtype.to_string(),
    }
}

/// For a message. A float has two names, and `dtype=` takes either.
pub fn name(dtype: DType) -> String {
    if is_bits(dtype) || dtype == DType::I8 {
        python_name(dtype)
    } else {
        format!("{dtype} ({})", python_name(dtype))
    }
}

/// What torch and ml_dtypes call a tensor's elements, whether or not a cache can hold them.
pub fn describe(DLDataType { code, bits, lanes }: DLDataType) -> String {
    let scalar = match code {
        Code::INT => &format!("int{bits}"),
        Code::UINT => &format!("uint{bits}"),
        Code::FLOAT => &format!("float{bits}"),
        Code::BFLOAT => &format!("bfloat{bits}"),
        Code::COMPLEX => &format!("complex{bits}"),
        Code::BOOL => "bool",
        Code::FLOAT8_E3M4 => "float8_e3m4",
        Code::FLOAT8_E4M3 => "float8_e4m3",
        Code::FLOAT8_E4M3B11FNUZ => "float8_e4m3b11fnuz",
        Code::FLOAT8_E4M3FN => "float8_e4m3fn",
        Code::FLOAT8_E4M3FNUZ => "float8_e4m3fnuz",
        Code::FLOAT8_E5M2 => "float8_e5m2",
        Code::FLOAT8_E5M2FNUZ => "float8_e5m2fnuz",
        Code::FLOAT8_E8M0FNU => "float8_e8m0fnu",
        Code::FLOAT6_E2M3FN => "float6_e2m3fn",
        Code::FLOAT6_E3M2FN => "float6_e3m2fn",
        Code::FLOAT4_E2M1FN => "float4_e2m1fn",
        _ => &format!("opaque{bits}"),
    };
    if lanes == 1 { scalar.to_owned() } else { format!("{scalar}_x{lanes}") }
}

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

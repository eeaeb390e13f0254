//! What torch, NumPy and DLPack call each element type.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use kvpack::DType;

/// The name in torch, NumPy and ml_dtypes, and the code in DLPack.
pub const FLOATS: [(DType, &str, Code); 7] = [
    (DType::Bf16, "bfloat16", Code::BFLOAT),
    (DType::F16, "float16", Code::FLOAT),
    (DType::F32, "float32", Code::FLOAT),
    (DType::F8E4M3, "float8_e4m3fn", Code::FLOAT8_E4M3FN),
    (DType::F8E5M2, "float8_e5m2", Code::FLOAT8_E5M2),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz", Code::FLOAT8_E4M3FNUZ),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz", Code::FLOAT8_E5M2FNUZ),
];
pub const INTEGERS: [(DType, &str); 3] =
    [(DType::Bits8, "int8"), (DType::Bits16, "int16"), (DType::Bits32, "int32")];

pub const SUPPORTED: &str = "a cache holds float16, bfloat16, float32, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, \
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

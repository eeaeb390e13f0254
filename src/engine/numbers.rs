//! The definition of every cast, for one element.

use half::{bf16, f16};

use crate::format::{DType, Fp8};

/// `scale` is what an fp8 element is multiplied by to give the value that it stands for.
pub(super) fn cast(bits: u32, from: DType, to: DType, scale: f32) -> u32 {
    let value = match (from, from.fp8()) {
        _ if from == to => return bits,
        (_, Some(fp8)) => dequantize(bits as u8, fp8, scale),
        (DType::F16, _) => f16::from_bits(bits as u16).to_f32_const(),
        (DType::Bf16, _) => f32::from_bits(bits << 16),
        _ => f32::from_bits(bits),
    };
    match (to, to.fp8()) {
        (_, Some(fp8)) if from.fp8().is_none() => quantize(value * scale.recip(), fp8).into(),
        (_, Some(fp8)) if value.is_nan() => bits & u32::from(Fp8::SIGN) | u32::from(fp8.nan_code),
        (_, Some(fp8)) => quantize(value, fp8).into(),
        (DType::F16, _) => f16::from_f32_const(value).to_bits().into(),
        (DType::Bf16, _) => bf16::from_f32_const(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn dequantize(code: u8, fp8: Fp8, scale: f32) -> f32 {
    const QUIET_NAN: f32 = f32::from_bits(0x7fc0_0000);
    let magnitude = match code & !Fp8::SIGN {
        _ if code == fp8.nan_code => QUIET_NAN,
        finite if finite <= fp8.largest_code => magnitude(finite, fp8) * scale,
        next if fp8.has_infinity && next == fp8.largest_code + 1 => f32::INFINITY,
        _ => QUIET_NAN,
    };
    if code & Fp8::SIGN == 0 { magnitude } else { -magnitude }
}

fn magnitude(code: u8, fp8: Fp8) -> f32 {
    // The denormals have the same step as the binade above them.
    let binade = (i32::from(code) >> fp8.mantissa_bits).max(1) - 1;
    let steps = i32::from(code) - (binade << fp8.mantissa_bits);
    steps as f32 * power_of_two(fp8.least_exponent + binade - fp8.mantissa_bits)
}

fn quantize(value: f32, fp8: Fp8) -> u8 {
    let largest = magnitude(fp8.largest_code, fp8);
    let value = if value.is_nan() { largest } else { value.clamp(-largest, largest) };
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(fp8.least_exponent);
    let steps = (value.abs() / power_of_two(exponent - fp8.mantissa_bits)).round_ties_even() as i32;
    // Codes count steps upwards from zero, so rounding up to a power of two carries into the exponent.
    let code = (((exponent - fp8.least_exponent) << fp8.mantissa_bits) + steps) as u8;
    let has_sign = value.is_sign_negative() && (code > 0 || fp8.has_negative_zero());
    if has_sign { code | Fp8::SIGN } else { code }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

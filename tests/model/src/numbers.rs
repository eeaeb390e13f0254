//! Test values, and what each cast makes of them.

use std::sync::LazyLock;

use half::{bf16, f16};
use kvpack::DType;

use crate::cache::size;

/// The floats of more than a byte.
pub const WIDE: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
/// The floats of one byte.
pub const FP8: [DType; 4] = [DType::F8E4M3, DType::F8E5M2, DType::F8E4M3Fnuz, DType::F8E5M2Fnuz];
/// The numbers of one byte.
pub const NARROW: [DType; 5] = [FP8[0], FP8[1], FP8[2], FP8[3], DType::I8];

/// Output `index` of SplitMix64 from seed 0.
pub fn splitmix64(index: u64) -> u64 {
    let z = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// What buffers are filled with. The number is a seed.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// All bit patterns: NaN payloads, infinities and denormals too.
    AnyBits(u8),
    /// Numbers around the range of the narrow types, with many ties. Random f32 bits seldom are.
    Moderate(u8),
    /// Every 16-bit pattern in turn. In an f32 it is the top half, and each round has another bottom half.
    Counting,
}

impl Values {
    /// The bottom halves of counting f32 values: at and around the ties of bf16, fp8 and f16.
    pub const F32_BOTTOMS: [u32; 10] = [0x8000, 0, 0x1000, 1, 0xffff, 0x7fff, 0x8001, 0x0fff, 0x1001, 0x3000];

    /// The contents of the buffer numbered `buffer`.
    pub(crate) fn bytes(self, dtype: DType, elements: usize, buffer: usize) -> Vec<u8> {
        let random =
            |seed: u8, index: usize| splitmix64(u64::from(seed) << 56 | (buffer as u64) << 40 | index as u64);
        let element = |index: usize| match (self, dtype) {
            (Self::Counting, DType::F32) => {
                (index as u32) << 16 | Self::F32_BOTTOMS[(index >> 16) % Self::F32_BOTTOMS.len()]
            }
            (Self::Counting, _) => index as u32,
            (Self::Moderate(seed), DType::F16 | DType::Bf16 | DType::F32) => {
                convert(moderate_f32(random(seed, index)), DType::F32, dtype, 1.0)
            }
            (Self::AnyBits(seed) | Self::Moderate(seed), _) => random(seed, index) as u32,
        };
        let mut bytes = vec![0; elements * size(dtype)];
        (0..elements).for_each(|index| write(&mut bytes, size(dtype), index, element(index)));
        bytes
    }
}

/// The bits of a number between 2^-26 and 2^18 in size, whose mantissa ends in any count of zeros.
fn moderate_f32(random: u64) -> u32 {
    let exponent = 127 - 26 + (random >> 32) as u32 % 44;
    let mantissa = random as u32 & 0x7f_ffff & u32::MAX << ((random >> 56) % 24);
    random as u32 & 1 << 31 | exponent << 23 | mantissa
}

pub(crate) fn read(bytes: &[u8], size: usize, index: usize) -> u32 {
    match size {
        1 => bytes[index].into(),
        2 => u16::from_ne_bytes(bytes.as_chunks().0[index]).into(),
        _ => u32::from_ne_bytes(bytes.as_chunks().0[index]),
    }
}

pub(crate) fn write(bytes: &mut [u8], size: usize, index: usize, bits: u32) {
    match size {
        1 => bytes[index] = bits as u8,
        2 => bytes.as_chunks_mut().0[index] = (bits as u16).to_ne_bytes(),
        _ => bytes.as_chunks_mut().0[index] = bits.to_ne_bytes(),
    }
}

/// The bits that a cast makes of `bits`. Only a cast from or to one byte uses `scale`.
pub fn convert(bits: u32, from: DType, to: DType, scale: f32) -> u32 {
    let value = match from {
        _ if from == to && scale == 1.0 => return bits,
        _ if from == DType::Bits8 || to == DType::Bits8 => return bits,
        DType::I8 => f32::from(bits as u8 as i8) * scale,
        DType::F16 => f16::from_bits(bits as u16).to_f32(),
        // A bf16 is the top of an f32. `half` would also quieten a signalling NaN.
        DType::Bf16 => f32::from_bits(bits << 16),
        DType::F32 => f32::from_bits(bits),
        _ => decode(bits, from, scale),
    };
    match to {
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value).to_bits().into(),
        DType::F32 => value.to_bits(),
        _ if WIDE.contains(&from) => nearest_code(value * (1.0 / scale), to),
        _ if !value.is_nan() => nearest_code(value, to),
        DType::I8 => 127,
        DType::F8E4M3 => bits & 0x80 | 0x7f,
        DType::F8E5M2 => bits & 0x80 | 0x7e,
        _ => 0x80,
    }
}

fn is_fnuz(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz)
}

/// The value of each finite, non-negative code of an fp8 type.
fn fp8_magnitudes(dtype: DType) -> &'static [f64] {
    static ALL: LazyLock<[Vec<f64>; 4]> = LazyLock::new(|| {
        [(8, 7, 0x7f), (4, 15, 0x7c), (8, 8, 0x80), (4, 16, 0x80)].map(
            |(steps, bias, codes): (i32, i32, i32)| {
                let decode = |code: i32| match (code / steps, f64::from(code % steps) / f64::from(steps)) {
                    (0, fraction) => fraction * 2f64.powi(1 - bias),
                    (exponent, fraction) => (1.0 + fraction) * 2f64.powi(exponent - bias),
                };
                (0..codes).map(decode).collect()
            },
        )
    });
    &ALL[FP8.iter().position(|&known| known == dtype).expect("it is fp8")]
}

fn decode(code: u32, dtype: DType, scale: f32) -> f32 {
    let magnitude = match fp8_magnitudes(dtype).get(code as usize & 0x7f) {
        Some(&finite) if !(is_fnuz(dtype) && code == 0x80) => (finite as f32 * scale).to_bits(),
        None if dtype == DType::F8E5M2 && code & 0x7f == 0x7c => f32::INFINITY.to_bits(),
        _ => 0x7fc0_0000,
    };
    f32::from_bits((code & 0x80) << 24 | magnitude)
}

fn nearest_code(value: f32, dtype: DType) -> u32 {
    if dtype == DType::I8 {
        // Adding this leaves no bits for a fraction, so the sum rounds to nearest even.
        const SHIFT: f32 = 12_582_912.0;
        let whole = if value.is_nan() { 127.0 } else { value.clamp(-128.0, 127.0) + SHIFT - SHIFT };
        return whole as i32 as u32 & 0xff;
    }
    let magnitudes = fp8_magnitudes(dtype);
    let largest = magnitudes.len() - 1;
    if value.is_nan() {
        return largest as u32;
    }
    let magnitude = f64::from(value.abs());
    let above = magnitudes.partition_point(|&known| known < magnitude).clamp(1, largest);
    let middle = magnitudes[above - 1].midpoint(magnitudes[above]);
    let rounds_up = magnitude > middle || (magnitude == middle && above.is_multiple_of(2));
    let code = (above - usize::from(!rounds_up)) as u32;
    u32::from(value.is_sign_negative() && (code > 0 || !is_fnuz(dtype))) << 7 | code
}

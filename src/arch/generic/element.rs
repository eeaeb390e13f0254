//! Reading and writing each element type as f32.

use super::lanes::Lanes;
use crate::format::DType;

/// The vectors that are narrowed together. Their fp8 codes fill one.
pub const BATCH: usize = 4;

/// What the 8-bit types need, and the others ignore. With it, one kernel serves both fp8 types of a mantissa.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantizer {
    factor: f32,
    largest_code: u8,
    /// Added to a code, this sets its top bit if it may have a sign.
    signable: u8,
}

impl Quantizer {
    pub fn new(to: DType, scale: f32) -> Self {
        let factor = if to.size() == 1 { scale.recip() } else { scale };
        let Some(fp8) = to.fp8() else { return Self { factor, ..Self::default() } };
        // An fnuz code stands for half as much as it does in the other type.
        let (doubling, signable) = if fp8.has_negative_zero() { (1.0, 0x80) } else { (2.0, 0x7f) };
        Self { factor: doubling * factor, largest_code: fp8.largest_code, signable }
    }
}

/// An element type that can be read as f32.
pub trait Widen {
    const SIZE: usize;

    /// # Safety
    ///
    /// The CPU must have `L`, and an aligned element for each lane must be readable at `from`.
    unsafe fn widen<L: Lanes>(from: *const u8, quantizer: Quantizer) -> L;
}

/// An element type that can be written from f32.
pub trait Narrow {
    const SIZE: usize;

    /// # Safety
    ///
    /// The CPU must have `L`, and an aligned element for each lane of the batch must be writable at `to`.
    unsafe fn narrow<L: Lanes>(values: [L; BATCH], quantizer: Quantizer, to: *mut u8);
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct I8;
/// fp8 with `MANTISSA` bits of mantissa.
pub struct Fp8<const MANTISSA: u32>;

macro_rules! wide_type {
    ($type:ty, $size:literal, $load:ident, |$pair:pat_param, $to:ident| $store:expr) => {
        impl Widen for $type {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn widen<L: Lanes>(from: *const u8, _: Quantizer) -> L {
                // SAFETY: the caller vouches for the CPU, and for the elements that this loads.
                unsafe { L::$load(from) }
            }
        }

        impl Narrow for $type {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn narrow<L: Lanes>(values: [L; BATCH], _: Quantizer, to: *mut u8) {
                for first in [0, 2] {
                    let $pair = [values[first], values[first + 1]];
                    let $to = to.wrapping_add(first * L::LANES * $size);
                    // SAFETY: the caller vouches for the CPU and the batch, of which this stores half.
                    unsafe { $store }
                }
            }
        }
    };
}
wide_type!(F32, 4, load_u32, |[a, b], to| {
    a.store_u32(to);
    b.store_u32(to.add(4 * L::LANES));
});
wide_type!(F16, 2, load_f16, |[a, b], to| {
    a.store_f16(to);
    b.store_f16(to.add(2 * L::LANES));
});
wide_type!(Bf16, 2, load_high_u16, |[a, b], to| L::store_high_u16([round_to_bf16(a), round_to_bf16(b)], to));

/// Leaves the result in the high half. The CPU's own conversion, where it has one, flushes denormals.
///
/// # Safety
///
/// The CPU must have `L`.
#[inline(always)]
unsafe fn round_to_bf16<L: Lanes>(value: L) -> L {
    // SAFETY: the CPU has `L`, and no memory is used.
    unsafe {
        let odd = value.shift_right(16).and(L::splat(1));
        value.if_nan(value.or(L::splat(0x40_0000)), value.add(L::splat(0x7fff)).add(odd))
    }
}

impl<const MANTISSA: u32> Fp8<MANTISSA> {
    /// Past every code, so that NaN, which is replaced by it, saturates.
    const BEYOND: f32 = 131_072.0;
    /// The f32 exponent field of the smallest normal value.
    const LEAST_EXPONENT: u32 = if MANTISSA == 3 { 127 - 6 } else { 127 - 14 };

    /// The code of a value's magnitude, not yet saturated.
    ///
    /// # Safety
    ///
    /// The CPU must have `L`.
    #[inline(always)]
    unsafe fn code<L: Lanes>(value: L) -> L {
        let dropped = 23 - MANTISSA;
        // Adding a number whose last bit is worth one fp8 step rounds to nearest even, and counts the steps in
        // the low half of the sum. That half starts out at what cancels the bias of the exponent in the high one.
        let unbias = (1 << 16) - ((Self::LEAST_EXPONENT + dropped) << MANTISSA);
        let rounder = (127 + dropped) << 23 | unbias;
        // The exponent starts at bit 7 of the high half, and belongs just above the code's mantissa.
        let excess = 7 - MANTISSA;
        // SAFETY: the CPU has `L`, and no memory is used.
        unsafe {
            let binade = value.and(L::splat(0x7f80_0000)).max(L::splat(Self::LEAST_EXPONENT << 23));
            let sum = binade.mul_add_f32(L::splat(rounder), value.and(L::splat(0x7fff_ffff)));
            sum.add_halves(1 << excess).shift_right(excess)
        }
    }
}

impl<const MANTISSA: u32> Narrow for Fp8<MANTISSA> {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn narrow<L: Lanes>(mut values: [L; BATCH], quantizer: Quantizer, to: *mut u8) {
        let (Quantizer { factor, largest_code, signable }, mut codes) = (quantizer, values);
        // SAFETY: the caller vouches for the CPU, and for the one vector of bytes that a batch makes.
        unsafe {
            for (value, code) in values.iter_mut().zip(&mut codes) {
                *value = value.mul_f32(L::splat(factor.to_bits())).min_f32(L::splat(Self::BEYOND.to_bits()));
                *code = Self::code(*value);
            }
            let codes = L::to_bytes(codes).min_u8(largest_code);
            let signable = codes.add(L::splat(u32::from_ne_bytes([signable; 4]))).and(L::splat(0x8080_8080));
            codes.or(L::to_bytes(values).and(signable)).store_bytes(to);
        }
    }
}

impl Widen for I8 {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn widen<L: Lanes>(from: *const u8, quantizer: Quantizer) -> L {
        // SAFETY: the caller vouches for the CPU, and for the elements that this loads.
        unsafe { L::load_i8(from).mul_f32(L::splat(quantizer.factor.to_bits())) }
    }
}

impl Narrow for I8 {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn narrow<L: Lanes>(mut values: [L; BATCH], quantizer: Quantizer, to: *mut u8) {
        /// Adding this rounds a small number to the nearest even integer, and adds that to its bits.
        const ROUNDER: u32 = 12_582_912f32.to_bits();
        // SAFETY: the caller vouches for the CPU, and for the one vector of bytes that a batch makes.
        unsafe {
            let (minus_one, limit) = (L::splat((-1f32).to_bits()), L::splat(128f32.to_bits()));
            for value in &mut values {
                let capped = value.mul_f32(L::splat(quantizer.factor.to_bits())).min_f32(limit);
                let negated = capped.mul_f32(minus_one).min_f32(limit);
                *value =
                    negated.mul_add_f32(minus_one, L::splat(ROUNDER)).add(L::splat(ROUNDER.wrapping_neg()));
            }
            L::to_bytes(values).store_bytes(to);
        }
    }
}

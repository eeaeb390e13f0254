//! The arithmetic and the loads that attention is written in, for any width of vector.

use std::array::from_fn;

use super::lanes::intrinsics;

/// A vector of f32.
///
/// # Safety
///
/// Every method needs a CPU that has this vector. A load or store also needs the aligned elements that it names to be
/// readable or writable.
#[allow(clippy::missing_safety_doc, reason = "it is said once, above")]
pub trait Floats: Copy {
    const LANES: usize;
    /// How many of them a product can keep its sums in.
    const SUMS: usize;
    /// Twice as many lanes, of 16 bits.
    type Halves: Copy;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn subtract(self, other: Self) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    unsafe fn divide(self, other: Self) -> Self;
    unsafe fn multiply_add(self, factor: Self, term: Self) -> Self;
    /// `self` where either is NaN.
    unsafe fn at_least(self, other: Self) -> Self;
    /// `self` where either is NaN.
    unsafe fn at_most(self, other: Self) -> Self;
    unsafe fn exceeds_anywhere(self, other: Self) -> bool;
    /// Shifts each lane's lowest bits into its exponent.
    unsafe fn to_exponent(self) -> Self;

    unsafe fn load_halves(from: *const u8) -> Self::Halves;
    /// As f16.
    unsafe fn load_e5m2(from: *const u8) -> Self::Halves;
    /// As f16, and 256 times too small: the bits move as they are, so the exponent keeps its bias.
    unsafe fn load_e4m3(from: *const u8) -> Self::Halves;
    /// The first half, and the second.
    unsafe fn from_f16(halves: Self::Halves) -> [Self; 2];
    unsafe fn from_bf16(halves: Self::Halves) -> [Self; 2];
    /// The even lanes, and the odd.
    unsafe fn from_f16_pairs(halves: Self::Halves) -> [Self; 2];
    unsafe fn from_bf16_pairs(halves: Self::Halves) -> [Self; 2];
}

/// Whatever the compiler vectorises four lanes with. Every CPU has it.
pub type Four = [f32; 4];

impl Floats for Four {
    const LANES: usize = 4;
    const SUMS: usize = 8;
    type Halves = [u16; 8];

    intrinsics! {
        fn splat(value: f32) -> Self { [value; 4] }
        fn load(from: *const f32) -> Self { from.cast::<Self>().read() }
        fn store(self, to: *mut f32) { to.cast::<Self>().write(self) }
        fn add(self, other: Self) -> Self { from_fn(|lane| self[lane] + other[lane]) }
        fn subtract(self, other: Self) -> Self { from_fn(|lane| self[lane] - other[lane]) }
        fn multiply(self, other: Self) -> Self { from_fn(|lane| self[lane] * other[lane]) }
        fn divide(self, other: Self) -> Self { from_fn(|lane| self[lane] / other[lane]) }
        fn multiply_add(self, factor: Self, term: Self) -> Self { self.multiply(factor).add(term) }
        fn at_least(self, other: Self) -> Self { from_fn(|lane| if other[lane] > self[lane] { other[lane] } else { self[lane] }) }
        fn at_most(self, other: Self) -> Self { from_fn(|lane| if other[lane] < self[lane] { other[lane] } else { self[lane] }) }
        fn exceeds_anywhere(self, other: Self) -> bool { (0..4).any(|lane| self[lane] > other[lane]) }
        fn to_exponent(self) -> Self { self.map(|lane| f32::from_bits(lane.to_bits() << 23)) }

        fn load_halves(from: *const u8) -> [u16; 8] { from.cast::<[u16; 8]>().read() }
        fn load_e5m2(from: *const u8) -> [u16; 8] { from.cast::<[u8; 8]>().read().map(|code| u16::from(code) << 8) }
        fn load_e4m3(from: *const u8) -> [u16; 8] { from.cast::<[i8; 8]>().read().map(e4m3_as_f16) }
        fn from_f16(halves: [u16; 8]) -> [Self; 2] { [0, 4].map(|first| from_fn(|lane| widen_f16(halves[first + lane]))) }
        fn from_bf16(halves: [u16; 8]) -> [Self; 2] { [0, 4].map(|first| from_fn(|lane| widen_bf16(halves[first + lane]))) }
        fn from_f16_pairs(halves: [u16; 8]) -> [Self; 2] { [0, 1].map(|odd| from_fn(|lane| widen_f16(halves[2 * lane + odd]))) }
        fn from_bf16_pairs(halves: [u16; 8]) -> [Self; 2] { [0, 1].map(|odd| from_fn(|lane| widen_bf16(halves[2 * lane + odd]))) }
    }
}

/// Extending the sign repeats it in the exponent's top bit. That bit should be set only in a NaN, whose seven ones
/// carry into it.
#[inline(always)]
fn e4m3_as_f16(code: i8) -> u16 {
    let shifted = i16::from(code).cast_unsigned() << 7;
    shifted ^ (shifted.wrapping_add(0x80) & 0x4000)
}

#[inline(always)]
pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Without branches, so that the compiler vectorises it.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    const LEAST_NORMAL: u32 = REBIAS + (1 << 23);
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let [is_denormal, is_special] =
        [0, 31].map(|exponent| u32::from(magnitude >> 23 == exponent).wrapping_neg());
    let denormal = (f32::from_bits(magnitude + LEAST_NORMAL) - f32::from_bits(LEAST_NORMAL)).to_bits();
    let widened = (denormal & is_denormal) | ((magnitude + REBIAS + (REBIAS & is_special)) & !is_denormal);
    f32::from_bits(sign | widened)
}

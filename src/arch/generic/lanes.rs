//! The arithmetic that casts are written in, for any width of vector.

use half::f16;

/// A vector of 32-bit lanes.
///
/// # Safety
///
/// Every method needs a CPU that has this vector. A load or store also needs the aligned elements that it names, one
/// for each lane of each vector, to be readable or writable.
#[allow(clippy::missing_safety_doc, reason = "it is said once, above")]
pub trait Lanes: Copy {
    const LANES: usize;

    unsafe fn splat(bits: u32) -> Self;
    unsafe fn load_u32(from: *const u8) -> Self;
    unsafe fn store_u32(self, to: *mut u8);
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn store_f16(self, to: *mut u8);
    /// As f32.
    unsafe fn load_i8(from: *const u8) -> Self;
    /// Into the high half of each lane.
    unsafe fn load_high_u16(from: *const u8) -> Self;
    /// The high half of each lane of both vectors.
    unsafe fn store_high_u16(vectors: [Self; 2], to: *mut u8);
    /// Each lane saturated to a signed byte, in an order that only [`store_bytes`](Self::store_bytes) knows.
    unsafe fn to_bytes(vectors: [Self; 4]) -> Self;
    unsafe fn store_bytes(self, to: *mut u8);

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn max(self, other: Self) -> Self;
    /// Byte by byte.
    unsafe fn min_u8(self, limit: u8) -> Self;
    unsafe fn shift_right(self, bits: u32) -> Self;
    /// The high half of each lane plus `weight` times its low half, both taken as signed.
    unsafe fn add_halves(self, weight: u8) -> Self;
    unsafe fn mul_f32(self, other: Self) -> Self;
    /// The product must be exact, so that it does not matter whether the CPU rounds it.
    unsafe fn mul_add_f32(self, factor: Self, term: Self) -> Self;
    /// `limit` where `self` is NaN.
    unsafe fn min_f32(self, limit: Self) -> Self;
    unsafe fn if_nan(self, then: Self, otherwise: Self) -> Self;
}

/// Trait methods that each consist of one `unsafe` expression.
macro_rules! intrinsics {
    ($(fn $name:ident $([$($generics:tt)*])? ($($parameters:tt)*) $(-> $result:ty)? { $body:expr })*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name $(<$($generics)*>)? ($($parameters)*) $(-> $result)? {
            // SAFETY: the caller vouches for the CPU's features and for one vector of memory.
            unsafe { $body }
        }
    )*};
}
pub(crate) use intrinsics;

/// One lane, for the ends of rows and for loops that the compiler vectorises.
impl Lanes for u32 {
    const LANES: usize = 1;

    intrinsics! {
        fn splat(bits: u32) -> Self { bits }
        fn load_u32(from: *const u8) -> Self { from.cast::<u32>().read() }
        fn store_u32(self, to: *mut u8) { to.cast::<u32>().write(self) }
        fn load_f16(from: *const u8) -> Self { from.cast::<f16>().read().to_f32_const().to_bits() }
        fn store_f16(self, to: *mut u8) { to.cast::<f16>().write(f16::from_f32_const(f32::from_bits(self))) }
        fn load_i8(from: *const u8) -> Self { f32::from(from.cast::<i8>().read()).to_bits() }
        fn load_high_u16(from: *const u8) -> Self { u32::from(from.cast::<u16>().read()) << 16 }
        fn store_high_u16(vectors: [Self; 2], to: *mut u8) {
            to.cast::<[u16; 2]>().write(vectors.map(|lane| (lane >> 16) as u16))
        }
        fn to_bytes(vectors: [Self; 4]) -> Self {
            u32::from_ne_bytes(vectors.map(|lane| (lane as i32).clamp(-128, 127) as u8))
        }
        fn store_bytes(self, to: *mut u8) { to.cast::<u32>().write_unaligned(self) }
        fn and(self, other: Self) -> Self { self & other }
        fn or(self, other: Self) -> Self { self | other }
        fn add(self, other: Self) -> Self { self.wrapping_add(other) }
        fn max(self, other: Self) -> Self { Ord::max(self, other) }
        fn min_u8(self, limit: u8) -> Self { u32::from_ne_bytes(self.to_ne_bytes().map(|byte| byte.min(limit))) }
        fn shift_right(self, bits: u32) -> Self { self >> bits }
        fn add_halves(self, weight: u8) -> Self {
            ((self as i32 >> 16) + i32::from(weight) * i32::from(self as i16)) as u32
        }
        fn mul_f32(self, other: Self) -> Self { (f32::from_bits(self) * f32::from_bits(other)).to_bits() }
        fn mul_add_f32(self, factor: Self, term: Self) -> Self {
            (f32::from_bits(self) * f32::from_bits(factor) + f32::from_bits(term)).to_bits()
        }
        fn min_f32(self, limit: Self) -> Self { if f32::from_bits(self) < f32::from_bits(limit) { self } else { limit } }
        fn if_nan(self, then: Self, otherwise: Self) -> Self { if f32::from_bits(self).is_nan() { then } else { otherwise } }
    }
}

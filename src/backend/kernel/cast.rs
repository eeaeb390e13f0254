//! Casting rows: each element is widened to f32 and narrowed again, over any width of vector.

use std::mem::MaybeUninit;

use super::lanes::Lanes;
use super::traffic::prefetch_near;
use super::{Grid, LINE, Rows, Traffic, Vector};

/// The vectors that are narrowed together. Their fp8 codes fill one.
const BATCH: usize = 4;

/// A cast has too long a chain of steps for the CPU to load the next rows early by itself.
const ROWS_AHEAD: usize = 2;

/// An element type that can be read as f32.
pub trait Widen {
    const SIZE: usize;
    unsafe fn widen<L: Lanes>(from: *const u8) -> L;
}

/// An element type that can be written from f32.
pub trait Narrow {
    const SIZE: usize;
    unsafe fn narrow<L: Lanes>(values: [L; BATCH], factor: f32, to: *mut u8);
}

pub struct F32;
pub struct F16;
pub struct Bf16;
/// fp8 with `MANTISSA` bits of mantissa.
pub struct Fp8<const MANTISSA: u32>;

macro_rules! wide_type {
    ($type:ty, $size:literal, $load:ident, |$pair:pat_param, $to:ident| $store:expr) => {
        impl Widen for $type {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn widen<L: Lanes>(from: *const u8) -> L {
                // SAFETY: the terms are the same.
                unsafe { L::$load(from) }
            }
        }

        impl Narrow for $type {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn narrow<L: Lanes>(values: [L; BATCH], _: f32, to: *mut u8) {
                for first in [0, 2] {
                    let $pair = [values[first], values[first + 1]];
                    let $to = to.wrapping_add(first * L::LANES * $size);
                    // SAFETY: the terms are the same.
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
#[inline(always)]
unsafe fn round_to_bf16<L: Lanes>(value: L) -> L {
    // SAFETY: the terms are the same.
    unsafe {
        let odd = value.shift_right(16).and(L::splat(1));
        value.if_nan(value.or(L::splat(0x40_0000)), value.add(L::splat(0x7fff)).add(odd))
    }
}

impl<const MANTISSA: u32> Fp8<MANTISSA> {
    const LARGEST: f32 = if MANTISSA == 3 { 448.0 } else { 57344.0 };
    const LARGEST_CODE: u8 = if MANTISSA == 3 { 0x7e } else { 0x7b };
    /// The f32 exponent field of the smallest normal value.
    const LEAST_EXPONENT: u32 = if MANTISSA == 3 { 127 - 6 } else { 127 - 14 };

    /// The code of a value's magnitude, not yet saturated.
    #[inline(always)]
    unsafe fn code<L: Lanes>(value: L) -> L {
        let dropped = 23 - MANTISSA;
        // Adding a number whose last bit is worth one fp8 step rounds to nearest even, and counts the steps in
        // the low half of the sum. That half starts out at what cancels the bias of the exponent in the high one.
        let unbias = (1 << 16) - ((Self::LEAST_EXPONENT + dropped) << MANTISSA);
        let rounder = (127 + dropped) << 23 | unbias;
        // The exponent starts at bit 7 of the high half, and belongs just above the code's mantissa.
        let excess = 7 - MANTISSA;
        // SAFETY: the terms are the same.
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
    unsafe fn narrow<L: Lanes>(mut values: [L; BATCH], factor: f32, to: *mut u8) {
        let mut codes = values;
        // SAFETY: the terms are the same.
        unsafe {
            for (value, code) in values.iter_mut().zip(&mut codes) {
                *value = value.mul_f32(L::splat(factor.to_bits())).min_f32(L::splat(Self::LARGEST.to_bits()));
                *code = Self::code(*value);
            }
            let signs = L::to_bytes(values).and(L::splat(0x8080_8080));
            L::to_bytes(codes).min_u8(Self::LARGEST_CODE).or(signs).store_bytes(to);
        }
    }
}

#[inline(always)]
pub unsafe fn cast<V: Vector, L: Lanes, From: Widen, To: Narrow>(rows: &Rows, traffic: &mut Traffic) {
    let (len, batch) = (rows.bytes / From::SIZE, BATCH * L::LANES);
    // SAFETY: the terms are the same. Rows of whole batches get a loop that has nothing else in it.
    unsafe {
        if L::LANES == 1 {
            // The compiler vectorises single lanes better if they are not batched.
            cast_rows::<V, L, From, To>(rows, 0, len, traffic)
        } else if len.is_multiple_of(batch) {
            cast_rows::<V, L, From, To>(rows, len / batch, 0, traffic)
        } else {
            cast_rows::<V, L, From, To>(rows, len / batch, len % batch, traffic)
        }
    }
}

/// A row is `batches` batches, and then `rest` elements.
#[inline(always)]
unsafe fn cast_rows<V: Vector, L: Lanes, From: Widen, To: Narrow>(
    rows: &Rows,
    batches: usize,
    rest: usize,
    traffic: &mut Traffic,
) {
    let Rows { from, to, count, bytes, factor } = *rows;
    let stride = from.stride;
    for row in 0..count {
        let (mut from, mut to) = (from.at(row, 0), to.at(row, 0));
        // SAFETY: the caller vouches for the CPU and for each row, and every access ends within the row.
        unsafe {
            for _ in 0..batches {
                for line in 0..BATCH * L::LANES * From::SIZE / LINE {
                    prefetch_near(Grid { start: from, stride }.at(ROWS_AHEAD, line * LINE));
                }
                let mut values = [L::splat(0); BATCH];
                for value in &mut values {
                    *value = From::widen(from);
                    from = from.add(L::LANES * From::SIZE);
                }
                To::narrow(values, factor, to);
                to = to.add(BATCH * L::LANES * To::SIZE);
            }
            cast_unbatched::<L, From, To>(from, to, rest / L::LANES, factor);
            let whole = rest - rest % L::LANES;
            if whole < rest {
                cast_singly::<From, To>(
                    from.add(whole * From::SIZE),
                    to.add(whole * To::SIZE),
                    rest - whole,
                    factor,
                );
            }
            // A cast takes about as long as a copy of its f32 form.
            traffic.pace::<V>(4 * bytes / From::SIZE);
        }
    }
}

/// Narrows a batch of copies of each vector, which the compiler works out once, and keeps the first.
#[inline(always)]
unsafe fn cast_unbatched<L: Lanes, From: Widen, To: Narrow>(
    from: *const u8,
    to: *mut u8,
    vectors: usize,
    factor: f32,
) {
    for at in (0..vectors).map(|vector| vector * L::LANES) {
        let mut narrowed = MaybeUninit::<[L; BATCH]>::uninit();
        // SAFETY: the caller vouches for the CPU and for the vectors. No type is wider than a lane.
        unsafe {
            let value: L = From::widen(from.add(at * From::SIZE));
            To::narrow([value; BATCH], factor, narrowed.as_mut_ptr().cast());
            to.add(at * To::SIZE).copy_from_nonoverlapping(narrowed.as_ptr().cast(), L::LANES * To::SIZE);
        }
    }
}

#[inline(never)]
unsafe fn cast_singly<From: Widen, To: Narrow>(from: *const u8, to: *mut u8, len: usize, factor: f32) {
    // SAFETY: the caller vouches for `len` elements on each side.
    unsafe { cast_unbatched::<u32, From, To>(from, to, len, factor) }
}

/// The `cast` entry of a backend's table, given its kernel, which is generic over the two types.
macro_rules! cast_table {
    ($kernel:ident) => {
        |from, to| {
            use $crate::DType;
            use $crate::backend::kernel::cast::{Bf16, F16, F32, Fp8};
            match (from, to) {
                (DType::F16, DType::Bf16) => $kernel::<F16, Bf16>,
                (DType::F16, DType::F32) => $kernel::<F16, F32>,
                (DType::F16, DType::F8E4M3) => $kernel::<F16, Fp8<3>>,
                (DType::F16, DType::F8E5M2) => $kernel::<F16, Fp8<2>>,
                (DType::Bf16, DType::F16) => $kernel::<Bf16, F16>,
                (DType::Bf16, DType::F32) => $kernel::<Bf16, F32>,
                (DType::Bf16, DType::F8E4M3) => $kernel::<Bf16, Fp8<3>>,
                (DType::Bf16, DType::F8E5M2) => $kernel::<Bf16, Fp8<2>>,
                (DType::F32, DType::F16) => $kernel::<F32, F16>,
                (DType::F32, DType::Bf16) => $kernel::<F32, Bf16>,
                (DType::F32, DType::F8E4M3) => $kernel::<F32, Fp8<3>>,
                (DType::F32, DType::F8E5M2) => $kernel::<F32, Fp8<2>>,
                _ => unreachable!("no plan casts {from} to {to}"),
            }
        }
    };
}
pub(crate) use cast_table;

//! Casting from 8 bits: there are only 256 inputs, so their results are looked up.

use super::{Vector, align_frame};
use crate::arch::{Pacer, Rows, Traffic};
use crate::format::{DType, Fp8};
use crate::tuning::TICK_ELEMENTS;

/// The entries that one byte shuffle chooses from.
const SLICE: usize = 16;
const MAGNITUDES: usize = Fp8::SIGN as usize;

/// What each code becomes.
#[derive(Clone, Debug)]
pub struct Table {
    entries: [u32; 256],
    /// For each byte of the result, the entries of the codes without a sign. Each is XORed with that of the slice
    /// before, so an entry is the XOR of its place in all the slices up to its own.
    planes: [[u8; MAGNITUDES]; 4],
    /// Whether the negative codes have the second plane to themselves, as they do from or to int8. Otherwise one gives
    /// what it does without its sign bit, with the sign set, and only the sign bit alone is free to give anything.
    has_signs_apart: bool,
    /// The sign bit, if the result has a negative zero.
    sign_of_zero: u8,
}

impl Table {
    /// Between floats, `result` must treat both signs alike. If either type is int8, both must have 8 bits.
    pub fn new(from: DType, to: DType, result: impl Fn(u8) -> u32) -> Self {
        let has_signs_apart = from == DType::I8 || to == DType::I8;
        let entries: [u32; 256] = std::array::from_fn(|code| result(code as u8));
        let entry = |plane: usize, code: usize| match plane {
            1 if has_signs_apart => entries[MAGNITUDES + code] as u8,
            _ => entries[code].to_le_bytes()[plane],
        };
        let step = |plane, code: usize| {
            entry(plane, code) ^ code.checked_sub(SLICE).map_or(0, |before| entry(plane, before))
        };
        let planes = std::array::from_fn(|plane| std::array::from_fn(|code| step(plane, code)));
        let sign_of_zero = if to.fp8().is_none_or(Fp8::has_negative_zero) { Fp8::SIGN } else { 0 };
        Self { entries, planes, has_signs_apart, sign_of_zero }
    }
}

/// A little-endian vector of bytes, in lanes of 16.
///
/// # Safety
///
/// Every method needs a CPU that has this vector.
#[allow(clippy::missing_safety_doc, reason = "it is said once, above")]
pub trait Bytes: Vector {
    unsafe fn repeat(byte: u8) -> Self;
    unsafe fn repeat_lane(lane: &[u8; SLICE]) -> Self;
    unsafe fn bit_and(self, other: Self) -> Self;
    unsafe fn bit_or(self, other: Self) -> Self;
    unsafe fn bit_xor(self, other: Self) -> Self;
    unsafe fn subtract(self, other: Self) -> Self;
    unsafe fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// From its own lane, by the low four bits of each index. A negative index gives zero.
    unsafe fn pick(self, indices: Self) -> Self;
    /// Within each lane, interleaves the bytes of the low halves, and then those of the high halves.
    unsafe fn zip_bytes(self, other: Self) -> [Self; 2];
    unsafe fn zip_pairs(self, other: Self) -> [Self; 2];
    /// Takes each four bytes from the four that `order` names.
    unsafe fn permute(self, order: &[u32; 16]) -> Self;
}

/// # Safety
///
/// The CPU must have `V`, and `rows` must be valid, from bytes to elements of `SIZE` bytes.
#[inline(always)]
pub unsafe fn look_up<V: Bytes, const SIZE: usize>(rows: &Rows, table: &Table, traffic: &mut Traffic) {
    align_frame();
    // SAFETY: the caller vouches for the CPU and the rows. Each loop is compiled for the one kind of table that it gets.
    unsafe {
        if SIZE == 1 && table.has_signs_apart {
            look_up_rows::<V, SIZE, true>(rows, table, traffic)
        } else {
            look_up_rows::<V, SIZE, false>(rows, table, traffic)
        }
    }
}

/// # Safety
///
/// As for [`look_up`].
#[inline(always)]
unsafe fn look_up_rows<V: Bytes, const SIZE: usize, const APART: bool>(
    rows: &Rows,
    table: &Table,
    mut traffic: &mut Traffic,
) {
    let Rows { from, to, count, bytes } = *rows;
    // SAFETY: the caller vouches for the CPU and for each row, and every vector ends within its row.
    unsafe {
        let Some(last) = bytes.checked_sub(V::BYTES) else {
            return look_up_singly::<SIZE>(rows, table, traffic);
        };
        for row in 0..count {
            // The last vector steps back to end with the row, so in place it is read before the others are written.
            let (last_codes, mut at) = (V::load(from.at(row, last)), 0);
            while at < last {
                translate::<V, SIZE, APART>(V::load(from.at(row, at)), table, to.at(row, at * SIZE));
                at += V::BYTES;
            }
            translate::<V, SIZE, APART>(last_codes, table, to.at(row, last * SIZE));
            traffic.tick(bytes.div_ceil(TICK_ELEMENTS));
        }
    }
}

/// # Safety
///
/// The CPU must have `V`, and `SIZE` vectors must be writable at `to`.
#[inline(always)]
unsafe fn translate<V: Bytes, const SIZE: usize, const APART: bool>(codes: V, table: &Table, to: *mut u8) {
    // SAFETY: the caller vouches for the CPU, and for the vectors that are stored.
    unsafe {
        let codes = if SIZE == 1 { codes } else { codes.permute(&const { dealt(V::BYTES / SLICE, SIZE) }) };
        let (zero, sign_bit) = (V::repeat(0), V::repeat(Fp8::SIGN));
        let (mut planes, mut indices) = ([zero; 4], codes.bit_and(V::repeat(!Fp8::SIGN)));
        for slice in 0..MAGNITUDES / SLICE {
            for (plane, entries) in planes[..if APART { 2 } else { SIZE }].iter_mut().zip(&table.planes) {
                *plane = plane.bit_xor(V::repeat_lane(&entries.as_chunks().0[slice]).pick(indices));
            }
            indices = indices.subtract(V::repeat(SLICE as u8));
        }
        if APART {
            return codes.bit_and(sign_bit).if_equal(zero, planes[0], planes[1]).store(to);
        }
        let top = planes[SIZE - 1];
        let kept =
            if SIZE == 1 { top.if_equal(zero, V::repeat(table.sign_of_zero), sign_bit) } else { sign_bit };
        planes[SIZE - 1] = top.bit_or(codes.bit_and(kept));
        for (plane, byte) in planes[..SIZE].iter_mut().zip(table.entries[MAGNITUDES].to_le_bytes()) {
            *plane = codes.if_equal(sign_bit, V::repeat(byte), *plane);
        }

        if SIZE > 1 {
            let [low, high] = [planes[0].zip_bytes(planes[1]), planes[2].zip_bytes(planes[3])];
            let [[a, b], [c, d]] =
                if SIZE == 2 { [low, high] } else { [low[0].zip_pairs(high[0]), low[1].zip_pairs(high[1])] };
            planes = [a, b, c, d];
        }
        for (index, vector) in planes[..SIZE].iter().enumerate() {
            vector.store(to.add(index * V::BYTES));
        }
    }
}

/// Zips stay within lanes, and each makes one vector from the same part of every lane. So a lane is dealt the codes for
/// its own place in each of the `size` vectors.
const fn dealt(lanes: usize, size: usize) -> [u32; 16] {
    let (mut order, part, mut at) = ([0; 16], 4 / size, 0);
    while at < 4 * lanes {
        order[at] = ((at % 4 / part * lanes + at / 4) * part + at % part) as u32;
        at += 1;
    }
    order
}

/// # Safety
///
/// `rows` must be valid, from bytes to elements of `SIZE` bytes.
#[inline(never)]
pub unsafe fn look_up_singly<const SIZE: usize>(rows: &Rows, table: &Table, mut traffic: &mut Traffic) {
    let Rows { from, to, count, bytes } = *rows;
    for row in 0..count {
        for at in 0..bytes {
            // SAFETY: the element is in both rows.
            unsafe {
                let (entry, to) =
                    (table.entries[usize::from(from.at(row, at).read())], to.at(row, at * SIZE));
                match SIZE {
                    1 => to.write(entry as u8),
                    2 => to.cast::<u16>().write(entry as u16),
                    _ => to.cast::<u32>().write(entry),
                }
            }
        }
        traffic.tick(bytes.div_ceil(TICK_ELEMENTS));
    }
}

//! Casting rows: each element is widened to f32 and narrowed again, over any width of vector.

use std::mem::MaybeUninit;

use super::align_frame;
use super::element::{BATCH, Narrow, Quantizer, Widen};
use super::lanes::Lanes;
use crate::arch::hint::prefetch_near;
use crate::arch::{Grid, LINE, Pacer, Rows, Traffic};
use crate::tuning::{CAST_ROWS_AHEAD, TICK_ELEMENTS};

/// # Safety
///
/// The CPU must have `L`, and `rows` must be valid.
#[inline(always)]
pub unsafe fn cast<L: Lanes, From: Widen, To: Narrow>(
    rows: &Rows,
    quantizer: Quantizer,
    traffic: &mut Traffic,
) {
    align_frame();
    let (len, batch) = (rows.bytes / From::SIZE, BATCH * L::LANES);
    // SAFETY: the caller vouches for the CPU and the rows, and each way cuts a row into `len` elements.
    unsafe {
        if L::LANES == 1 {
            // The compiler vectorises single lanes better if they are not batched.
            cast_rows::<L, From, To>(rows, quantizer, 0, len, traffic)
        } else if len.is_multiple_of(batch) {
            // These get a loop that has nothing else in it.
            cast_rows::<L, From, To>(rows, quantizer, len / batch, 0, traffic)
        } else {
            cast_rows::<L, From, To>(rows, quantizer, len / batch, len % batch, traffic)
        }
    }
}

/// # Safety
///
/// As for [`cast`], and a row must be `batches` batches and then `rest` elements.
#[inline(always)]
unsafe fn cast_rows<L: Lanes, From: Widen, To: Narrow>(
    rows: &Rows,
    quantizer: Quantizer,
    batches: usize,
    rest: usize,
    mut traffic: &mut Traffic,
) {
    let Rows { from, to, count, bytes } = *rows;
    debug_assert_eq!((batches * BATCH * L::LANES + rest) * From::SIZE, bytes);
    let (stride, ticks) = (from.stride, (bytes / From::SIZE).div_ceil(TICK_ELEMENTS));
    for row in 0..count {
        let (mut from, mut to) = (from.at(row, 0), to.at(row, 0));
        // SAFETY: the caller vouches for the CPU and for each row, and every access ends within the row.
        unsafe {
            for _ in 0..batches {
                for line in 0..BATCH * L::LANES * From::SIZE / LINE {
                    prefetch_near(Grid { start: from, stride }.at(CAST_ROWS_AHEAD, line * LINE));
                }
                let mut values = [L::splat(0); BATCH];
                for value in &mut values {
                    *value = From::widen(from, quantizer);
                    from = from.add(L::LANES * From::SIZE);
                }
                To::narrow(values, quantizer, to);
                to = to.add(BATCH * L::LANES * To::SIZE);
            }
            cast_unbatched::<L, From, To>(from, to, rest / L::LANES, quantizer);
            let whole = rest - rest % L::LANES;
            if whole < rest {
                cast_singly::<From, To>(
                    from.add(whole * From::SIZE),
                    to.add(whole * To::SIZE),
                    rest - whole,
                    quantizer,
                );
            }
        }
        traffic.tick(ticks);
    }
}

/// Narrows a batch of copies of each vector, which the compiler works out once, and keeps the first.
///
/// # Safety
///
/// The CPU must have `L`, and that many vectors of elements must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn cast_unbatched<L: Lanes, From: Widen, To: Narrow>(
    from: *const u8,
    to: *mut u8,
    vectors: usize,
    quantizer: Quantizer,
) {
    for at in (0..vectors).map(|vector| vector * L::LANES) {
        let mut narrowed = MaybeUninit::<[L; BATCH]>::uninit();
        // SAFETY: the caller vouches for the CPU and for the vectors. No type is wider than a lane.
        unsafe {
            let value: L = From::widen(from.add(at * From::SIZE), quantizer);
            To::narrow([value; BATCH], quantizer, narrowed.as_mut_ptr().cast());
            to.add(at * To::SIZE).copy_from_nonoverlapping(narrowed.as_ptr().cast(), L::LANES * To::SIZE);
        }
    }
}

/// # Safety
///
/// `len` elements must be readable at `from` and writable at `to`.
#[inline(never)]
unsafe fn cast_singly<From: Widen, To: Narrow>(
    from: *const u8,
    to: *mut u8,
    len: usize,
    quantizer: Quantizer,
) {
    // SAFETY: the caller vouches for `len` elements on each side.
    unsafe { cast_unbatched::<u32, From, To>(from, to, len, quantizer) }
}

/// The `cast` entry of a backend's table, given its kernel, which is generic over the two types.
macro_rules! cast_table {
    ($kernel:ident) => {
        |from, to| {
            use $crate::arch::generic::element::{Bf16, F16, F32, Fp8, I8};
            use $crate::format::DType;
            match (from, to) {
                (DType::F16, DType::Bf16) => $kernel::<F16, Bf16>,
                (DType::F16, DType::F32) => $kernel::<F16, F32>,
                (DType::F16, DType::F8E4M3 | DType::F8E4M3Fnuz) => $kernel::<F16, Fp8<3>>,
                (DType::F16, DType::F8E5M2 | DType::F8E5M2Fnuz) => $kernel::<F16, Fp8<2>>,
                (DType::Bf16, DType::F16) => $kernel::<Bf16, F16>,
                (DType::Bf16, DType::F32) => $kernel::<Bf16, F32>,
                (DType::Bf16, DType::F8E4M3 | DType::F8E4M3Fnuz) => $kernel::<Bf16, Fp8<3>>,
                (DType::Bf16, DType::F8E5M2 | DType::F8E5M2Fnuz) => $kernel::<Bf16, Fp8<2>>,
                (DType::F32, DType::F16) => $kernel::<F32, F16>,
                (DType::F32, DType::Bf16) => $kernel::<F32, Bf16>,
                (DType::F32, DType::F8E4M3 | DType::F8E4M3Fnuz) => $kernel::<F32, Fp8<3>>,
                (DType::F32, DType::F8E5M2 | DType::F8E5M2Fnuz) => $kernel::<F32, Fp8<2>>,
                (DType::F16, DType::I8) => $kernel::<F16, I8>,
                (DType::Bf16, DType::I8) => $kernel::<Bf16, I8>,
                (DType::F32, DType::I8) => $kernel::<F32, I8>,
                (DType::I8, DType::F16) => $kernel::<I8, F16>,
                (DType::I8, DType::Bf16) => $kernel::<I8, Bf16>,
                (DType::I8, DType::F32) => $kernel::<I8, F32>,
                _ => unreachable!("no plan casts {from} to {to}"),
            }
        }
    };
}
pub(crate) use cast_table;

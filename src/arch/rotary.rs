//! Reordering the rotary channels of rows. Every backend uses these loops, which the compiler vectorises.

use std::mem::MaybeUninit;

use multiversion::multiversion;

use super::{Pacer, Rows, RowsKernelWith, Traffic};
use crate::format::Rotary;
use crate::tuning::TICK_SHUFFLED;

/// For elements of `size` bytes. Its operand is how many of them rotate.
pub fn kernel(rotary: Rotary, size: usize) -> RowsKernelWith<usize> {
    match (rotary, size) {
        (Rotary::ToInterleaved, 1) => reorder::<u8, 32, true>,
        (Rotary::ToInterleaved, 2) => reorder::<u16, 16, true>,
        (Rotary::ToInterleaved, _) => reorder::<u32, 8, true>,
        (Rotary::ToHalves, 1) => reorder::<u8, 32, false>,
        (Rotary::ToHalves, 2) => reorder::<u16, 16, false>,
        (Rotary::ToHalves, _) => reorder::<u32, 8, false>,
    }
}

/// Takes `PAIRS` pairs at a time.
///
/// # Safety
///
/// `rows` must be valid, and have at least `rotating` elements, which must be even and within the limit.
#[multiversion(targets("x86_64+avx2"))]
unsafe fn reorder<T: Copy, const PAIRS: usize, const INTERLEAVES: bool>(
    rows: &Rows,
    rotating: &usize,
    traffic: &mut Traffic,
) {
    let (Rows { from, to, count, bytes }, mut traffic) = (*rows, traffic);
    let (pairs, rotating_bytes) = (rotating / 2, rotating * size_of::<T>());
    debug_assert!(*rotating <= Rotary::MOST_CHANNELS && rotating_bytes <= bytes);
    let mut saved = MaybeUninit::<[T; Rotary::MOST_CHANNELS]>::uninit();
    for row in 0..count {
        let (mut from, to) = (from.at(row, 0), to.at(row, 0));
        // SAFETY: the caller vouches for the rows, which are the same or apart. `saved` holds all that rotates.
        unsafe {
            if from == to {
                from = saved.as_mut_ptr().cast();
                from.copy_from_nonoverlapping(to, rotating_bytes);
            } else if rotating_bytes < bytes {
                to.add(rotating_bytes)
                    .copy_from_nonoverlapping(from.add(rotating_bytes), bytes - rotating_bytes);
            }
            for first in (0..pairs / PAIRS).map(|batch| batch * PAIRS) {
                move_pairs::<T, PAIRS, INTERLEAVES>(from.cast(), to.cast(), first, pairs);
            }
            for first in pairs - pairs % PAIRS..pairs {
                move_pairs::<T, 1, INTERLEAVES>(from.cast(), to.cast(), first, pairs);
            }
        }
        traffic.tick(bytes.div_ceil(TICK_SHUFFLED));
    }
}

/// Moves `PAIRS` of a row's `all` pairs, from `first` on.
///
/// # Safety
///
/// Those must be pairs of the row, which must be readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn move_pairs<T: Copy, const PAIRS: usize, const INTERLEAVES: bool>(
    from: *const T,
    to: *mut T,
    first: usize,
    all: usize,
) {
    // SAFETY: each access is of those pairs' elements.
    unsafe {
        if INTERLEAVES {
            let [low, high] = [first, all + first].map(|at| from.add(at).cast::<[T; PAIRS]>().read());
            let pairs: [[T; 2]; PAIRS] = std::array::from_fn(|pair| [low[pair], high[pair]]);
            to.add(2 * first).cast::<[[T; 2]; PAIRS]>().write(pairs);
        } else {
            let pairs = from.add(2 * first).cast::<[[T; 2]; PAIRS]>().read();
            to.add(first).cast::<[T; PAIRS]>().write(pairs.map(|pair| pair[0]));
            to.add(all + first).cast::<[T; PAIRS]>().write(pairs.map(|pair| pair[1]));
        }
    }
}

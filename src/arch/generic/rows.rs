//! Copying and swapping rows.

use super::Vector;
use crate::arch::{Grid, LINE, Pacer, Rows, Traffic};
use crate::tuning::TICK_COPIED;

/// # Safety
///
/// The CPU must have `V`, and `rows` must be valid. With `STREAM`, the destination rows must be whole cache lines.
#[inline(always)]
pub unsafe fn copy<V: Vector, const STREAM: bool>(rows: &Rows, traffic: &mut Traffic) {
    debug_assert!(!STREAM || (rows.to.is_aligned() && rows.bytes.is_multiple_of(LINE)));
    // SAFETY: the caller vouches for the CPU and the rows, and only those of a vector or more go to `copy_rows`.
    unsafe {
        // Rows of a length that the compiler knows need no loop of their own.
        match rows.bytes {
            64 => copy_steadily::<V, STREAM>(rows, 64, traffic),
            128 => copy_steadily::<V, STREAM>(rows, 128, traffic),
            256 => copy_steadily::<V, STREAM>(rows, 256, traffic),
            512 => copy_steadily::<V, STREAM>(rows, 512, traffic),
            bytes if bytes >= V::BYTES => copy_rows::<V, STREAM>(rows, bytes, traffic),
            bytes => {
                (0..rows.count).for_each(|row| rows.to.at(row, 0).copy_from(rows.from.at(row, 0), bytes))
            }
        }
    }
}

/// # Safety
///
/// As for [`copy_rows`].
#[inline(always)]
unsafe fn copy_steadily<V: Vector, const STREAM: bool>(rows: &Rows, bytes: usize, traffic: &mut Traffic) {
    // SAFETY: the caller vouches for the CPU, the rows and their length.
    unsafe {
        match traffic.steady(rows.count * bytes / TICK_COPIED) {
            Some(pacer) => copy_rows::<V, STREAM>(rows, bytes, pacer),
            None => copy_rows::<V, STREAM>(rows, bytes, traffic),
        }
    }
}

/// # Safety
///
/// As for [`copy`], and `bytes` must be the rows' length and at least one vector.
#[inline(always)]
unsafe fn copy_rows<V: Vector, const STREAM: bool>(rows: &Rows, bytes: usize, mut pacer: impl Pacer) {
    let Rows { mut from, mut to, mut count, .. } = *rows;
    debug_assert!(bytes == rows.bytes && bytes >= V::BYTES);
    // A shift, since `bytes` may be known only now.
    let batch = (TICK_COPIED >> bytes.ilog2()).max(1);
    // SAFETY: the caller vouches for the CPU and for each row.
    unsafe {
        while count >= batch {
            for _ in 0..batch {
                copy_row::<V, STREAM>(&mut from, &mut to, bytes);
            }
            pacer.tick((bytes / TICK_COPIED).max(1));
            count -= batch;
        }
        for _ in 0..count {
            copy_row::<V, STREAM>(&mut from, &mut to, bytes);
        }
    }
}

/// Copies the first row, and moves both grids on to the next.
///
/// # Safety
///
/// As for [`copy_rows`], for that row.
#[inline(always)]
unsafe fn copy_row<V: Vector, const STREAM: bool>(from: &mut Grid, to: &mut Grid, bytes: usize) {
    let mut at = 0;
    // SAFETY: the caller vouches for the CPU and for the row, and every access ends at or before `bytes`.
    unsafe {
        while at + 4 * V::BYTES <= bytes {
            for vector in 0..4 {
                copy_vector::<V, STREAM>(*from, *to, at + vector * V::BYTES);
            }
            at += 4 * V::BYTES;
        }
        while at < bytes {
            // The last vector steps back to end with the row.
            copy_vector::<V, STREAM>(*from, *to, at.min(bytes - V::BYTES));
            at += V::BYTES;
        }
    }
    (*from, *to) = (from.anchor(1), to.anchor(1));
}

/// # Safety
///
/// The CPU must have `V`, and both grids' first rows a vector at `at`. With `STREAM`, that of `to` must be aligned.
#[inline(always)]
unsafe fn copy_vector<V: Vector, const STREAM: bool>(from: Grid, to: Grid, at: usize) {
    // SAFETY: the caller vouches for the CPU, and for a vector at this place in both rows.
    unsafe {
        let vector = V::load(from.at(0, at));
        if STREAM { vector.stream(to.at(0, at)) } else { vector.store(to.at(0, at)) }
    }
}

/// # Safety
///
/// The CPU must have `V`, and the arguments must suit a [`SwapKernel`](crate::arch::SwapKernel).
#[inline(always)]
pub unsafe fn swap<V: Vector>(runs: Grid, pairs: &[[u16; 2]], mut traffic: &mut Traffic) {
    debug_assert!(runs.stride.is_multiple_of(LINE));
    for pair in pairs {
        let [a, b] = pair.map(|run| runs.at(run.into(), 0));
        for start in (0..runs.stride).step_by(TICK_COPIED) {
            for at in (start..runs.stride.min(start + TICK_COPIED)).step_by(V::BYTES) {
                // SAFETY: the caller vouches for the CPU and for both runs, which are whole vectors.
                unsafe {
                    let (a, b) = (a.add(at), b.add(at));
                    let (of_a, of_b) = (V::load(a), V::load(b));
                    of_a.store(b);
                    of_b.store(a);
                }
            }
            traffic.tick(1);
        }
    }
}

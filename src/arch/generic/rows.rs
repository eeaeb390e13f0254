//! Copying rows.

use super::Vector;
use crate::arch::{Grid, LINE, Rows, Traffic};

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
            128 => copy_rows::<V, STREAM>(rows, 128, traffic),
            256 => copy_rows::<V, STREAM>(rows, 256, traffic),
            bytes if bytes >= V::BYTES => copy_rows::<V, STREAM>(rows, bytes, traffic),
            bytes => {
                (0..rows.count).for_each(|row| rows.to.at(row, 0).copy_from(rows.from.at(row, 0), bytes))
            }
        }
    }
}

/// # Safety
///
/// As for [`copy`], and `bytes` must be the rows' length and at least one vector.
#[inline(always)]
unsafe fn copy_rows<V: Vector, const STREAM: bool>(rows: &Rows, bytes: usize, traffic: &mut Traffic) {
    let Rows { mut from, mut to, count, .. } = *rows;
    debug_assert!(bytes == rows.bytes && bytes >= V::BYTES);
    let mut unreported = 0;
    for _ in 0..count {
        let mut at = 0;
        // SAFETY: the caller vouches for the CPU and for each row, and every access ends at or before `bytes`.
        unsafe {
            while at + 4 * V::BYTES <= bytes {
                for vector in 0..4 {
                    copy_vector::<V, STREAM>(from, to, at + vector * V::BYTES);
                }
                at += 4 * V::BYTES;
            }
            while at < bytes {
                // The last vector steps back to end with the row.
                copy_vector::<V, STREAM>(from, to, at.min(bytes - V::BYTES));
                at += V::BYTES;
            }
            traffic.count::<V>(&mut unreported, bytes);
        }
        (from, to) = (from.skip(1), to.skip(1));
    }
    traffic.carry(unreported);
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

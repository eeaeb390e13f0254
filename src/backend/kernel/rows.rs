//! Copying rows.

use super::{Grid, Meter, Traffic, Vector};

/// Rows to copy or cast, in order. A row may be its own destination, or that of a later row.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub from: Grid,
    pub to: Grid,
    pub count: usize,
    /// The length of a source row.
    pub bytes: usize,
    /// What a quantising cast multiplies by.
    pub factor: f32,
}

impl Rows {
    /// The same rows, last first.
    pub fn reversed(self) -> Self {
        let reverse = |grid: Grid| Grid {
            start: grid.at(self.count.wrapping_sub(1), 0),
            stride: grid.stride.wrapping_neg(),
        };
        Self { from: reverse(self.from), to: reverse(self.to), ..self }
    }
}

#[inline(always)]
pub unsafe fn copy<V: Vector, const STREAM: bool>(rows: &Rows, traffic: &mut Traffic) {
    // SAFETY: the terms are the same. Rows of a length that the compiler knows need no loop of their own.
    unsafe {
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

/// `bytes` is at least one vector.
#[inline(always)]
unsafe fn copy_rows<V: Vector, const STREAM: bool>(rows: &Rows, bytes: usize, traffic: &mut Traffic) {
    let Rows { mut from, mut to, count, .. } = *rows;
    let mut meter = Meter::new(traffic);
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
            meter.count::<V>(bytes);
        }
        (from, to) = (from.skip(1), to.skip(1));
    }
}

#[inline(always)]
unsafe fn copy_vector<V: Vector, const STREAM: bool>(from: Grid, to: Grid, at: usize) {
    // SAFETY: the caller vouches for the CPU, and for a vector at this place in both rows.
    unsafe {
        let vector = V::load(from.at(0, at));
        if STREAM { vector.stream(to.at(0, at)) } else { vector.store(to.at(0, at)) }
    }
}

//! The memory that kernels are given.

use std::ops::Range;

use super::LINE;
use super::hint::opaque_address;
use crate::pattern::Pattern;

/// Memory in some [`Pattern`], with the stride in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub start: *mut u8,
    pub stride: usize,
}

impl Grid {
    #[inline(always)]
    pub fn at(self, strides: usize, bytes: usize) -> *mut u8 {
        self.start.wrapping_add(strides.wrapping_mul(self.stride)).wrapping_add(bytes)
    }

    /// The grid that starts at an element of `size` bytes.
    #[inline(always)]
    pub fn starting_at(self, pattern: Pattern, size: usize, token: usize, channel: usize) -> Self {
        let (strides, elements) = pattern.locate(token, channel);
        Self { start: self.at(strides, elements * size), ..self }
    }

    /// The rows from `row` on.
    #[inline(always)]
    pub fn skip(self, row: usize) -> Self {
        Self { start: self.at(row, 0), ..self }
    }

    /// Like [`skip`](Self::skip), but hidden from the optimiser.
    #[inline(always)]
    pub fn anchor(self, row: usize) -> Self {
        Self { start: opaque_address(self.at(row, 0)), ..self }
    }

    /// Whether its start and stride are whole cache lines, as streaming stores need.
    pub fn is_aligned(self) -> bool {
        (self.start.addr() | self.stride).is_multiple_of(LINE)
    }
}

/// Rows to copy, cast or reorder.
///
/// They are *valid* if each can be read at `from` and written at `to`, aligned for its elements, and lands on no
/// source row but exactly its own.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub from: Grid,
    pub to: Grid,
    pub count: usize,
    /// The length of a source row.
    pub bytes: usize,
}

/// Some tokens of a packed tile's keys or values, and their rows.
///
/// It is *valid* if those elements can be read on one side and written on the other, and the sides do not overlap.
#[derive(Clone, Debug)]
pub struct Area {
    /// Starts at the tile's token 0.
    pub packed: Grid,
    /// Starts at the first of `tokens`.
    pub rows: Grid,
    pub tokens: Range<usize>,
    pub channels: usize,
}

impl Area {
    /// The area of some of its tokens.
    pub fn only(&self, tokens: Range<usize>) -> Self {
        debug_assert!(self.tokens.start <= tokens.start && tokens.end <= self.tokens.end);
        Self { rows: self.rows.skip(tokens.start - self.tokens.start), tokens, ..*self }
    }
}

/// `count` stretches of `len` bytes, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runs {
    pub start: *mut u8,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Runs {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, count: 0, stride: 0 };

    pub fn single(start: *mut u8, len: usize) -> Self {
        Self { start, len, count: 1, stride: 0 }
    }

    pub fn new(Grid { start, stride }: Grid, len: usize, count: usize) -> Self {
        Self { start, len, count, stride }
    }

    /// As one run, if there are no gaps between them.
    pub fn joined(self) -> Self {
        if self.stride == self.len { Self::single(self.start, self.len * self.count) } else { self }
    }
}

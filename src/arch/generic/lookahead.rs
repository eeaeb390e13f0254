//! Attention's prefetching. While a product reads one matrix, it asks for a later one at the same pace.
//!
//! Intel's CPUs are asked for two or four sections side by side, and AMD's for one, with each line asked for twice.

use std::iter::Chain;

use super::attention::{Part, Segment};
use super::floats::Floats;
use super::product::{Operands, Reader};
use crate::arch::hint::{cpu, prefetch_near};
use crate::arch::{Grid, LINE};
use crate::format::Shape;
use crate::tuning::{ATTENTION_LOOKAHEAD_BYTES, Cpu, PREFETCH_AGAIN_BYTES};

/// What a product prefetches, which need not be readable.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    /// As many bytes as it reads, in address order, which the hardware's prefetcher then follows too.
    Run(*const u8),
    /// The places that it reads, in the matrix that starts here.
    Matrix(*const u8),
}

/// Runs ahead of a part's tiles, and says what their two products should prefetch.
pub struct Lookahead<'a> {
    tiles: Chain<Segment<'a>, Segment<'a>>,
    /// Of the last tile that it took.
    halves: Option<[Grid; 2]>,
    shape: Shape,
}

impl<'a> Lookahead<'a> {
    #[inline(always)]
    pub fn new(part: &Part<'a>) -> Self {
        let (format, mut tiles) = (part.segment.format, part.segment.clone().chain(part.then.clone()));
        let shape = format.shape();
        let tile_bytes = shape.block_size * shape.row() * format.dtype().size();
        let halves =
            tiles.by_ref().take(1 + ATTENTION_LOOKAHEAD_BYTES / tile_bytes).last().map(|tile| tile.halves);
        Self { tiles, halves, shape }
    }

    /// For a tile with so many live tokens. At the end it names the tile itself, which costs nothing.
    #[inline(always)]
    pub fn next(&mut self, own: [Grid; 2], live: usize) -> [Next; 2] {
        let after = self.tiles.next().map(|tile| tile.halves);
        let [_, values] = std::mem::replace(&mut self.halves, after).unwrap_or(own).map(|half| half.start);
        let [next_keys, next_values] = after.unwrap_or(own).map(|half| half.start);
        if live < self.shape.block_size {
            [Next::Matrix(next_keys), Next::Matrix(next_values)]
        } else if self.shape.key_dim == self.shape.value_dim {
            // Half a tile less keeps more of it in the first-level cache.
            [Next::Run(values), Next::Run(next_keys)]
        } else {
            [Next::Run(next_keys), Next::Run(next_values)]
        }
    }
}

/// Prefetches [`Next`], in step with a product that reads so many `rows` of a strip at a time.
pub struct Prefetcher {
    at: *const u8,
    strip: *const u8,
    /// The bytes from one piece to the next, from one patch, and from one strip.
    strides: [usize; 3],
    /// How far ahead each line is also asked for. AMD's CPUs drop prefetches while memory is busy.
    again: usize,
}

impl Prefetcher {
    /// Those rows lie in so many pieces, of so many bytes.
    #[inline(always)]
    fn pieces<V: Floats, R: Reader<V>>(rows: usize) -> (usize, usize) {
        let pieces = R::PATTERN.width.map_or(rows, |width| (2 * V::LANES).div_ceil(width));
        (pieces, rows * 2 * V::LANES * R::SIZE / pieces)
    }

    #[inline(always)]
    pub fn new<V: Floats, R: Reader<V>>(operands: &Operands, rows: usize) -> Self {
        let ((pieces, bytes), columns, strip) = (Self::pieces::<V, R>(rows), &operands.columns, 2 * V::LANES);
        let (at, strides) = match operands.next {
            Next::Run(start) => {
                let column = operands.rows.len() * R::SIZE;
                // Each piece follows a section of its own, which is a sixth faster on Sapphire Rapids, and a fifth
                // slower on Zen 5.
                let in_sections = [columns.len() * column / pieces, bytes, strip * column / pieces];
                let strides =
                    if cpu() != Cpu::Other { [bytes, pieces * bytes, strip * column] } else { in_sections };
                (start.wrapping_add(columns.start * column), strides)
            }
            Next::Matrix(start) => {
                let origin = Grid { start: std::ptr::null_mut(), ..operands.matrix };
                let offset = |row, column| R::at(origin, row, column).start.addr();
                let strides = [origin.stride, offset(rows, 0), offset(0, strip)];
                (start.wrapping_add(offset(operands.rows.start, columns.start)), strides)
            }
        };
        Self { at, strip: at, strides, again: if cpu() != Cpu::Other { PREFETCH_AGAIN_BYTES } else { 0 } }
    }

    #[inline(always)]
    pub fn patch<V: Floats, R: Reader<V>>(&mut self, rows: usize) {
        let (pieces, bytes) = Self::pieces::<V, R>(rows);
        for piece in 0..pieces {
            for line in 0..bytes.div_ceil(LINE) {
                let line = self.at.wrapping_add(piece * self.strides[0] + line * LINE);
                prefetch_near(line);
                if bytes >= LINE || piece == 0 {
                    prefetch_near(line.wrapping_add(self.again));
                }
            }
        }
        self.at = self.at.wrapping_add(self.strides[1]);
    }

    #[inline(always)]
    pub fn end_strip(&mut self) {
        self.strip = self.strip.wrapping_add(self.strides[2]);
        self.at = self.strip;
    }
}

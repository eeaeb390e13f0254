//! All that a schedule depends on: where a tile's cells lie, before and after.

use std::ops::Range;

use crate::arch::{LINE, Runs};
use crate::engine::route::Side;
use crate::format::{Format, Half};
use crate::pattern::Axis;
use crate::tuning::{CELL_TOKENS, SCHEDULED_TILE_BYTES, WHOLE_TILE_TOKENS};

/// Kernels load and store whole lanes of this many bytes, so a schedule need tell no smaller places apart.
pub const LANE: usize = 16;
/// A set of cells is the bits of a `u64`.
const MOST_CELLS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    tokens: usize,
    /// The keys and the values in each [`Memory`].
    sides: [[Side; 2]; 3],
    /// Where each of those starts, were all three memories one.
    starts: [[usize; 2]; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Source,
    /// Holds each half as the source does, but without gaps.
    Scratch,
    Destination,
}

/// Some tokens and channels of one half.
#[derive(Clone, Debug)]
pub struct Cell {
    pub half: Half,
    pub tokens: Range<usize>,
    pub channels: Range<usize>,
}

/// Moves one cell, or several that lie side by side.
#[derive(Clone, Debug)]
pub struct Step {
    pub cell: Cell,
    pub from: Memory,
    pub to: Memory,
}

impl Geometry {
    /// `None` unless gapless tiles of one size are packed or unpacked, and their cells are whole lanes.
    pub fn new(
        from: &Format,
        to: &Format,
        source: [Side; 2],
        destination: [Side; 2],
        in_place: bool,
    ) -> Option<Self> {
        let tokens = to.shape().block_size;
        let alike = (from.shape().block_size, from.dtype().size()) == (tokens, to.dtype().size());
        let rows = source.map(|side| side.row_bytes());
        let fits = |side: &Side| {
            side.row_bytes().is_multiple_of(LANE)
                && (side.shuffle.is_some() || side.is_rows() || tokens.is_multiple_of(LANE))
        };
        let is_small =
            alike && tokens <= WHOLE_TILE_TOKENS && tokens * (rows[0] + rows[1]) <= SCHEDULED_TILE_BYTES;
        if from.is_packed() == to.is_packed() || !is_small || !source.iter().chain(&destination).all(fits) {
            return None;
        }
        let (keys, bytes) = (tokens * rows[0], tokens * (rows[0] + rows[1]));
        // From the keys to the values, taking halves that lie apart as if they were neighbours.
        let values_at = |format: &Format, sides: [Side; 2]| match format.is_fused() {
            _ if format.is_packed() => Some(keys),
            true => (sides[0].stride == rows[0] + rows[1]).then_some(rows[0]),
            false => (sides.map(|side| side.stride) == rows).then_some(keys),
        };
        let place = |format: &Format| {
            let offset = |half| format.strides(half).offset;
            (offset(Half::Keys), (!format.is_fused()).then(|| offset(Half::Values)))
        };
        if in_place && place(from) != place(to) {
            return None;
        }
        let gapless = source
            .map(|side| Side { stride: if side.is_rows() { side.row_bytes() } else { side.stride }, ..side });
        let apart = if in_place { 0 } else { 2 * bytes };
        let starts = [
            [0, values_at(from, source)?],
            [bytes, bytes + keys],
            [apart, apart + values_at(to, destination)?],
        ];
        Some(Self { tokens, sides: [source, gapless, destination], starts })
    }

    /// The side that a half is shuffled to or from. It has rows if the half is only copied.
    pub(super) fn packed_side(&self, half: Half) -> &Side {
        let [source, _, destination] = &self.sides;
        if source[half].is_rows() { &destination[half] } else { &source[half] }
    }

    /// The halves that move, each as one cell.
    pub(super) fn halves(&self) -> impl Iterator<Item = Cell> {
        let place = |memory: Memory, half: Half| {
            (self.starts[memory as usize][half], self.sides[memory as usize][half].stride)
        };
        let moves = move |&half: &Half| {
            !self.packed_side(half).is_rows()
                || place(Memory::Source, half) != place(Memory::Destination, half)
        };
        let whole =
            |half: Half| Cell { half, tokens: 0..self.tokens, channels: 0..self.sides[0][half].channels };
        Half::BOTH.into_iter().filter(moves).map(whole)
    }

    /// Cells of whole patches and, where the shape allows, whole lines: small, so that little is saved.
    pub(super) fn cells(&self) -> Vec<Cell> {
        let mut cells = Vec::new();
        for Cell { half, tokens, channels } in self.halves() {
            let side = self.packed_side(half);
            let (pattern, line) = (side.arrangement.pattern, LINE / side.arrangement.size);
            // Without patches, whole rows are the quickest.
            let patch = side.shuffle.map_or((1, channels.end), |shuffle| (shuffle.tokens, shuffle.channels));
            let wanted = match pattern.columns {
                Axis::Tokens => (pattern.width.unwrap_or(line / pattern.group).max(CELL_TOKENS), line),
                // Such a token goes to few lines, and whole rows take fewer calls.
                Axis::Channels => (CELL_TOKENS.max(pattern.group), channels.end),
            };
            let dividing = |step: usize, all: usize| {
                (step..all).step_by(step).find(|&n| all.is_multiple_of(n)).unwrap_or(all)
            };
            let (height, mut width) = (dividing(wanted.0.max(patch.0), tokens.end), wanted.1.max(patch.1));
            let most_across = (MOST_CELLS / 2 / (tokens.end / height)).max(1);
            width = dividing(channels.end.div_ceil(most_across).next_multiple_of(width), channels.end);
            for token in tokens.step_by(height) {
                let cell = |channel| Cell {
                    half,
                    tokens: token..token + height,
                    channels: channel..channel + width,
                };
                cells.extend(channels.clone().step_by(width).map(cell));
            }
        }
        assert!(cells.len() <= MOST_CELLS);
        cells
    }

    /// Where a cell lies, from a half that starts at address 0.
    pub(super) fn runs(&self, memory: Memory, cell: &Cell) -> Runs {
        self.sides[memory as usize][cell.half].runs(
            std::ptr::null_mut(),
            cell.tokens.clone(),
            cell.channels.clone(),
        )
    }

    /// The lanes of a cell, numbered through all three memories.
    pub(super) fn lanes(&self, memory: Memory, cell: &Cell) -> impl Iterator<Item = usize> + use<> {
        let Runs { start, len, count, stride } = self.runs(memory, cell);
        let start = self.starts[memory as usize][cell.half] + start.addr();
        assert!((start | len | stride).is_multiple_of(LANE));
        (0..count).flat_map(move |run| (start + run * stride) / LANE..(start + run * stride + len) / LANE)
    }

    pub(super) fn lane_count(&self) -> usize {
        3 * self.starts[Memory::Scratch as usize][Half::Keys] / LANE
    }
}

//! The two steps of the general way to move a tile.
//!
//! Keys and values each pass through plain rows: they are *gathered* from the source (unshuffled, cast,
//! reordered, and padded with zeros), and then *emitted* in the destination's pattern. A step with nothing to do is left out.

use std::ops::Range;

use super::route::Stage;
use super::side::Side;
use super::task::Tile;
use super::worker::Worker;
use crate::arch::{Area, Grid, Rows, rotary};
use crate::format::Half;
use crate::pattern::Axis;

impl Worker<'_> {
    /// Fills `to` with a row for each of the tile's tokens, in the destination's type.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared. Those rows must be writable, and apart from the source unless they are
    /// its own rows.
    pub(super) unsafe fn gather(&mut self, tile: &Tile, half: Half, to: Grid) {
        let (route, source) = (tile.route, &tile.route.source[half]);
        for segment in tile.segments() {
            let (packed, count) = (source.grid(tile.source_start(half, segment.block)), segment.tokens.len());
            let to = to.skip(segment.done);
            // SAFETY: the segment is in a source tile, and its rows are in `to` and in the stage.
            unsafe {
                let from = if source.is_rows() {
                    packed.skip(segment.tokens.start)
                } else {
                    let resizes = source.row_bytes() != route.destination[half].row_bytes();
                    let rows = if resizes { self.claim(tile, Stage::Uncast, source.row_bytes()) } else { to };
                    self.shuffle(
                        tile,
                        source,
                        &Area { packed, rows, tokens: segment.tokens, channels: source.channels },
                    );
                    rows
                };
                self.change(tile, half, Rows { from, to, count, bytes: source.row_bytes() });
            }
        }
        for row in tile.live..tile.tokens.len() {
            // SAFETY: `to` has a writable row for each token.
            unsafe { to.at(row, 0).write_bytes(0, route.destination[half].row_bytes()) };
        }
    }

    /// The same into a stage, which it gives.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared.
    pub(super) unsafe fn gather_to(&mut self, tile: &Tile, half: Half, stage: Stage) -> Grid {
        let rows = self.claim(tile, stage, tile.route.destination[half].row_bytes());
        // SAFETY: the stage has a row for each token.
        unsafe { self.gather(tile, half, rows) };
        rows
    }

    /// Casts and reorders rows of the source's type, or else copies them if they are not in place.
    ///
    /// # Safety
    ///
    /// The tile must be prepared, and the rows valid for its half.
    #[inline]
    unsafe fn change(&mut self, tile: &Tile, half: Half, mut rows: Rows) {
        let route = tile.route;
        // SAFETY: the kernels are the route's, each gets rows of its own type, and a change's rotary size suits the keys.
        unsafe {
            if let Some(caster) = &route.caster {
                caster.run(half, tile.source_head, &rows, &mut self.traffic);
                (rows.from, rows.bytes) = (rows.to, route.destination[half].row_bytes());
            }
            if let Some((order, rotating)) = route.change.rotary(half) {
                rotary::kernel(order, route.to.dtype().size())(&rows, &rotating, &mut self.traffic);
            } else if rows.from != rows.to {
                (route.kernels.copy)(&rows, &mut self.traffic);
            }
        }
    }

    /// Writes the tile's tokens from `rows`, in the destination's pattern, into the tile or stage at `start`.
    ///
    /// # Safety
    ///
    /// The tile must be prepared. There must be a readable row for each token, and apart from those the tokens'
    /// places after `start` must be writable.
    pub(super) unsafe fn emit(&mut self, tile: &Tile, half: Half, rows: Grid, start: *mut u8) {
        let (side, tokens) = (&tile.route.destination[half], tile.tokens.clone());
        // SAFETY: the caller vouches for the rows and for their places.
        unsafe {
            if side.is_rows() {
                let (to, bytes) = (side.grid(start).skip(tokens.start), side.row_bytes());
                let rows = Rows { from: rows, to, count: tokens.len(), bytes };
                (tile.route.kernels.copy)(&rows, &mut self.traffic);
            } else {
                self.shuffle(
                    tile,
                    side,
                    &Area { packed: side.grid(start), rows, tokens, channels: side.channels },
                );
            }
        }
    }

    /// Moves an area, and no byte outside it: another thread may be writing the neighbouring slots.
    ///
    /// # Safety
    ///
    /// The tile must be prepared, and the area valid and of one of its sides.
    unsafe fn shuffle(&mut self, tile: &Tile, side: &Side, area: &Area) {
        let (pattern, Range { start, end }) = (side.arrangement.pattern, area.tokens.clone());
        // A patch may start on any whole panel or group, or anywhere if it stays within one.
        let mask =
            if pattern.columns == Axis::Tokens { pattern.width.unwrap_or(1) } else { pattern.group } - 1;
        let first = end.min((start + mask) & !mask);
        let last = first.max(end & !mask);
        for tokens in [start..first, first..last, last..end].into_iter().filter(|tokens| !tokens.is_empty()) {
            // SAFETY: these are some of the area's tokens, which are whole panels or groups, or within one.
            unsafe { self.cover(tile, side, &area.only(tokens)) };
        }
    }

    /// Covers an area with the widest patches that fit, of which the last steps back to end with it. That moves some
    /// tokens twice, and needs no masks. Too few tokens for any patch go to the kernel for edges.
    ///
    /// # Safety
    ///
    /// As for [`shuffle`](Self::shuffle), and the tokens must be whole panels or groups, or lie within one.
    #[inline]
    unsafe fn cover(&mut self, tile: &Tile, side: &Side, area: &Area) {
        let (Range { start, end }, count) = (area.tokens.clone(), area.tokens.len());
        let fitting =
            [side.shuffle, side.narrow_shuffle].into_iter().flatten().find(|shuffle| shuffle.tokens <= count);
        // SAFETY: each kernel is the side's, and each patch is within the area and starts where one may.
        unsafe {
            let Some(shuffle) = fitting else {
                return (tile.route.kernels.edge)(side.arrangement, area, &mut self.traffic);
            };
            let rest = count & (shuffle.tokens - 1);
            (shuffle.run)(&area.only(start..end - rest), &mut self.traffic);
            if rest > 0 {
                let last = side.narrow_shuffle.filter(|narrow| rest <= narrow.tokens).unwrap_or(shuffle);
                (last.run)(&area.only(end - last.tokens..end), &mut self.traffic);
            }
        }
    }
}

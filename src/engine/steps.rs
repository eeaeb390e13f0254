//! The two steps of the general way to move a tile.
//!
//! Keys and values each pass through plain rows: they are *gathered* from the source (unshuffled, cast, and
//! padded with zeros), and then *emitted* in the destination's pattern. A step with nothing to do is left out.

use super::route::Stage;
use super::side::Side;
use super::{Mover, Tile};
use crate::arch::{Area, Grid, Rows, Shuffle};
use crate::format::Half;

impl Mover<'_> {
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
                if from != to || route.casts() {
                    (route.convert)(&rows(tile, half, from, to, count), &mut self.traffic);
                }
            }
        }
        // SAFETY: `to` has a writable row for each token.
        unsafe { zero_tail(tile, half, to) };
    }

    /// Writes the tile's tokens from `rows`, in the destination's pattern, into the tile or image at `start`.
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
                let rows = Rows { from: rows, to, count: tokens.len(), bytes, factor: 1.0 };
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

    /// Gives the area to the side's patches, as far as they cover it, and the rest to the kernel for edges.
    ///
    /// # Safety
    ///
    /// The tile must be prepared, and the area valid and of one of its sides.
    pub(super) unsafe fn shuffle(&mut self, tile: &Tile, side: &Side, area: &Area) {
        // SAFETY: each kernel is the side's, and is given some of the area.
        unsafe {
            for edge in self.shuffle_patches(side.shuffle, area) {
                for rest in self.shuffle_patches(side.narrow_shuffle, &edge) {
                    (tile.route.kernels.edge)(side.arrangement, &rest, &mut self.traffic);
                }
            }
        }
    }

    /// Moves the whole patches of an area, and gives what is left before and after them.
    ///
    /// # Safety
    ///
    /// The shuffle must be able to run, and the area must be valid, with channels that its patches divide.
    #[inline]
    unsafe fn shuffle_patches<'b>(
        &mut self,
        shuffle: Option<&Shuffle>,
        area: &'b Area,
    ) -> impl Iterator<Item = Area> + use<'b> {
        let (start, end) = (area.tokens.start, area.tokens.end);
        let mut patched = end..end;
        if let Some(shuffle) = shuffle {
            let mask = shuffle.tokens - 1;
            if (start + mask) & !mask < end & !mask {
                patched = (start + mask) & !mask..end & !mask;
                // SAFETY: the tokens are in the area, and start and end on a patch.
                unsafe { (shuffle.run)(&area.only(patched.clone()), &mut self.traffic) };
            }
        }
        [start..patched.start, patched.end..end]
            .into_iter()
            .filter(|edge| !edge.is_empty())
            .map(|edge| area.only(edge))
    }
}

/// `count` rows of the source's type.
pub(super) fn rows(tile: &Tile, half: Half, from: Grid, to: Grid, count: usize) -> Rows {
    Rows { from, to, count, bytes: tile.route.source[half].row_bytes(), factor: tile.route.factors[half] }
}

/// # Safety
///
/// There must be a writable row for each of the tile's tokens.
pub(super) unsafe fn zero_tail(tile: &Tile, half: Half, rows: Grid) {
    for row in tile.live..tile.tokens.len() {
        // SAFETY: this is one of those rows.
        unsafe { rows.at(row, 0).write_bytes(0, tile.route.destination[half].row_bytes()) };
    }
}

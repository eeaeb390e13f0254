//! Tiles that are written over their own source, or over that of others.

use super::reference;
use super::steps::zero_tail;
use super::task::{Block, Store, Tile};
use super::ways::Moment;
use super::worker::Worker;
use crate::arch::Grid;
use crate::format::Half::{self, Keys, Values};

impl Worker<'_> {
    /// # Safety
    ///
    /// The tile must be valid and prepared, and have the same bytes in both formats.
    pub(super) unsafe fn rewrite(&mut self, tile: &Tile) {
        let route = tile.route;
        // SAFETY: the tile has all of a block's tokens if it has a schedule, since only plain rows are cut up in
        // place. Its tail is zeroed while it is rows.
        unsafe {
            match &tile.cut.schedule {
                Some(schedule) if route.to.is_packed() => {
                    for half in Half::BOTH.into_iter().filter(|_| tile.live < tile.tokens.len()) {
                        zero_tail(tile, half, route.source[half].grid(tile.source_start(half, tile.block)));
                    }
                    self.follow(schedule, tile, tile.block, Store::Cached);
                }
                Some(schedule) => {
                    self.follow(schedule, tile, tile.block, Store::Cached);
                    Half::BOTH
                        .into_iter()
                        .for_each(|half| zero_tail(tile, half, tile.destination_rows(half)));
                }
                None if route.is_identity && tile.live == tile.tokens.len() => {}
                None => self.stage_and_emit(tile),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`rewrite`](Self::rewrite).
    unsafe fn stage_and_emit(&mut self, tile: &Tile) {
        let moments = tile.route.moments;
        let mut staged = [None; 2];
        for &half in tile.route.halves() {
            // SAFETY: the tile and its stages are valid, and the moments overwrite nothing before it is read.
            unsafe {
                if moments[half] == Moment::RowByRow {
                    self.gather(tile, half, tile.destination_rows(half));
                    continue;
                }
                let stage = self.claim(tile, half.into(), tile.route.destination[half].row_bytes());
                self.gather(tile, half, stage);
                if moments[half] == Moment::AfterItself {
                    self.emit(tile, half, stage, tile.destination_start(half));
                } else {
                    staged[half as usize] = Some(stage);
                }
            }
        }
        // The half that was staged last is the likelier to be in the first-level cache.
        for half in [Values, Keys] {
            if let Some(stage) = staged[half] {
                // SAFETY: the whole source has been read.
                unsafe { self.emit(tile, half, stage, tile.destination_start(half)) };
            }
        }
    }

    /// Stages all the block's tiles, and only then writes them. Elements keep their size, so no stage is claimed.
    ///
    /// # Safety
    ///
    /// The block must be valid and prepared, and have the same bytes in both formats. `scratch` must be free, and as
    /// long as the block.
    pub(super) unsafe fn regroup(&mut self, block: &Block, scratch: *mut u8) {
        let (route, tokens) = (block.route, block.route.to.shape().block_size);
        let stages =
            (0..block.tiles().len()).map(|index| scratch.wrapping_add(index * tokens * route.token_bytes()));
        let staged = || block.tiles().zip(stages.clone());
        // SAFETY: each tile has a stage of its own, and nothing is written until all are staged.
        unsafe {
            staged().for_each(|(tile, stage)| self.save(&tile, stage));
            // What was staged last is the likeliest to be in the nearer caches.
            staged().rev().for_each(|(tile, stage)| self.restore(&tile, stage));
        }
    }

    /// Reads a tile whose elements keep their size into `stage`.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared, and `stage` must be free, with room for its tokens.
    pub(super) unsafe fn save(&mut self, tile: &Tile, stage: *mut u8) {
        // SAFETY: the caller vouches for the tile and the stage.
        unsafe {
            if tile.route.is_reference {
                return reference::read(tile, stage);
            }
            tile.route.halves().iter().for_each(|&half| self.gather(tile, half, saved(tile, half, stage)));
        }
    }

    /// # Safety
    ///
    /// The tile must be valid and prepared, and [`save`](Self::save) must have filled `stage` for it.
    pub(super) unsafe fn restore(&mut self, tile: &Tile, stage: *mut u8) {
        // SAFETY: the caller vouches for the tile and the stage.
        unsafe {
            if tile.route.is_reference {
                return reference::write(tile, stage);
            }
            for &half in tile.route.halves() {
                self.emit(tile, half, saved(tile, half, stage), tile.destination_start(half));
            }
        }
    }
}

/// A stage holds the keys' rows, and then the values'.
fn saved(tile: &Tile, half: Half, stage: *mut u8) -> Grid {
    let sides = &tile.route.destination;
    let before = half as usize * tile.tokens.len() * sides[Keys].row_bytes();
    Grid { start: stage.wrapping_add(before), stride: sides[half].row_bytes() }
}

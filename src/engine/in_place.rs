//! Tiles that are written over their own source, or over their block's.

use super::steps::zero_tail;
use super::{Block, Mover, Store, Tile, reference};
use crate::arch::Grid;
use crate::format::Format;
use crate::format::Half::{self, Keys, Values};

/// When the general way can write a half.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Moment {
    /// Its rows stay where they are, so as each is read.
    RowByRow,
    /// It keeps its own bytes, so once it has been read.
    AfterItself,
    AfterBoth,
}

impl Moment {
    pub fn choose(from: &Format, to: &Format, half: Half, stays_rows: bool) -> Self {
        let place = |format: &Format| (format.strides(half).offset, format.tile_span(half));
        match place(from) == place(to) {
            true if stays_rows => Self::RowByRow,
            true => Self::AfterItself,
            false => Self::AfterBoth,
        }
    }
}

impl Mover<'_> {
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
        // The keys' rows, and then the values'.
        let rows = |half: Half, stage: *mut u8| Grid {
            start: stage.wrapping_add(half as usize * tokens * route.destination[Keys].row_bytes()),
            stride: route.destination[half].row_bytes(),
        };
        // SAFETY: each tile has a stage of its own, and nothing is written until all are staged.
        unsafe {
            if route.is_reference {
                staged().for_each(|(tile, stage)| reference::read(&tile, stage));
                return staged().for_each(|(tile, stage)| reference::write(&tile, stage));
            }
            for (tile, stage) in staged() {
                route.halves().iter().for_each(|&half| self.gather(&tile, half, rows(half, stage)));
            }
            // What was staged last is the likeliest to be in the nearer caches.
            for (tile, stage) in staged().rev() {
                for &half in route.halves() {
                    self.emit(&tile, half, rows(half, stage), tile.destination_start(half));
                }
            }
        }
    }
}

//! Tiles that are written over their own source, or saved so that others can be.
//!
//! ```text
//! if the tile has a schedule: follow it, and zero the tail while it is plain rows
//! else for each half: gather it into a stage, and emit it once nothing unread lies in its place
//! ```

use super::reference;
use super::side::Side;
use super::task::{Store, Tile};
use super::ways::WriteBack;
use super::worker::Worker;
use crate::arch::Grid;
use crate::format::Format;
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
                    zero_plain_tail(tile, &route.from, &route.source);
                    self.follow(schedule, tile, tile.block, Store::Cached);
                }
                Some(schedule) => {
                    self.follow(schedule, tile, tile.block, Store::Cached);
                    zero_plain_tail(tile, &route.to, &route.destination);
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
        let write_backs = tile.route.write_backs;
        let mut staged = [None; 2];
        for &half in tile.route.halves() {
            // SAFETY: the tile and its stages are valid, and no half is written back over what is unread.
            unsafe {
                if write_backs[half] == WriteBack::RowByRow {
                    self.gather(tile, half, tile.destination_rows(half));
                    continue;
                }
                let stage = self.gather_to(tile, half, half.into());
                if write_backs[half] == WriteBack::AfterItself {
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

/// Zeroes the rows after the live ones, where `format` and its `sides` have them.
///
/// # Safety
///
/// The tile must be valid, and have a schedule in place, so that it has no gaps. The format must be its plain one.
unsafe fn zero_plain_tail(tile: &Tile, format: &Format, sides: &[Side; 2]) {
    let tail = tile.tokens.len() - tile.live;
    // Fused rows hold both halves.
    for &half in Half::BOTH.iter().take(if tail == 0 { 0 } else { 2 - usize::from(format.is_fused()) }) {
        let rows =
            sides[half].grid(super::task::start(format, tile.destination, half, tile.block, tile.head));
        // SAFETY: these are the last rows of the tile.
        unsafe { rows.at(tile.live, 0).write_bytes(0, tail * rows.stride) };
    }
}

/// A stage holds the keys' rows, and then the values'.
fn saved(tile: &Tile, half: Half, stage: *mut u8) -> Grid {
    let sides = &tile.route.destination;
    let before = half as usize * tile.tokens.len() * sides[Keys].row_bytes();
    Grid { start: stage.wrapping_add(before), stride: sides[half].row_bytes() }
}

//! Tiles that are written over their own source, or over their block's.

use super::route::Stage;
use super::side::Side;
use super::steps::{rows, zero_tail};
use super::{Block, Mover, Tile, reference};
use crate::arch::Grid;
use crate::format::Format;
use crate::format::Half::{self, Keys, Values};
use crate::pattern::{Axis, Pattern};
use crate::tuning::SLIDE_BYTES;

/// The way that a route's tiles are written over themselves.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rewrite {
    /// The formats are the same, so only a tail is zeroed.
    Tail([Turn; 2]),
    /// Any two formats.
    Stage([Turn; 2]),
    /// Fused rows whose values stay rows, in chunks of so many tokens.
    SlideValues(usize),
    /// Fused rows to keys in panels, likewise.
    SlideKeys(usize),
}

/// When a half can be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Turn {
    /// Its rows stay where they are, so as each is read.
    RowByRow,
    /// It keeps its own bytes, so once it has been read.
    AfterItself,
    AfterBoth,
}

impl Rewrite {
    pub fn choose(from: &Format, to: &Format, source: &[Side; 2], destination: &[Side; 2]) -> Self {
        let turns = Half::BOTH.map(|half| {
            let place = |format: &Format| (format.strides(half).offset, format.tile_span(half));
            match place(from) == place(to) {
                true if source[half].is_rows() && destination[half].is_rows() => Turn::RowByRow,
                true => Turn::AfterItself,
                false => Turn::AfterBoth,
            }
        });
        let [keys, values] = destination;
        let tokens = (SLIDE_BYTES / (keys.row_bytes() + values.row_bytes())).max(1);
        match keys.arrangement.pattern {
            _ if from == to => Self::Tail(turns),
            _ if !from.is_fused() || !to.is_fused() || from.is_packed() || !to.is_packed() => {
                Self::Stage(turns)
            }
            // Keys that slide must end on a panel, or a chunk would write beyond its own bytes.
            Pattern { columns: Axis::Tokens, width: Some(width), .. } => {
                Self::SlideKeys(tokens.next_multiple_of(width.max(keys.patch_tokens())))
            }
            // A value moves by a multiple of the key's length, and must not land on some of itself.
            _ if values.is_rows() && keys.channels >= values.channels => Self::SlideValues(tokens),
            _ => Self::Stage(turns),
        }
    }
}

impl Mover<'_> {
    /// # Safety
    ///
    /// The tile must be valid and prepared, and have the same bytes in both formats.
    pub(super) unsafe fn rewrite(&mut self, tile: &Tile) {
        // SAFETY: `choose` gave the route a way that suits its formats.
        unsafe {
            match tile.route.rewrite {
                Rewrite::Tail(_) if tile.live == tile.tokens.len() => {}
                Rewrite::Tail(turns) | Rewrite::Stage(turns) => self.stage_and_emit(tile, turns),
                Rewrite::SlideValues(tokens) => self.slide_values(tile, tokens),
                Rewrite::SlideKeys(tokens) => self.slide_keys(tile, tokens),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`rewrite`](Self::rewrite), and the turns must be the route's.
    unsafe fn stage_and_emit(&mut self, tile: &Tile, turns: [Turn; 2]) {
        let mut staged = [None; 2];
        for &half in tile.route.halves() {
            // SAFETY: the tile and its stages are valid, and the turns overwrite nothing before it is read.
            unsafe {
                if turns[half] == Turn::RowByRow {
                    self.gather(tile, half, tile.destination_rows(half));
                    continue;
                }
                let stage = self.claim(tile, half.into(), tile.route.destination[half].row_bytes());
                self.gather(tile, half, stage);
                if turns[half] == Turn::AfterItself {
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

    /// From the last token back, the keys are staged and the values slide to the end.
    ///
    /// # Safety
    ///
    /// As for [`rewrite`](Self::rewrite), and this must be the route's way.
    unsafe fn slide_values(&mut self, tile: &Tile, tokens: usize) {
        let keys = self.claim(tile, Stage::Keys, tile.route.destination[Keys].row_bytes());
        // SAFETY: a value lands only on its own token's bytes or a later one's, and those have been read.
        unsafe {
            for chunk in tile.chunks(tokens).rev() {
                self.gather(&chunk, Keys, keys.skip(chunk.tokens.start));
                let from = tile.route.source[Values].grid(tile.source_start(Values, tile.block));
                let to = chunk.destination_rows(Values);
                let rows = rows(tile, Values, from.skip(chunk.tokens.start), to, chunk.live);
                (tile.route.convert)(&rows.reversed(), &mut self.traffic);
                zero_tail(&chunk, Values, to);
            }
            self.emit(tile, Keys, keys, tile.destination_start(Keys));
        }
    }

    /// From the first token on, the values are staged and the keys slide to the front.
    ///
    /// # Safety
    ///
    /// As for [`rewrite`](Self::rewrite), and this must be the route's way.
    unsafe fn slide_keys(&mut self, tile: &Tile, tokens: usize) {
        let (start, sides) = (tile.destination_start(Keys), &tile.route.destination);
        let [keys, values] = Half::BOTH.map(|half| self.claim(tile, half.into(), sides[half].row_bytes()));
        // SAFETY: a chunk's keys land only on its own bytes or an earlier chunk's, and those have been read.
        unsafe {
            for chunk in tile.chunks(tokens) {
                self.gather(&chunk, Values, values.skip(chunk.tokens.start));
                let end = start.wrapping_add(chunk.tokens.end * keys.stride);
                let clear = chunk.ready_rows(Keys).filter(|rows| end <= rows.start);
                if clear.is_none() {
                    self.gather(&chunk, Keys, keys);
                }
                self.emit(&chunk, Keys, clear.unwrap_or(keys), start);
            }
            self.emit(tile, Values, values, tile.destination_start(Values));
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

//! A tile that is written over its own source.

use super::{Part, Pipeline};
use crate::backend::task::TileTask;
use crate::format::Half::{self, Keys, Values};
use crate::{Format, Layout};

/// A fused tile is packed in chunks of about this size, so that what a chunk overwrites is still in the
/// first-level cache from being read.
const CHUNK_BYTES: usize = 16 << 10;

impl Pipeline<'_> {
    pub(super) unsafe fn in_place(&mut self, task: &TileTask) {
        let (from, to) = (&self.route.from, &self.route.to);
        if from == to && task.live == task.tokens.len() {
            return;
        }
        let packs_fused = from.is_fused() && to.is_fused() && !from.is_packed() && to.is_packed();
        // SAFETY: the terms are the same, and each way is given the formats that it needs.
        unsafe {
            match to.layout() {
                _ if !packs_fused => self.stage_and_emit(task),
                Layout::Vec if self.channels(Keys) < self.channels(Values) => self.stage_and_emit(task),
                Layout::Vec => self.pack_sliding_values(task),
                _ => self.pack_sliding_keys(task),
            }
        }
    }

    /// Any two formats.
    unsafe fn stage_and_emit(&mut self, task: &TileTask) {
        let mut staged = [None; 2];
        for &half in self.halves() {
            let (source, destination) = (&self.steps.source[half], &self.steps.destination[half]);
            let (before, after) = (task.source_tile(half, task.block), task.destination_tile(half));
            // SAFETY: the tiles and the scratch are valid, and nothing is overwritten before it is read.
            unsafe {
                if source.is_rows() && destination.is_rows() && source.grid(before) == destination.grid(after)
                {
                    self.gather(task, half, self.destination_rows(task, half));
                    continue;
                }
                let stage = self.claim(half.into(), self.row_bytes(half));
                self.gather(task, half, stage);
                // A half that keeps its own bytes need not wait until the other has been read.
                let gapless = |format: &Format| format.strides(half).token == self.channels(half);
                if before == after && gapless(&self.route.from) && gapless(&self.route.to) {
                    self.emit(task, half, stage, after);
                } else {
                    staged[half as usize] = Some(stage);
                }
            }
        }
        // The half that was staged last is the likelier to be in the first-level cache.
        for half in [Values, Keys] {
            if let Some(stage) = staged[half] {
                // SAFETY: the whole source has been read.
                unsafe { self.emit(task, half, stage, task.destination_tile(half)) };
            }
        }
    }

    /// Fused plain rows to `vec`: from the last token back, the keys are staged and the values slide to the end.
    ///
    /// A value moves by a multiple of the key's length. That must be no shorter than a value, so that no row
    /// lands on part of itself.
    unsafe fn pack_sliding_values(&mut self, task: &TileTask) {
        // SAFETY: a value lands only on its own token's bytes or a later one's, and those have been read.
        unsafe {
            let keys = self.claim(Part::Keys, self.row_bytes(Keys));
            for chunk in task.chunks(self.chunk_tokens()).rev() {
                self.gather(&chunk, Keys, keys.skip(chunk.tokens.start));
                let from = self.steps.source[Values].grid(task.source_tile(Values, task.block));
                let to = self.destination_rows(&chunk, Values);
                let rows = self.rows(Values, from.skip(chunk.tokens.start), to, chunk.live);
                (self.steps.convert)(&rows.reversed(), self.traffic);
                self.zero_tail(&chunk, Values, to);
            }
            self.emit(task, Keys, keys, task.destination_tile(Keys));
        }
    }

    /// Fused plain rows to panels: from the first token on, the values are staged and the keys slide to the front.
    unsafe fn pack_sliding_keys(&mut self, task: &TileTask) {
        let tile = task.destination_tile(Keys);
        // SAFETY: a chunk's keys land only on its own bytes or an earlier chunk's, and those have been read.
        unsafe {
            let [keys, values] = Half::BOTH.map(|half| self.claim(half.into(), self.row_bytes(half)));
            for chunk in task.chunks(self.chunk_tokens()) {
                self.gather(&chunk, Values, values.skip(chunk.tokens.start));
                let end = tile.wrapping_add(chunk.tokens.end * self.row_bytes(Keys));
                let clear = self.ready_rows(&chunk, Keys).filter(|rows| end <= rows.start);
                if clear.is_none() {
                    self.gather(&chunk, Keys, keys);
                }
                self.emit(&chunk, Keys, clear.unwrap_or(keys), tile);
            }
            self.emit(task, Values, values, task.destination_tile(Values));
        }
    }

    fn chunk_tokens(&self) -> usize {
        // Keys that slide must end on a panel, or the chunk would write beyond its own bytes.
        let patch = self.steps.destination[Keys].shuffle.map_or(1, |shuffle| shuffle.tokens);
        let step = self.route.to.layout().panels().map_or(1, |panels| patch.max(panels.width));
        (CHUNK_BYTES / (self.row_bytes(Keys) + self.row_bytes(Values))).max(1).next_multiple_of(step)
    }
}

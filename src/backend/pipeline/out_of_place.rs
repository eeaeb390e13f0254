//! A tile that is written from other memory.

use super::{Part, Pipeline};
use crate::backend::kernel::{Area, Grid, LINE, Pattern, RowsKernel, Runs, ShuffleKernel};
use crate::backend::task::{Mode, TileTask};
use crate::format::Half;

/// A transpose reads many rows, and comes back to each line several times. Rows further apart than this share
/// too few sets of the first-level cache for their lines to still be there.
const MAX_DIRECT_STRIDE: usize = 1024;

/// How a half reaches memory.
#[derive(Clone, Copy)]
enum Way {
    Cached,
    /// With a kernel's own streaming stores.
    StreamShuffle(ShuffleKernel),
    StreamRows(RowsKernel),
    /// Through an image in the scratch, which the traffic streams out. This works at any alignment.
    Drain(Runs),
}

impl Pipeline<'_> {
    pub(super) unsafe fn out_of_place(&mut self, task: &TileTask) {
        for &half in self.halves() {
            let (way, tile) = (self.way(task, half), task.destination_tile(half));
            // SAFETY: the tiles and the scratch are valid. Only a task that fills its runs streams, and no
            // other task writes them until it has settled.
            unsafe {
                let Way::Drain(runs) = way else {
                    self.write(task, half, way, tile);
                    continue;
                };
                let image = self.claim(half.into(), self.row_bytes(half));
                if self.steps.destination[half].is_rows() {
                    self.gather(task, half, image);
                } else {
                    self.write(task, half, Way::Cached, image.start);
                }
                self.steps.kernels.finish_draining(self.traffic);
                self.traffic.start_draining(image.start, runs);
            }
        }
    }

    fn way(&self, task: &TileTask, half: Half) -> Way {
        if task.mode != Mode::Streaming || self.steps.kernels.flush.is_none() {
            return Way::Cached;
        }
        let (side, count, len) = (&self.steps.destination[half], task.tokens.len(), self.row_bytes(half));
        let tile = side.grid(task.destination_tile(half));
        let (direct, runs) = if side.is_rows() {
            let copies = self.only_copies(half) && task.live == count && len.is_multiple_of(LINE);
            let runs = Runs::new(tile.at(task.tokens.start, 0), len, count, tile.stride);
            (self.steps.kernels.stream.filter(|_| copies).map(Way::StreamRows), Some(runs))
        } else {
            let patched =
                side.shuffle.filter(|shuffle| (task.tokens.start | count).is_multiple_of(shuffle.tokens));
            // An image is a whole tile.
            let is_whole = count == self.route.to.shape().block_size;
            (
                patched.and_then(|shuffle| shuffle.stream).map(Way::StreamShuffle),
                is_whole.then(|| Runs::single(tile.start, count * len)),
            )
        };
        match (direct, runs) {
            (Some(way), _) if (tile.start.addr() | tile.stride).is_multiple_of(LINE) => way,
            (_, Some(runs)) if runs.can_stream() => Way::Drain(runs),
            _ => Way::Cached,
        }
    }

    /// Writes the task's tokens of one half to `tile`.
    unsafe fn write(&mut self, task: &TileTask, half: Half, way: Way, tile: *mut u8) {
        let (side, channels) = (&self.steps.destination[half], self.channels(half));
        // SAFETY: `way` checked that the lines are whole, and that a shuffle's tokens are whole patches, which
        // `direct_tokens` keeps whole.
        unsafe {
            match way {
                Way::StreamRows(kernel) => {
                    self.traffic.note_streaming();
                    for segment in task.segments() {
                        let from = self.source_rows(task, half, &segment);
                        let to = side.grid(tile).skip(task.tokens.start + segment.done);
                        kernel(&self.rows(half, from, to, segment.tokens.len()), self.traffic);
                    }
                }
                Way::StreamShuffle(kernel) => {
                    self.traffic.note_streaming();
                    for chunk in task.chunks(self.direct_tokens(task, half)) {
                        let rows = self.rows_to_emit(&chunk, half);
                        kernel(
                            &Area { packed: side.grid(tile), rows, tokens: chunk.tokens, channels },
                            self.traffic,
                        );
                    }
                }
                _ if side.is_rows() => self.gather(task, half, side.grid(tile).skip(task.tokens.start)),
                _ => {
                    for chunk in task.chunks(self.direct_tokens(task, half)) {
                        let rows = self.rows_to_emit(&chunk, half);
                        self.emit(&chunk, half, rows, tile);
                    }
                }
            }
        }
    }

    /// Smaller source blocks are emitted one at a time if they hold whole patches, which saves gathering them.
    fn direct_tokens(&self, task: &TileTask, half: Half) -> usize {
        let block_size = self.route.from.shape().block_size;
        let patch = self.steps.destination[half].shuffle.map_or(1, |shuffle| shuffle.tokens);
        let aligned = (block_size | task.tokens.start) & (patch - 1) == 0;
        if aligned && self.only_copies(half) { block_size } else { task.tokens.len() }
    }

    /// The source's own rows where they will do, and otherwise a gathered copy.
    unsafe fn rows_to_emit(&mut self, task: &TileTask, half: Half) -> Grid {
        let is_tall = self.steps.destination[half].pattern == Pattern::Columns && task.tokens.len() > 1;
        let near = |rows: &Grid| !is_tall || rows.stride <= MAX_DIRECT_STRIDE;
        self.ready_rows(task, half).filter(near).unwrap_or_else(|| {
            // SAFETY: the terms are the same.
            unsafe {
                let stage = self.claim(Part::Stage, self.row_bytes(half));
                self.gather(task, half, stage);
                stage
            }
        })
    }
}

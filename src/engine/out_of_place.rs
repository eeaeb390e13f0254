//! Tiles that are written from other memory.
//!
//! ```text
//! if the tile is whole and has a schedule: follow it
//! else for each half:
//!     if it goes through the caches: gather it, unless the source's rows will do, and emit it
//!     else if a kernel can stream it: the same, with that kernel
//!     else: emit it into a stage, which is drained while the next half is moved
//! ```

use super::route::Stage;
use super::task::{Store, Tile};
use super::ways::Streamer;
use super::worker::Worker;
use crate::arch::{Area, Grid, Rows};
use crate::format::Half;

impl Worker<'_> {
    /// # Safety
    ///
    /// The tile must be valid and prepared, and apart from its source. If it streams, no other may touch what it
    /// writes until the mover has settled.
    pub(super) unsafe fn copy(&mut self, tile: &Tile, store: Store) {
        if let Some(schedule) = &tile.cut.schedule
            && let Some(whole) = tile.segments().next().filter(|segment| segment.tokens.len() == tile.cut.tokens)
            // SAFETY: a route with a schedule has one chunk in a block, which this segment fills.
            && unsafe { self.follow(schedule, tile, whole.block, store) }
        {
            return;
        }
        for &half in tile.route.halves() {
            // SAFETY: the tile is valid and prepared, and the caller leaves alone what streams.
            unsafe {
                if store == Store::Cached || !self.stream(tile, half) {
                    self.write(tile, half, tile.destination_start(half));
                }
            }
        }
    }

    /// Writes a half past the caches, if its place allows. Gives whether it did.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn stream(&mut self, tile: &Tile, half: Half) -> bool {
        let (route, count) = (tile.route, tile.tokens.len());
        let (side, output) = (&route.destination[half], &route.outputs[half]);
        let packed = side.grid(tile.destination_start(half));
        // SAFETY: a streamer gets only aligned memory, and a shuffle whole patches, which `emitted` keeps whole. No
        // stage is claimed again until it has drained.
        unsafe {
            match output.streamer.filter(|_| packed.is_aligned()) {
                Some(Streamer::Copy(kernel)) if tile.live == count => {
                    for segment in tile.segments() {
                        let (from, to) =
                            (tile.source_rows(half, &segment), packed.skip(tile.tokens.start + segment.done));
                        kernel(
                            &Rows { from, to, count: segment.tokens.len(), bytes: side.row_bytes() },
                            &mut self.traffic,
                        );
                    }
                }
                Some(Streamer::Shuffle(kernel))
                    if (tile.tokens.start | count) & (side.patch_tokens() - 1) == 0 =>
                {
                    for chunk in emitted(tile, half) {
                        let rows = self.rows_to_emit(&chunk, half);
                        kernel(
                            &Area { packed, rows, tokens: chunk.tokens, channels: side.channels },
                            &mut self.traffic,
                        );
                    }
                }
                _ => {
                    // A stage holds a packed half only whole.
                    let fits_a_stage = side.is_rows() || count == route.to.shape().block_size;
                    let runs = side.runs(packed.start, tile.tokens.clone(), 0..side.channels).joined();
                    let drains = fits_a_stage && self.traffic.drain.takes(&runs);
                    let Some(streaming) = route.kernels.streaming.filter(|_| drains) else { return false };
                    let stage = self.claim(tile, half.into(), side.row_bytes());
                    if side.is_rows() {
                        self.gather(tile, half, stage)
                    } else {
                        self.write(tile, half, stage.start)
                    }
                    self.traffic.send(usize::MAX);
                    self.traffic.start_draining(streaming.sender, stage.start, runs);
                }
            }
        }
        self.traffic.streamed = true;
        true
    }

    /// Writes the tokens of one half, through the caches, into the tile or stage at `start`.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared, and the tokens' places after `start` writable and apart from its source.
    unsafe fn write(&mut self, tile: &Tile, half: Half, start: *mut u8) {
        let side = &tile.route.destination[half];
        // SAFETY: each chunk is some of the tile, and its rows are the source's or a stage.
        unsafe {
            if side.is_rows() {
                return self.gather(tile, half, side.grid(start).skip(tile.tokens.start));
            }
            for chunk in emitted(tile, half) {
                let rows = self.rows_to_emit(&chunk, half);
                self.emit(&chunk, half, rows, start);
            }
        }
    }

    /// The source's own rows where they will do, and otherwise a gathered copy.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared.
    unsafe fn rows_to_emit(&mut self, tile: &Tile, half: Half) -> Grid {
        let may_read = tile.route.outputs[half].reads_source || tile.tokens.len() == 1;
        // SAFETY: the caller vouches for the tile.
        tile.ready_rows(half)
            .filter(|_| may_read)
            .unwrap_or_else(|| unsafe { self.gather_to(tile, half, Stage::Gathered) })
    }
}

/// The chunks in which a half is emitted.
fn emitted<'a>(tile: &Tile<'a>, half: Half) -> impl Iterator<Item = Tile<'a>> {
    let starts_on_a_patch = tile.tokens.start & (tile.route.destination[half].patch_tokens() - 1) == 0;
    tile.chunks(if starts_on_a_patch { tile.route.outputs[half].tokens } else { usize::MAX })
}

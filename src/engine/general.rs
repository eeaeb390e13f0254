//! The general way to move a tile, and the choice between that and the tile's schedule.
//!
//! Keys and values each pass through plain rows: they are *gathered* from the source (unshuffled, cast, reordered, and
//! padded with zeros), and then *emitted* in the destination's pattern. A step with nothing to do is left out.
//!
//! In place:
//!
//! ```text
//! if the tile has a schedule: follow it, and zero the tail while it is plain rows
//! else for each half: gather it into a stage, and emit it once nothing unread lies in its place
//! ```
//!
//! From other memory:
//!
//! ```text
//! if the tile is whole and has a schedule: follow it
//! else for each half:
//!     if it goes through the caches: gather it, unless the source's rows will do, and emit it
//!     else if a kernel can stream it: the same, with that kernel
//!     else: emit it into a stage, which is drained while the next half is moved
//! ```

use std::ops::Range;

use super::executor::Executor;
use super::route::{Side, Stage};
use super::task::{Saved, Store, Tile};
use super::{reference, task};
use crate::arch::{Area, Grid, Kernels, LINE, Rows, RowsKernel, ShuffleKernel, rotary};
use crate::format::Half::{Keys, Values};
use crate::format::{Format, Half};
use crate::pattern::{Axis, Pattern};
use crate::tuning::MAX_TRANSPOSED_STRIDE;

/// When the general way can write a half.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WriteBack {
    /// Its rows stay where they are, so as each is read.
    RowByRow,
    /// It keeps its own bytes, so once it has been read.
    AfterItself,
    AfterBoth,
}

impl WriteBack {
    pub fn choose(from: &Format, to: &Format, half: Half, stays_rows: bool) -> Self {
        let place = |format: &Format| (format.strides(half).offset, format.tile_span(half));
        match place(from) == place(to) {
            true if stays_rows => Self::RowByRow,
            true => Self::AfterItself,
            false => Self::AfterBoth,
        }
    }
}

/// The way that a route's keys, or its values, are written from other memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Output {
    /// Whether a shuffle may read the source's own rows.
    pub reads_source: bool,
    /// The tokens that are emitted at a time. Smaller source blocks that hold whole patches need no gathering.
    pub tokens: usize,
    pub streamer: Option<Streamer>,
}

/// A kernel with streaming stores of its own. Without one, a half is finished in a stage and drained, at any alignment.
#[derive(Clone, Copy, Debug)]
pub(super) enum Streamer {
    Shuffle(ShuffleKernel),
    Copy(RowsKernel),
}

impl Output {
    pub fn choose(
        kernels: &Kernels,
        from: &Format,
        source: &Side,
        destination: &Side,
        only_copies: bool,
    ) -> Self {
        let is_too_tall =
            destination.arrangement.pattern == Pattern::TRANSPOSED && source.stride > MAX_TRANSPOSED_STRIDE;
        let holds_patches = from.shape().block_size.is_multiple_of(destination.patch_tokens());
        let streamer = match kernels.streaming {
            _ if !destination.is_rows() => {
                destination.shuffle.and_then(|shuffle| shuffle.stream).map(Streamer::Shuffle)
            }
            Some(streaming) if only_copies && destination.row_bytes().is_multiple_of(LINE) => {
                Some(Streamer::Copy(streaming.copy))
            }
            _ => None,
        };
        let tokens = if only_copies && holds_patches { from.shape().block_size } else { usize::MAX };
        Self { reads_source: !is_too_tall, tokens, streamer }
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The tile must be valid and prepared, and have the same bytes in both formats.
    pub(super) unsafe fn rewrite(&mut self, tile: &Tile) {
        let route = tile.route;
        // SAFETY: the tile has all of a block's tokens if it has a schedule, since only plain rows are cut up in
        // place. Its tail is zeroed while it is rows.
        unsafe {
            match &tile.chunking.schedule {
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
    /// The tile must be valid and prepared, and `stage` must have the head's rows, of which the tile's are free.
    pub(super) unsafe fn save(&mut self, tile: &Tile, stage: *mut u8, saved: Saved) {
        // SAFETY: the caller vouches for the tile and the stage.
        unsafe {
            if tile.route.is_reference {
                return reference::read(tile, stage.add(saved.row * tile.route.token_bytes()));
            }
            for &half in tile.route.halves() {
                self.gather(tile, half, saved.grid(tile.route, half, stage));
            }
        }
    }

    /// # Safety
    ///
    /// The tile must be valid and prepared, and [`save`](Self::save) must have filled `stage` for it.
    pub(super) unsafe fn restore(&mut self, tile: &Tile, stage: *mut u8, saved: Saved) {
        // SAFETY: the caller vouches for the tile and the stage.
        unsafe {
            if tile.route.is_reference {
                return reference::write(tile, stage.add(saved.row * tile.route.token_bytes()));
            }
            for &half in tile.route.halves() {
                self.emit(tile, half, saved.grid(tile.route, half, stage), tile.destination_start(half));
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
        let rows = sides[half].grid(task::start(format, tile.destination, half, tile.block, tile.head));
        // SAFETY: these are the last rows of the tile.
        unsafe { rows.at(tile.live, 0).write_bytes(0, tail * rows.stride) };
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The tile must be valid and prepared, and apart from its source. If it streams, no other may touch what it
    /// writes until the executor has settled.
    pub(super) unsafe fn copy(&mut self, tile: &Tile, store: Store) {
        if let Some(schedule) = &tile.chunking.schedule
            && let Some(whole) = tile.segments().next().filter(|segment| segment.tokens.len() == tile.chunking.tokens)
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

impl Executor<'_> {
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
                self.transform(tile, half, Rows { from, to, count, bytes: source.row_bytes() });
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
    unsafe fn transform(&mut self, tile: &Tile, half: Half, mut rows: Rows) {
        let route = tile.route;
        // SAFETY: the kernels are the route's, each gets rows of its own type, and a transform's rotary size suits the
        // keys.
        unsafe {
            if let Some(caster) = &route.caster {
                caster.run(half, tile.source_head, &rows, &mut self.traffic);
                (rows.from, rows.bytes) = (rows.to, route.destination[half].row_bytes());
            }
            if let Some((order, rotating)) = route.transform.rotary(half) {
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
    unsafe fn emit(&mut self, tile: &Tile, half: Half, rows: Grid, start: *mut u8) {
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

//! Taking one tile through the kernels.
//!
//! Keys and values each pass through plain rows: they are *gathered* from the source (unshuffled, cast, and
//! padded with zeros), and then *emitted* in the destination's pattern. A step with nothing to do is left out.

mod block;
mod in_place;
mod out_of_place;
mod parts;
pub mod prefetch;

use super::kernel::{Area, Grid, Rows, Shuffle, Traffic};
use super::portable;
use super::route::{Route, Side, Vectorised};
use super::task::{Mode, Segment, TileTask};
use crate::format::Half;
use parts::Part;
pub use parts::Parts;

/// A route's tiles under way. Its `unsafe` methods need valid tiles of that route, and valid rows where they
/// take some.
pub struct Pipeline<'a> {
    route: &'a Route,
    steps: &'a Vectorised,
    traffic: &'a mut Traffic,
    scratch: *mut u8,
    parts: Parts,
}

impl<'a> Pipeline<'a> {
    /// # Safety
    ///
    /// `steps` must be the route's. `scratch` must hold `parts`, and stay valid until the traffic has drained.
    pub unsafe fn new(
        route: &'a Route,
        steps: &'a Vectorised,
        traffic: &'a mut Traffic,
        scratch: *mut u8,
        parts: Parts,
    ) -> Self {
        Self { route, steps, traffic, scratch, parts }
    }

    /// The pipeline's parts must be the task's.
    pub unsafe fn move_tile(&mut self, task: &TileTask) {
        // SAFETY: the terms are the same.
        unsafe { if task.mode == Mode::InPlace { self.in_place(task) } else { self.out_of_place(task) } }
    }

    fn halves(&self) -> &'static [Half] {
        self.route.to.shape().halves()
    }

    fn channels(&self, half: Half) -> usize {
        self.route.to.shape().channels(half)
    }

    /// The length of a row in the destination's type.
    fn row_bytes(&self, half: Half) -> usize {
        self.channels(half) * self.steps.destination[half].size
    }

    /// The task's first row in the destination, which must have rows.
    fn destination_rows(&self, task: &TileTask, half: Half) -> Grid {
        self.steps.destination[half].grid(task.destination_tile(half)).skip(task.tokens.start)
    }

    /// Whether gathering would only copy the source's rows.
    fn only_copies(&self, half: Half) -> bool {
        self.steps.source[half].is_rows() && !self.route.casts()
    }

    /// A segment's first row in the source, which must have rows.
    fn source_rows(&self, task: &TileTask, half: Half, segment: &Segment) -> Grid {
        self.steps.source[half].grid(task.source_tile(half, segment.block)).skip(segment.tokens.start)
    }

    /// The source's own rows, if they are all live, in one block, and need no gathering.
    fn ready_rows(&self, task: &TileTask, half: Half) -> Option<Grid> {
        let segment = task.segments().next().filter(|segment| segment.tokens.len() == task.tokens.len())?;
        self.only_copies(half).then(|| self.source_rows(task, half, &segment))
    }

    /// A part of the scratch, free to be written.
    unsafe fn claim(&mut self, part: Part, stride: usize) -> Grid {
        let part = self.parts.range(part);
        let grid = Grid { start: self.scratch.wrapping_add(part.start), stride };
        if self.traffic.is_draining_from(grid.start, part.len()) {
            // SAFETY: the route's kernels can run here.
            unsafe { self.steps.kernels.finish_draining(self.traffic) };
        }
        grid
    }

    /// Fills `to` with a row for each of the task's tokens, in the destination's type.
    unsafe fn gather(&mut self, task: &TileTask, half: Half, to: Grid) {
        let (source, channels) = (&self.steps.source[half], self.channels(half));
        for segment in task.segments() {
            let (tile, count) = (source.grid(task.source_tile(half, segment.block)), segment.tokens.len());
            let to = to.skip(segment.done);
            // SAFETY: the segment is in a source tile, and its rows are in `to` and in the scratch.
            unsafe {
                let from = if source.is_rows() {
                    tile.skip(segment.tokens.start)
                } else {
                    let resizes = source.size != self.steps.destination[half].size;
                    let rows = if resizes { self.claim(Part::Uncast, channels * source.size) } else { to };
                    self.shuffle(source, &Area { packed: tile, rows, tokens: segment.tokens, channels });
                    rows
                };
                if from != to || self.route.casts() {
                    (self.steps.convert)(&self.rows(half, from, to, count), self.traffic);
                }
            }
        }
        // SAFETY: the terms are the same.
        unsafe { self.zero_tail(task, half, to) };
    }

    /// Writes the task's tokens from `rows` into `tile`, in the destination's pattern.
    unsafe fn emit(&mut self, task: &TileTask, half: Half, rows: Grid, tile: *mut u8) {
        let (side, tokens) = (&self.steps.destination[half], task.tokens.clone());
        // SAFETY: the caller vouches for the rows and the tile.
        unsafe {
            if side.is_rows() {
                let (to, bytes) = (side.grid(tile).skip(tokens.start), self.row_bytes(half));
                let rows = Rows { from: rows, to, count: tokens.len(), bytes, factor: 1.0 };
                (self.steps.kernels.copy)(&rows, self.traffic);
            } else {
                self.shuffle(
                    side,
                    &Area { packed: side.grid(tile), rows, tokens, channels: self.channels(half) },
                );
            }
        }
    }

    /// `count` rows of the source's type.
    fn rows(&self, half: Half, from: Grid, to: Grid, count: usize) -> Rows {
        let bytes = self.channels(half) * self.steps.source[half].size;
        Rows { from, to, count, bytes, factor: self.route.factors[half] }
    }

    unsafe fn zero_tail(&self, task: &TileTask, half: Half, rows: Grid) {
        for row in task.live..task.tokens.len() {
            // SAFETY: the caller vouches for a row for each token.
            unsafe { rows.at(row, 0).write_bytes(0, self.row_bytes(half)) };
        }
    }

    /// Gives the area to the side's kernels, as far as it has whole patches, and the rest to the portable loop.
    unsafe fn shuffle(&mut self, side: &Side, area: &Area) {
        // SAFETY: each kernel is the side's, and each part is in the area.
        unsafe {
            for edge in self.shuffle_patches(side.shuffle, area) {
                for rest in self.shuffle_patches(side.narrow_shuffle, &edge) {
                    portable::shuffle(side.pattern, side.direction, side.size, &rest, self.traffic);
                }
            }
        }
    }

    /// Moves the whole patches of an area, and gives what is left before and after them.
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
                // SAFETY: the tokens are in the area and start and end on a patch, which divides the channels.
                unsafe { (shuffle.run)(&area.part(patched.clone()), self.traffic) };
            }
        }
        [start..patched.start, patched.end..end]
            .into_iter()
            .filter(|edge| !edge.is_empty())
            .map(|edge| area.part(edge))
    }
}

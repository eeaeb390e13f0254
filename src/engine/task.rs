//! The work that an executor is handed.

use std::ops::Range;

use super::regroup::Block;
use super::route::{Chunking, Route};
use super::scatter::Slots;
use crate::arch::Grid;
use crate::format::{Format, Half};
use crate::request::Tokens;
use crate::tuning::{BATCH_BYTES, BATCH_HEADS, Load};

/// The keys' buffer and the values' buffer, which may be the same.
pub type Buffers = [*mut [u8]; 2];

#[derive(Debug)]
pub enum Task<'a> {
    /// `first`, and the same for the heads after it, each over its own source: `heads` in all.
    InPlace { first: Tile<'a>, heads: usize },
    /// The same from other memory.
    OutOfPlace { first: Tile<'a>, heads: usize, store: Store },
    /// The same for whole tiles that keep their bytes, and lie without gaps in one source `block` and in their own.
    Copy { first: Tile<'a>, heads: usize, block: usize },
    /// Runs of very few tokens.
    Scatter(Slots<'a>),
    /// Tiles that are written over each other's sources.
    Regroup(Block<'a>),
    /// Reads tiles whose elements keep their size into the scratch.
    Save { first: Tile<'a>, heads: usize, saved: Saved },
    /// Writes tiles that were saved.
    Restore { first: Tile<'a>, heads: usize, saved: Saved },
}

/// How far a task takes its tokens. Those that may be written over each other all wait in the scratch half-way.
#[derive(Clone, Copy, Debug)]
pub enum Leg {
    Whole,
    Save(Saved),
    Restore(Saved),
}

/// Where a task's first token waits. For each head the scratch has so many `rows` of keys, and then of values.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub row: usize,
    pub rows: usize,
}

impl Leg {
    /// That of the token so many further on.
    pub fn after(mut self, tokens: impl FnOnce() -> usize) -> Self {
        if let Self::Save(saved) | Self::Restore(saved) = &mut self {
            saved.row += tokens();
        }
        self
    }
}

impl Saved {
    /// Given where the head's rows start.
    pub(super) fn grid(self, route: &Route, half: Half, start: *mut u8) -> Grid {
        let before = half as usize * self.rows * route.destination[Half::Keys].row_bytes();
        Grid { start: start.wrapping_add(before), stride: route.destination[half].row_bytes() }.skip(self.row)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Cached,
    Streaming,
    /// Streaming, and complete by the end of the task, since a later one may write the same bytes.
    Settled,
}

/// Fill `tokens` of one destination tile: `live` of them from the source, and the rest with zeros.
///
/// It is *valid* if its buffers hold the route's formats, its blocks, heads and tokens are within those, and no
/// other thread uses what it writes or writes what it reads.
#[derive(Debug)]
pub struct Tile<'a> {
    pub route: &'a Route,
    /// The route's, for the kind of task. Unless the tile is regrouped, it has no more tokens than this.
    pub chunking: &'a Chunking,
    pub source: Buffers,
    /// Each live token has a place there.
    pub source_tokens: &'a Tokens<'a>,
    pub source_head: usize,
    /// Where the first token is in the source's token order.
    pub first: usize,
    pub live: usize,
    pub destination: Buffers,
    pub block: usize,
    pub head: usize,
    pub tokens: Range<usize>,
}

/// The tokens that a tile takes from one source tile.
#[derive(Debug)]
pub(super) struct Segment {
    pub block: usize,
    /// Within the source block.
    pub tokens: Range<usize>,
    /// How many of the tile's tokens come before them.
    pub done: usize,
}

impl<'a> Task<'a> {
    /// A [`Copy`](Self::Copy) if that will do. The C library writes through the caches without first reading the lines.
    pub fn out_of_place(first: Tile<'a>, heads: usize, store: Store) -> Self {
        let whole = |segment: &Segment| segment.tokens.len() == first.route.to.shape().block_size;
        match (first.route.copies_blocks && store == Store::Cached)
            .then(|| first.segments().next().filter(whole))
        {
            Some(Some(Segment { block, .. })) => Self::Copy { first, heads, block },
            _ => Self::OutOfPlace { first, heads, store },
        }
    }

    /// Its heads, in the batches that are run and prefetched together. A task that is not cut up is one batch.
    pub(super) fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (heads, size) = match self {
            Self::InPlace { first, heads }
            | Self::OutOfPlace { first, heads, .. }
            | Self::Save { first, heads, .. }
            | Self::Restore { first, heads, .. } => {
                let row_bytes = first.route.from.shape().row() * first.route.from.dtype().size();
                (*heads, (BATCH_BYTES / row_bytes / first.tokens.len()).clamp(1, BATCH_HEADS))
            }
            _ => (1, 1),
        };
        let after = move |start: usize| (start < heads).then(|| start..heads.min(start + size));
        std::iter::successors(after(0), move |batch| after(batch.end))
    }

    pub(super) fn load(&self) -> Load {
        let route = self.route();
        let is_scheduled = match self {
            Self::InPlace { first, .. } => first.chunking.schedule.is_some(),
            Self::OutOfPlace { first, store, .. } => {
                first.chunking.schedule.as_ref().is_some_and(|it| *store == Store::Cached || it.can_stream)
            }
            Self::Regroup(block) => block.regrouping.is_by_swaps(),
            _ => false,
        };
        let is_copy = route.copies_blocks && matches!(self, Self::OutOfPlace { .. });
        match is_copy || (is_scheduled && route.to.dtype().size() == 2) {
            _ if route.waits_for_the_core => Load::Heavy,
            true => Load::Light,
            false => Load::Medium,
        }
    }

    pub(super) fn route(&self) -> &'a Route {
        match self {
            Self::InPlace { first, .. } | Self::OutOfPlace { first, .. } => first.route,
            Self::Copy { first, .. } | Self::Save { first, .. } | Self::Restore { first, .. } => first.route,
            Self::Scatter(slots) => slots.first.route,
            Self::Regroup(block) => block.route,
        }
    }
}

impl Tile<'_> {
    /// The same for the head that is so many further on.
    pub(super) fn head(&self, shift: usize) -> Self {
        let (source_head, head) = (self.source_head + shift, self.head + shift);
        Self { source_head, head, tokens: self.tokens.clone(), ..*self }
    }

    pub(super) fn heads(&self, shifts: Range<usize>) -> impl Iterator<Item = Self> {
        shifts.map(|shift| self.head(shift))
    }

    /// Cuts it into `len` tokens at a time.
    pub(super) fn chunks(&self, len: usize) -> impl Iterator<Item = Self> {
        let count = if len >= self.tokens.len() { 1 } else { self.tokens.len().div_ceil(len) };
        (0..count).map(move |index| {
            let (skipped, start) = (index * len, self.tokens.start + index * len);
            let tokens = start..self.tokens.end.min(start.saturating_add(len));
            let live = self.live.saturating_sub(skipped).min(tokens.len());
            Self { first: self.first + skipped, live, tokens, ..*self }
        })
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        let runs =
            self.source_tokens.runs(self.first..self.first + self.live, self.route.from.shape().block_size);
        runs.scan(0, |before, (block, tokens)| {
            let done = std::mem::replace(before, *before + tokens.len());
            Some(Segment { block, tokens, done })
        })
    }

    pub(super) fn source_start(&self, half: Half, block: usize) -> *mut u8 {
        start(&self.route.from, self.source, half, block, self.source_head)
    }

    pub(super) fn destination_start(&self, half: Half) -> *mut u8 {
        debug_assert!(self.live <= self.tokens.len() && self.tokens.end <= self.route.to.shape().block_size);
        start(&self.route.to, self.destination, half, self.block, self.head)
    }

    /// A segment's first row in the source, which must have rows.
    pub(super) fn source_rows(&self, half: Half, segment: &Segment) -> Grid {
        self.route.source[half].grid(self.source_start(half, segment.block)).skip(segment.tokens.start)
    }

    /// The first token's row in the destination, which must have rows.
    pub(super) fn destination_rows(&self, half: Half) -> Grid {
        self.route.destination[half].grid(self.destination_start(half)).skip(self.tokens.start)
    }

    /// The source's own rows, if they are all live, in one block, and need no gathering.
    pub(super) fn ready_rows(&self, half: Half) -> Option<Grid> {
        let segment = self.segments().next().filter(|segment| segment.tokens.len() == self.tokens.len())?;
        self.route.only_copies[half].then(|| self.source_rows(half, &segment))
    }
}

/// Where a tile's keys or values start. Kernels stay within the tile.
pub(super) fn start(format: &Format, buffers: Buffers, half: Half, block: usize, head: usize) -> *mut u8 {
    let (offset, size, shape) = (format.tile_start(half, block, head), format.dtype().size(), format.shape());
    debug_assert!(block < shape.blocks && head < shape.heads, "tile ({block}, {head}) is not in {shape:?}");
    debug_assert!(
        (offset + format.tile_span(half)) * size <= buffers[half].len(),
        "a tile leaves its buffer"
    );
    buffers[half].cast::<u8>().wrapping_add(offset * size)
}

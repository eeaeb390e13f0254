//! The work that a backend is handed.

use std::ops::Range;

use super::Route;
use crate::format::Half;
use crate::plan::Spans;
use crate::{Format, Shape};

/// The keys' buffer and the values' buffer, which may be the same.
pub(crate) type Buffers = [*mut [u8]; 2];

#[derive(Debug)]
pub(crate) enum Task<'a> {
    /// `first`, and the same for the heads after it: `heads` in all.
    Tiles {
        first: TileTask<'a>,
        heads: usize,
        /// Whether all streamed stores must be complete after this task, since a later one may write the same bytes.
        settles: bool,
    },
    Block(BlockTask<'a>),
}

/// How a tile is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Over its own source, or its block's.
    InPlace,
    Cached,
    Streaming,
}

/// Fill `tokens` of one destination tile: `live` of them from the source, and the rest with zeros.
#[derive(Debug)]
pub(crate) struct TileTask<'a> {
    pub route: &'a Route,
    pub source: Buffers,
    /// The source's blocks in token order; `None` for 0, 1, 2 and so on.
    pub source_blocks: Option<&'a [usize]>,
    pub source_head: usize,
    /// Where the first token is in the source's token order.
    pub first: usize,
    pub live: usize,
    pub destination: Buffers,
    pub block: usize,
    pub head: usize,
    pub tokens: Range<usize>,
    pub mode: Mode,
}

/// Convert one block of the larger block size in place, zeroing all but `live` tokens.
#[derive(Debug)]
pub(crate) struct BlockTask<'a> {
    pub route: &'a Route,
    pub cache: Buffers,
    pub spans: &'a Spans,
    pub block: usize,
    pub live: usize,
}

/// The tokens that a task takes from one source tile.
#[derive(Debug)]
pub(super) struct Segment {
    pub block: usize,
    /// Within the source block.
    pub tokens: Range<usize>,
    /// How many of the task's tokens come before them.
    pub done: usize,
}

impl TileTask<'_> {
    /// The same task, `heads` further on.
    pub(super) fn shifted(&self, heads: usize) -> Self {
        let (source_head, head) = (self.source_head + heads, self.head + heads);
        Self { source_head, head, tokens: self.tokens.clone(), ..*self }
    }

    /// The size of the task's tokens in the destination's type.
    pub(super) fn bytes(&self) -> usize {
        self.tokens.len() * self.route.to.shape().row() * self.route.to.dtype().size()
    }

    /// The task, cut into tasks of `len` tokens.
    pub(super) fn chunks(&self, len: usize) -> impl DoubleEndedIterator<Item = Self> {
        let count = if len >= self.tokens.len() { 1 } else { self.tokens.len().div_ceil(len) };
        (0..count).map(move |index| {
            let (skipped, start) = (index * len, self.tokens.start + index * len);
            let tokens = start..self.tokens.end.min(start + len);
            let live = self.live.saturating_sub(skipped).min(tokens.len());
            Self { first: self.first + skipped, live, tokens, ..*self }
        })
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        let block_size = self.route.from.shape().block_size;
        let (mut position, mut start, mut done) = (self.first / block_size, self.first % block_size, 0);
        std::iter::from_fn(move || {
            let len = (self.live - done).min(block_size - start);
            (len > 0).then(|| {
                let block = self.source_blocks.map_or(position, |ids| ids[position]);
                let segment = Segment { block, tokens: start..start + len, done };
                (position, start, done) = (position + 1, 0, done + len);
                segment
            })
        })
    }

    pub(super) fn source_tile(&self, half: Half, block: usize) -> *mut u8 {
        tile(&self.route.from, self.source, half, block, self.source_head)
    }

    pub(super) fn destination_tile(&self, half: Half) -> *mut u8 {
        debug_assert!(self.live <= self.tokens.len() && self.tokens.end <= self.route.to.shape().block_size);
        tile(&self.route.to, self.destination, half, self.block, self.head)
    }
}

/// Every pointer that a kernel gets is made here, and stays within the tile.
fn tile(format: &Format, buffers: Buffers, half: Half, block: usize, head: usize) -> *mut u8 {
    let (offset, size, shape) =
        (format.tile_offset(half, block, head), format.dtype().size(), format.shape());
    debug_assert!(block < shape.blocks && head < shape.heads, "tile ({block}, {head}) is not in {shape:?}");
    debug_assert!(
        (offset + format.tile_span(half)) * size <= buffers[half].len(),
        "a tile leaves its buffer"
    );
    buffers[half].cast::<u8>().wrapping_add(offset * size)
}

impl<'a> BlockTask<'a> {
    /// The block's gapless stretches, as start and length in bytes: one, or one for each half.
    pub(super) fn stretches(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        let size = self.route.to.dtype().size();
        self.spans[..1 + usize::from(self.spans[0] != self.spans[1])].iter().map(move |span| {
            (
                self.cache[span.buffer]
                    .cast::<u8>()
                    .wrapping_add((span.start + self.block * span.stride) * size),
                span.len * size,
            )
        })
    }

    /// A task for each tile that is written. None may write until all have read.
    pub(super) fn tiles(&self) -> impl DoubleEndedIterator<Item = TileTask<'a>> + ExactSizeIterator {
        let Shape { heads, block_size, .. } = self.route.to.shape();
        let blocks = self.route.larger_block_size() / block_size;
        (0..blocks * heads).map(move |index| {
            let (part, head) = (index / heads, index % heads);
            let block = self.block * blocks + part;
            TileTask {
                route: self.route,
                source: self.cache,
                source_blocks: None,
                source_head: head,
                first: block * block_size,
                live: self.live.saturating_sub(part * block_size).min(block_size),
                destination: self.cache,
                block,
                head,
                tokens: 0..block_size,
                mode: Mode::InPlace,
            }
        })
    }
}

//! A block whose tiles lie over each other's sources, as when small blocks are joined or token-major ones packed.
//!
//! The fast way needs no more scratch than a tile does:
//!
//! ```text
//! for each tile of the destination:
//!     swap rows until all of its own lie where it will be, in order
//!     pack it there, by its schedule
//! ```
//!
//! It takes fused, plain rows of whole cache lines, and a tile that has a schedule or stays rows: [`Swaps::new`] has the rules. The
//! general way saves every tile of the block to scratch, and then restores them all.

use std::sync::Arc;

use super::executor::Executor;
use super::route::Route;
use super::task::{Buffers, Saved, Tile};
use crate::arch::{Grid, LINE, Runs};
use crate::format::{Format, Half, Shape, Spans, Strides};
use crate::request::Tokens;
use crate::tuning::MOST_SWAPPED;

/// How a route converts one block of the larger block size in place.
#[derive(Clone, Debug)]
pub struct Regrouping {
    spans: Spans,
    swaps: Option<Arc<Swaps>>,
}

#[derive(Debug)]
struct Swaps {
    /// The length of the runs of rows that stay together.
    bytes: usize,
    /// For each tile, the runs that trade places before it is packed, counted from the start of the block.
    pairs: Vec<Vec<[u16; 2]>>,
    /// From the swapped rows to the destination.
    route: Route,
}

impl Regrouping {
    /// A block must take these gapless bytes in both of the route's formats.
    pub fn new(route: &Route, spans: Spans) -> Self {
        Self { spans, swaps: Swaps::new(route).map(Arc::new) }
    }

    pub fn is_by_swaps(&self) -> bool {
        self.swaps.is_some()
    }

    pub fn scratch_bytes(&self, route: &Route) -> usize {
        self.swaps.as_ref().map_or(route.block_bytes(), |swaps| swaps.route.in_place.scratch_bytes())
    }
}

impl Swaps {
    fn new(route: &Route) -> Option<Self> {
        let Route { from, to, .. } = route;
        let (shape @ Shape { heads, block_size, .. }, source_block) = (to.shape(), from.shape().block_size);
        let (row, source) = (shape.row(), from.strides(Half::Keys));
        let run_tokens = if source.token == row { source_block } else { 1 };
        let (bytes, runs_in_a_tile) = (run_tokens * route.token_bytes(), block_size / run_tokens);
        let takes_rows = !from.is_packed() && from.is_fused() && to.is_fused() && source_block <= block_size;
        if !takes_rows
            || !route.transform.only_moves()
            || !bytes.is_multiple_of(LINE)
            || heads * runs_in_a_tile > MOST_SWAPPED
        {
            return None;
        }
        let keys = Strides { token: row, ..to.strides(Half::Keys) };
        let swapped = Format::strided(
            from.dtype(),
            shape,
            keys,
            Strides { offset: keys.offset + shape.key_dim, ..keys },
        );
        let route =
            Route::new(route.kernels, route.is_reference, swapped.ok()?, *to, route.transform.clone())
                .ok()?;
        if route.in_place.schedule.is_none() && !route.is_identity {
            return None;
        }

        // Where the run that belongs at each place comes from.
        let origin = |place: usize| {
            let (head, token) = (place / runs_in_a_tile, place % runs_in_a_tile * run_tokens);
            (token / source_block * source.block + head * source.head + token % source_block * source.token)
                / (run_tokens * row)
        };
        let (mut pairs, mut is_filled) = (vec![Vec::new(); heads], vec![false; heads * runs_in_a_tile]);
        for first in 0..is_filled.len() {
            // A cycle is closed from its lowest place, so no tile is touched again once it is packed. The run that is
            // handed on around it stays in the first-level cache.
            let mut place = first;
            while !std::mem::replace(&mut is_filled[place], true) && origin(place) != first {
                pairs[first / runs_in_a_tile].push([place, origin(place)].map(|run| run as u16));
                place = origin(place);
            }
        }
        Some(Self { bytes, pairs, route })
    }
}

/// Convert one block of the larger block size in place, zeroing all but `live` tokens. It is valid if its tiles are.
#[derive(Debug)]
pub struct Block<'a> {
    pub route: &'a Route,
    pub cache: Buffers,
    pub regrouping: &'a Regrouping,
    pub block: usize,
    pub live: usize,
}

impl<'a> Block<'a> {
    /// Its memory: one run, or one for each half.
    pub(super) fn runs(&self) -> impl Iterator<Item = Runs> {
        let (spans, size) = (&self.regrouping.spans, self.route.to.dtype().size());
        spans[..1 + usize::from(spans[0] != spans[1])].iter().map(move |span| {
            let offset = (span.start + self.block * span.stride) * size;
            debug_assert!(
                offset + span.len * size <= self.cache[span.buffer].len(),
                "a block leaves its buffer"
            );
            Runs::single(self.cache[span.buffer].cast::<u8>().wrapping_add(offset), span.len * size)
        })
    }

    /// Each tile that is written.
    fn tiles(&self) -> impl DoubleEndedIterator<Item = Tile<'a>> + ExactSizeIterator {
        let Shape { heads, block_size, .. } = self.route.to.shape();
        let blocks = self.route.larger_block_size() / block_size;
        (0..blocks * heads).map(move |index| {
            let (position, head) = (index / heads, index % heads);
            let block = self.block * blocks + position;
            Tile {
                route: self.route,
                chunking: &self.route.in_place,
                source: self.cache,
                source_tokens: &Tokens::IN_ORDER,
                source_head: head,
                first: block * block_size,
                live: self.live.saturating_sub(position * block_size).min(block_size),
                destination: self.cache,
                block,
                head,
                tokens: 0..block_size,
            }
        })
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The block must be valid, and the scratch that its regrouping needs must have been reserved.
    pub(super) unsafe fn regroup(&mut self, block: &Block) {
        let route = block.route;
        let scratch = self.prepare(route, usize::MAX, block.regrouping.scratch_bytes(route));
        self.settle();
        if let Some(swaps) = block.regrouping.swaps.as_ref() {
            let runs =
                Grid { start: block.runs().next().expect("a block has memory").start, stride: swaps.bytes };
            for (tile, pairs) in (Block { route: &swaps.route, ..*block }).tiles().zip(&swaps.pairs) {
                // SAFETY: the runs fill the block without gaps. Once they are swapped, the tile is the route's source.
                unsafe {
                    (route.kernels.swap)(runs, pairs, &mut self.traffic);
                    self.rewrite(&tile);
                }
            }
            return;
        }
        let saved = Saved { row: 0, rows: route.to.shape().block_size };
        let tile_bytes = saved.rows * route.token_bytes();
        let staged = || {
            block.tiles().enumerate().map(|(index, tile)| (tile, scratch.wrapping_add(index * tile_bytes)))
        };
        // SAFETY: each tile has a stage of its own, and nothing is written until all are staged.
        unsafe {
            staged().for_each(|(tile, stage)| self.save(&tile, stage, saved));
            // What was staged last is the likeliest to be in the nearer caches.
            staged().rev().for_each(|(tile, stage)| self.restore(&tile, stage, saved));
        }
    }
}

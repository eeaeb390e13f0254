//! What a plan decides about a block whose tiles lie over each other's sources. `regroup` has the algorithm.

use std::sync::Arc;

use super::route::Route;
use crate::arch::LINE;
use crate::format::{Format, Half, Shape, Spans, Strides};
use crate::tuning::MOST_SWAPPED;

/// How a route converts one block of the larger block size in place.
#[derive(Clone, Debug)]
pub struct Regrouping {
    pub(super) spans: Spans,
    pub(super) swaps: Option<Arc<Swaps>>,
}

#[derive(Debug)]
pub(super) struct Swaps {
    /// The length of the runs of rows that stay together.
    pub bytes: usize,
    /// For each tile, the runs that trade places before it is packed, counted from the start of the block.
    pub pairs: Vec<Vec<[u16; 2]>>,
    /// From the swapped rows to the destination.
    pub route: Route,
}

impl Regrouping {
    /// A block must take these gapless bytes in both of the route's formats.
    pub fn new(route: &Route, spans: Spans) -> Self {
        Self { spans, swaps: Swaps::new(route).map(Arc::new) }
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
            || !route.change.only_moves()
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
            Route::new(route.kernels, route.is_reference, swapped.ok()?, *to, route.change.clone()).ok()?;
        route.in_place.schedule.as_ref()?;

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

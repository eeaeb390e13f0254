//! Whether a plan can run in place, and in which units.

use super::heads::Heads;
use crate::engine::{Regrouping, Route};
use crate::format::{Format, Half, Strides};

/// The smallest share of a cache that has the same bytes in both formats.
#[derive(Clone, Debug)]
pub(crate) enum Unit {
    Tile,
    /// One block of the larger block size, with all its heads.
    Block(Regrouping),
}

/// The unit, or the rule that forbids running in place.
pub(super) fn unit(route: &Route, heads: Heads) -> Result<Unit, &'static str> {
    let Route { from, to, .. } = route;
    let (a, b) = (from.shape(), to.shape());
    if from.dtype().size() != to.dtype().size() {
        return Err("the source and destination elements differ in size");
    }
    if from.buffers() != to.buffers() {
        return Err("one format has one buffer and the other two");
    }
    if a.heads != b.heads || heads.from != heads.to {
        return Err("heads would change position");
    }
    if a.blocks * a.block_size != b.blocks * b.block_size {
        return Err("the two formats hold different numbers of tokens");
    }
    if a.block_size == b.block_size && same_tiles(from, to) {
        return Ok(Unit::Tile);
    }
    if heads.count != a.heads {
        return Err("tiles move within their block, which would overwrite the heads outside the range");
    }
    let tokens = a.block_size.max(b.block_size);
    if !tokens.is_multiple_of(a.block_size.min(b.block_size)) {
        return Err("the larger block size is not a multiple of the smaller");
    }
    match [from, to].map(|format| format.spans(tokens / format.shape().block_size, a.heads)) {
        [Some(before), Some(after)] if before == after => Ok(Unit::Block(Regrouping::new(route, before))),
        _ => Err("a block does not take the same gapless bytes in both formats"),
    }
}

/// Whether every tile has the same addresses in two formats of one shape.
fn same_tiles(from: &Format, to: &Format) -> bool {
    let [before, after] = [from, to].map(|format| Half::BOTH.map(|half| format.strides(half)));
    let keeps_its_place = |half| {
        let place = |strides: Strides| (strides.offset, strides.block, strides.head);
        place(before[half]) == place(after[half]) && from.tile_span(half) == to.tile_span(half)
    };
    // Keys and values may trade places only if the first tile stands for all, so both must step alike.
    let heads_in_step = before.iter().chain(&after).all(|strides| strides.head == before[0].head);
    let tile = from.spans(1, 1);
    Half::BOTH.into_iter().all(keeps_its_place) || (heads_in_step && tile.is_some() && tile == to.spans(1, 1))
}

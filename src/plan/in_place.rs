//! Whether a plan can run in place, and in which units.

use super::heads::Heads;
use crate::format::Half;
use crate::{Format, Strides};

/// The smallest part of a cache that has the same bytes in both formats.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    Tile,
    /// One block of the larger block size, with all its heads.
    Block(Spans),
}

/// The gapless stretches that make up a unit: one for each half, or the same one for both.
pub(crate) type Spans = [Span; 2];

/// A stretch of the first unit, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// The half whose buffer holds it.
    pub buffer: Half,
    pub start: usize,
    pub len: usize,
    /// To the same stretch of the next block.
    pub stride: usize,
}

/// The unit, or the rule that forbids running in place.
pub(super) fn unit(from: &Format, to: &Format, heads: Heads) -> Result<Unit, &'static str> {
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
    match [from, to].map(|format| spans(format, tokens / format.shape().block_size, a.heads)) {
        [Some(before), Some(after)] if before == after => Ok(Unit::Block(before)),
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
    let tile = spans(from, 1, 1);
    Half::BOTH.into_iter().all(keeps_its_place)
        || (heads_in_step && tile.is_some() && tile == spans(to, 1, 1))
}

/// The spans of the first `heads` heads of the first `blocks` blocks, if they have no gaps.
fn spans(format: &Format, blocks: usize, heads: usize) -> Option<Spans> {
    let shape = format.shape();
    let rows = blocks * heads * shape.block_size;
    let hull = |half| {
        let strides = format.strides(half);
        let end = format.tile_offset(half, blocks - 1, heads - 1) + format.tile_span(half);
        let buffer = if format.buffers() == 2 { half } else { Half::Keys };
        let stride = if blocks < shape.blocks { blocks * strides.block } else { 0 };
        Span { buffer, start: strides.offset, len: end - strides.offset, stride }
    };
    let keys = hull(Half::Keys);
    let values = if shape.is_latent() { keys } else { hull(Half::Values) };

    // No address is used twice, so a stretch as long as its element count has no gaps.
    let start = keys.start.min(values.start);
    let both = Span { start, len: (keys.start + keys.len).max(values.start + values.len) - start, ..keys };
    if keys.buffer == values.buffer && keys.stride == values.stride && both.len == rows * shape.row() {
        return Some([both; 2]);
    }
    (keys.len == rows * shape.key_dim && values.len == rows * shape.value_dim).then_some([keys, values])
}

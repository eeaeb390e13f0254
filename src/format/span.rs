//! The gapless stretches of memory that some tiles take.

use super::{Format, Half};

/// The gapless stretches that some tiles take: one for each half, or the same one for both.
pub(crate) type Spans = [Span; 2];

/// A stretch, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// The half whose buffer holds it.
    pub buffer: Half,
    pub start: usize,
    pub len: usize,
    /// To the same stretch of the next blocks.
    pub stride: usize,
}

impl Format {
    /// The spans of the first `heads` heads of the first `blocks` blocks, if they have no gaps.
    pub(crate) fn spans(&self, blocks: usize, heads: usize) -> Option<Spans> {
        let shape = self.shape();
        let rows = blocks * heads * shape.block_size;
        let hull = |half| {
            let strides = self.strides(half);
            let end = self.tile_start(half, blocks - 1, heads - 1) + self.tile_span(half);
            let buffer = if self.buffers() == 2 { half } else { Half::Keys };
            let stride = if blocks < shape.blocks { blocks * strides.block } else { 0 };
            Span { buffer, start: strides.offset, len: end - strides.offset, stride }
        };
        let keys = hull(Half::Keys);
        let values = if shape.is_latent() { keys } else { hull(Half::Values) };

        // No address is used twice, so a stretch as long as its element count has no gaps.
        let start = keys.start.min(values.start);
        let both =
            Span { start, len: (keys.start + keys.len).max(values.start + values.len) - start, ..keys };
        if keys.buffer == values.buffer && keys.stride == values.stride && both.len == rows * shape.row() {
            return Some([both; 2]);
        }
        (keys.len == rows * shape.key_dim && values.len == rows * shape.value_dim).then_some([keys, values])
    }
}

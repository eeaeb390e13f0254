//! How the general way writes a route's keys or values, in place and out of place.

use super::side::Side;
use crate::arch::{Kernels, LINE, RowsKernel, ShuffleKernel};
use crate::format::{Format, Half};
use crate::pattern::Pattern;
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

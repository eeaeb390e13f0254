//! Running checked layers, whole or in pieces.

use std::ops::Range;
use std::sync::Arc;

use super::layer::Layer;
use crate::backend::Mover;

/// Below this, waking another thread costs more than it saves.
const MIN_PIECE_BYTES: usize = 256 << 10;

/// A share of a [`Job`](super::Job) that no other piece touches. Run each once, on any thread, in any order.
#[derive(Debug)]
#[must_use = "the cache is only partly converted until every piece has run"]
pub struct Piece<'a> {
    layers: Arc<Vec<Layer<'a>>>,
    /// Counted across the layers.
    parts: Range<usize>,
}

impl Piece<'_> {
    /// Does this piece's work on the calling thread.
    pub fn run(self) {
        run(&self.layers, [self.parts]);
    }
}

/// All the parts of any job.
pub(super) const WHOLE: [Range<usize>; 1] = [Range { start: 0, end: usize::MAX }];

fn total(layers: &[Layer], size: impl Fn(&Layer) -> usize) -> usize {
    layers.iter().map(size).fold(0, usize::saturating_add)
}

pub(super) fn parts(layers: &[Layer]) -> usize {
    total(layers, |layer| layer.parts())
}

/// How many pieces the layers are worth cutting into.
pub(super) fn worthwhile(layers: &[Layer]) -> usize {
    (total(layers, |layer| layer.bytes()) / MIN_PIECE_BYTES).min(parts(layers)).max(1)
}

pub(super) fn split(layers: Vec<Layer>, at_most: usize) -> Vec<Piece> {
    let count = worthwhile(&layers).min(at_most.max(1));
    let parts = parts(&layers);
    let boundary = |piece: usize| piece * (parts / count) + piece.min(parts % count);
    let layers = Arc::new(layers);
    (0..count)
        .map(|piece| Piece { layers: layers.clone(), parts: boundary(piece)..boundary(piece + 1) })
        .collect()
}

/// Runs ranges of parts, which the caller alone must hold. Each is fetched while the one before ends.
pub(super) fn run(layers: &[Layer], ranges: impl IntoIterator<Item = Range<usize>>) {
    let bytes = total(layers, |layer| layer.bytes());
    let mut mover = Mover::new();
    for parts in ranges {
        let mut first = 0usize;
        for layer in layers {
            let end = first.saturating_add(layer.parts());
            let own = parts.start.clamp(first, end) - first..parts.end.clamp(first, end) - first;
            if !own.is_empty() {
                // SAFETY: `Layer::new` checked that the buffers hold their formats, that the request is within
                // them, and that written memory is in no other buffer. Different parts write different tiles,
                // and a run of slots that streams settles before the next.
                layer.walk(own, bytes, |task| unsafe { mover.push(task) });
            }
            first = end;
        }
    }
    mover.finish();
}

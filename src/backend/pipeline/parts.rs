//! How a task divides its scratch.

use std::ops::Range;

use crate::backend::kernel::LINE;
use crate::backend::{Mode, Route};
use crate::format::Half;

/// The parts of the scratch, in order. Each holds the task's tokens as gapless rows.
#[derive(Clone, Copy)]
pub(super) enum Part {
    /// In place, the keys before they are emitted. Out of place, their finished image before it is streamed.
    Keys,
    Values,
    /// Out of place, either half before it is emitted.
    Stage,
    /// Either half, unshuffled, before a cast to another size.
    Uncast,
}

impl From<Half> for Part {
    fn from(half: Half) -> Self {
        [Self::Keys, Self::Values][half]
    }
}

/// Where each part starts, in bytes, and then where the last one ends.
#[derive(Clone, Copy)]
pub struct Parts([usize; 5]);

impl Parts {
    pub const NONE: Self = Self([0; 5]);

    pub fn new(route: &Route, tokens: usize, mode: Mode) -> Self {
        let (from, to) = (&route.from, &route.to);
        let (shape, from_size, to_size) = (to.shape(), from.dtype().size(), to.dtype().size());
        let widest = shape.key_dim.max(shape.value_dim);
        let rows = [
            (mode != Mode::Cached, shape.key_dim * to_size),
            (mode != Mode::Cached, shape.value_dim * to_size),
            (mode != Mode::InPlace && to.is_packed(), widest * to_size),
            (from.is_packed() && from_size != to_size, widest * from_size),
        ];
        let mut boundaries = [0; 5];
        for (index, (needed, row)) in rows.into_iter().enumerate() {
            let bytes = if needed { tokens * row } else { 0 };
            boundaries[index + 1] = boundaries[index] + bytes.next_multiple_of(LINE);
        }
        Self(boundaries)
    }

    pub fn bytes(&self) -> usize {
        let [.., end] = self.0;
        end
    }

    pub(super) fn range(&self, part: Part) -> Range<usize> {
        self.0[part as usize]..self.0[part as usize + 1]
    }
}

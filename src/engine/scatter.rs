//! Tokens that lie apart, a few at most in a row, as a decode step writes them, or as they are read or moved.
//!
//! ```text
//! for each batch of tokens, and for their keys and their values:
//!     list where each token lies on both sides
//!     for each head:
//!         gather the batch into a stage, if it changes on the way
//!         copy each token, and prefetch one that comes later
//! ```
//!
//! Listing them first keeps the copying loop so short that the CPU waits for many lines at once.

use std::ops::Range;

use super::executor::Executor;
use super::route::Side;
use super::task::{self, Leg, Saved, Tile};
use crate::arch::{Grid, Places};
use crate::format::{Format, Half};
use crate::request::{Fill, Moves, Tokens};
use crate::tuning::SCATTERED_TOKENS;

/// Move the tokens at some of a request's `positions`, in `heads` heads. It is valid if its tiles are.
#[derive(Debug)]
pub struct Slots<'a> {
    /// That of the first token and head, from which the others take all but their place.
    pub first: Tile<'a>,
    pub heads: usize,
    pub moves: &'a Moves<'a>,
    pub positions: Range<usize>,
    pub leg: Leg,
}

/// Some of those tokens, with no gap in the request. The tile has their number and their source, but not their place.
struct Batch<'a> {
    tile: Tile<'a>,
    heads: usize,
    destination_tokens: &'a Tokens<'a>,
    leg: Leg,
    scratch: *mut u8,
}

/// One side of a batch's keys or values.
struct End {
    side: Side,
    /// Where each head's offsets count from.
    heads: Grid,
    offsets: [usize; SCATTERED_TOKENS],
}

impl End {
    #[inline]
    fn in_rows(like: &Side, heads: Grid) -> Self {
        Self { side: like.as_rows(), heads, offsets: std::array::from_fn(|row| row * like.row_bytes()) }
    }

    fn places(&self, head: usize, tokens: Range<usize>) -> Places<'_> {
        Places { heads: self.heads.skip(head), offsets: &self.offsets[tokens] }
    }
}

impl Batch<'_> {
    /// `None` if the tokens change on the way, or some are zeros.
    #[inline]
    fn source(&self, half: Half) -> Option<End> {
        let Tile { route, source, source_head, source_tokens, live, ref tokens, .. } = self.tile;
        if let Leg::Restore(saved) = self.leg {
            return Some(self.in_scratch(half, saved));
        }
        (live == tokens.len() && !route.transform.changes(half)).then(|| {
            let start = task::start(&route.from, source, half, 0, source_head);
            self.in_cache(&route.from, half, route.source[half], start, source_tokens)
        })
    }

    #[inline]
    fn destination(&self, half: Half) -> End {
        let Tile { route, destination, head, .. } = self.tile;
        if let Leg::Save(saved) = self.leg {
            return self.in_scratch(half, saved);
        }
        let start = task::start(&route.to, destination, half, 0, head);
        self.in_cache(&route.to, half, route.destination[half], start, self.destination_tokens)
    }

    /// `start` is that of the first head's tile in block 0.
    #[inline]
    fn in_cache(&self, format: &Format, half: Half, side: Side, start: *mut u8, list: &Tokens) -> End {
        let (strides, size) = (format.strides(half), format.dtype().size());
        let mut offsets = [0; SCATTERED_TOKENS];
        for (offset, token) in offsets[..self.tile.tokens.len()].iter_mut().zip(self.tile.first..) {
            let (block, token) = list.place(token, format.shape().block_size);
            *offset = block * strides.block * size + side.token(std::ptr::null_mut(), token).addr();
        }
        End { side, heads: Grid { start, stride: strides.head * size }, offsets }
    }

    #[inline]
    fn in_scratch(&self, half: Half, saved: Saved) -> End {
        let (route, Grid { start, .. }) = (self.tile.route, saved.grid(self.tile.route, half, self.scratch));
        End::in_rows(&route.destination[half], Grid { start, stride: saved.rows * route.token_bytes() })
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The slots must be valid and prepared, and what they read apart from what they write. `scratch` must have the
    /// rows that their leg saves or restores.
    pub(super) unsafe fn scatter(&mut self, slots: &Slots, scratch: *mut u8) {
        let Slots { heads, moves, mut leg, .. } = *slots;
        for Fill { tokens, first, live, .. } in moves.batches_in(slots.positions.clone(), SCATTERED_TOKENS) {
            let tile = Tile { tokens, first, live, ..slots.first };
            let batch = Batch { tile, heads, destination_tokens: moves.destination(), leg, scratch };
            for &half in batch.tile.route.halves() {
                // SAFETY: the caller vouches for the slots, of which these are some.
                unsafe { self.move_batch(&batch, half) };
            }
            leg = leg.after(|| batch.tile.tokens.len());
        }
    }

    /// # Safety
    ///
    /// The batch must be some of the slots that [`scatter`](Self::scatter) takes.
    unsafe fn move_batch(&mut self, batch: &Batch, half: Half) {
        let (Batch { tile, heads, .. }, to) = (batch, batch.destination(half));
        // SAFETY: each offset is that of a token in the first head's tile, in its rows of the scratch or in the stage,
        // and the other heads lie a stride apart.
        unsafe {
            if let Some(from) = &batch.source(half)
                && let Some(scatter) = from.side.scatter_to(&to.side)
            {
                let [from, to] = [from.places(0, tile.tokens.clone()), to.places(0, tile.tokens.clone())];
                return scatter.with(tile.route.kernels).copy_all(from, to, *heads, *heads);
            }
            let mut stage = End::in_rows(&to.side, Grid { start: batch.scratch, stride: 0 });
            let scatter = stage.side.scatter_to(&to.side).expect("one side is rows").with(tile.route.kernels);
            for head in 0..*heads {
                if let Leg::Save(_) = batch.leg {
                    self.gather(&tile.head(head), half, to.side.grid(to.heads.at(head, 0)));
                    continue;
                }
                for chunk in tile.head(head).chunks(tile.chunking.tokens) {
                    stage.heads.start = self.gather_to(&chunk, half, half.into()).start;
                    let from = stage.places(0, 0..chunk.tokens.len());
                    scatter.copy_all(from, to.places(head, chunk.tokens), 1, heads - head);
                }
            }
        }
    }
}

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
use super::task::{Leg, Saved, Tile};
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

/// One side of a batch's keys or values.
struct End {
    side: Side,
    /// Where each head's offsets count from.
    heads: Grid,
    offsets: [usize; SCATTERED_TOKENS],
}

impl End {
    /// Some `tokens` of a list, in a cache whose `head` is the first to move.
    #[inline]
    fn in_cache(
        (format, side, buffer): (&Format, Side, *mut [u8]),
        (half, head): (Half, usize),
        list: &Tokens,
        tokens: Range<usize>,
    ) -> Self {
        let (strides, size) = (format.strides(half), format.dtype().size());
        let start = buffer.cast::<u8>().wrapping_add(format.tile_start(half, 0, head) * size);
        let mut offsets = [0; SCATTERED_TOKENS];
        for (offset, token) in offsets.iter_mut().zip(tokens) {
            let (block, token) = list.place(token, format.shape().block_size);
            *offset =
                side.token(std::ptr::without_provenance_mut(block * strides.block * size), token).addr();
        }
        Self { side, heads: Grid { start, stride: strides.head * size }, offsets }
    }

    #[inline]
    fn in_rows(like: &Side, rows: Grid, head_stride: usize) -> Self {
        let heads = Grid { start: rows.start, stride: head_stride };
        Self { side: like.as_rows(), heads, offsets: std::array::from_fn(|row| row * rows.stride) }
    }

    fn places(&self, head: usize, tokens: Range<usize>) -> Places<'_> {
        Places { heads: self.heads.skip(head), offsets: &self.offsets[tokens] }
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The slots must be valid and prepared, and what they read apart from what they write. `scratch` must hold what
    /// their leg saves or restores.
    pub(super) unsafe fn scatter(&mut self, slots: &Slots, scratch: *mut u8) {
        let mut leg = slots.leg;
        for Fill { tokens, first, live, .. } in
            slots.moves.batches_in(slots.positions.clone(), SCATTERED_TOKENS)
        {
            let batch = Tile { tokens, first, live, ..slots.first };
            for &half in batch.route.halves() {
                // SAFETY: the caller vouches for the slots, of which these are some.
                unsafe {
                    self.move_batch(
                        &Slots { first: batch.head(0), leg, positions: 0..0, ..*slots },
                        half,
                        scratch,
                    )
                };
            }
            leg = leg.after(|| batch.tokens.len());
        }
    }

    /// # Safety
    ///
    /// As for [`scatter`](Self::scatter), where the first tile has all of a batch's tokens, though not their places.
    unsafe fn move_batch(&mut self, slots: &Slots, half: Half, scratch: *mut u8) {
        let Slots { first: batch @ Tile { route, first, live, .. }, heads, moves, leg, .. } = slots;
        let (count, side) = (batch.tokens.len(), route.destination[half]);
        let saved = |saved: Saved| {
            End::in_rows(&side, saved.grid(route, half, scratch), saved.rows * route.token_bytes())
        };
        let to = match *leg {
            Leg::Save(rows) => saved(rows),
            _ => {
                let cache = (&route.to, side, batch.destination[half]);
                End::in_cache(cache, (half, batch.head), moves.destination(), *first..first + count)
            }
        };
        let from = match *leg {
            Leg::Restore(rows) => Some(saved(rows)),
            _ if *live < count || route.transform.changes(half) => None,
            _ => {
                let cache = (&route.from, route.source[half], batch.source[half]);
                Some(End::in_cache(cache, (half, batch.source_head), moves.source(), *first..first + count))
            }
        };
        // SAFETY: each offset is that of a token in the first head's tile, its rows of the scratch or the stage, and the
        // other heads lie a stride apart.
        unsafe {
            if let Some(from) = &from
                && let Some(scatter) = from.side.scatter_to(&to.side)
            {
                return scatter.copy_all(from.places(0, 0..count), to.places(0, 0..count), *heads, *heads);
            }
            let scatter = side.as_rows().scatter_to(&to.side).expect("one side is rows");
            let mut stage = End::in_rows(&side, Grid { start: scratch, stride: side.row_bytes() }, 0);
            for head in 0..*heads {
                if let Leg::Save(_) = leg {
                    self.gather(
                        &batch.head(head),
                        half,
                        Grid { start: to.heads.at(head, 0), stride: side.row_bytes() },
                    );
                    continue;
                }
                for chunk in batch.head(head).chunks(batch.chunking.tokens) {
                    stage.heads.start = self.gather_to(&chunk, half, half.into()).start;
                    let from = stage.places(0, 0..chunk.tokens.len());
                    scatter.copy_all(from, to.places(head, chunk.tokens), 1, heads - head);
                }
            }
        }
    }
}

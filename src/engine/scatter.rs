//! A decode step: tokens that go to blocks of their own, a few at most in a row.
//!
//! ```text
//! for each run of neighbouring slots:
//!     for each head:
//!         take the tokens' rows from the source, or gather them if they change on the way
//!         store each element, and prefetch its place in the next head, or after the last head in the next run
//! ```

use std::ops::Range;

use super::executor::Executor;
use super::task::Tile;
use crate::arch::{Grid, Scatter};
use crate::format::{Format, Half};
use crate::request::{Fill, Moves};

/// Write some `tokens` of a request to their slots, in `heads` heads. It is valid if its tiles are.
#[derive(Debug)]
pub struct Slots<'a> {
    /// That of the first run and head, from which the others take all but their place.
    pub first: Tile<'a>,
    pub heads: usize,
    pub moves: &'a Moves<'a>,
    pub tokens: Range<usize>,
}

impl<'a> Slots<'a> {
    /// The first head's tile for each run.
    fn tiles(&self) -> impl Iterator<Item = Tile<'a>> {
        let fills = self.moves.fills_of(0, self.tokens.clone(), self.first.chunking.tokens);
        fills.map(|Fill { block, tokens, first, live }| Tile { block, tokens, first, live, ..self.first })
    }
}

impl Executor<'_> {
    /// # Safety
    ///
    /// The slots must be valid and prepared, and apart from their source.
    pub(super) unsafe fn scatter(&mut self, slots: &Slots) {
        let route = slots.first.route;
        let scatters =
            route.destination.map(|side| Scatter::new(side.arrangement, side.stride, side.channels));
        let [source_heads, heads] = [&route.from, &route.to].map(head_strides);
        for &half in route.halves() {
            scatters[half].prefetch(first_element(&slots.first, half));
        }
        let mut runs = slots.tiles().peekable();
        while let Some(tile) = runs.next() {
            let (ready, starts) = (
                Half::BOTH.map(|half| tile.ready_rows(half)),
                Half::BOTH.map(|half| tile.destination_start(half)),
            );
            let next_run = Half::BOTH.map(|half| first_element(runs.peek().unwrap_or(&tile), half));
            for head in 0..slots.heads {
                for &half in route.halves() {
                    let side = &route.destination[half];
                    let rows = match ready[half] {
                        Some(rows) => Grid { start: rows.at(0, head * source_heads[half]), ..rows },
                        // SAFETY: the tile is valid and prepared.
                        None => unsafe { self.gather_to(&tile.head(head), half, half.into()) },
                    };
                    let start = starts[half].wrapping_add(head * heads[half]);
                    debug_assert_eq!(start, tile.head(head).destination_start(half));
                    for (row, token) in tile.tokens.clone().enumerate() {
                        let to = side.token(start, token);
                        let next = if head + 1 < slots.heads {
                            to.wrapping_add(heads[half])
                        } else {
                            next_run[half]
                        };
                        // SAFETY: the row is the source's or a stage's, and the token is in this head's tile.
                        unsafe { scatters[half].write(rows.at(row, 0), to, next, row > 0) };
                    }
                }
            }
        }
    }
}

/// In bytes.
fn head_strides(format: &Format) -> [usize; 2] {
    Half::BOTH.map(|half| format.strides(half).head * format.dtype().size())
}

fn first_element(tile: &Tile, half: Half) -> *mut u8 {
    tile.route.destination[half].token(tile.destination_start(half), tile.tokens.start)
}

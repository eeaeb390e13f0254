//! Walking a layer: cutting its moves into parts that write disjoint memory, and those into tasks.

use std::ops::Range;

use super::layers::Layer;
use crate::engine::{Block, Chunking, Leg, Saved, Slots, Store, Task, Tile};
use crate::plan::Unit;
use crate::request::{Fill, Overlap};
use crate::tuning::{FEW_TOKENS, SAVED_BYTES};

impl Layer<'_> {
    /// The number of parts. Different parts may run at the same time.
    pub fn parts(&self) -> usize {
        // Where the order of the tokens matters, a part is all of one head's.
        self.independent_blocks()
            .map_or(self.plan.heads.count, |(count, size)| count * self.parts_in_block(size))
    }

    /// Roughly how many bytes are written.
    pub fn bytes(&self) -> usize {
        self.moves.most_slots().saturating_mul(self.plan.heads.count * self.plan.route.token_bytes())
    }

    /// The most scratch that one of its parts needs.
    pub fn scratch_bytes(&self) -> usize {
        match (self.unit, self.moves.overlap) {
            _ if self.bytes() == 0 => 0,
            (Some(Unit::Block(regrouping)), _) => regrouping.scratch_bytes(&self.plan.route),
            (_, Overlap::Others { slots }) => {
                slots.saturating_mul(self.saved_heads(slots) * self.plan.route.token_bytes())
            }
            _ => self.chunking().scratch_bytes(),
        }
    }

    /// Hands `run` the tasks of `parts`, in a job of `job_bytes`.
    pub fn walk<'a>(&'a self, parts: Range<usize>, job_bytes: usize, mut run: impl FnMut(Task<'a>)) {
        let streams = |slots| self.plan.stores.streams(job_bytes, slots);
        let (all_heads, all_slots) = (0..self.plan.heads.count, 0..self.moves.most_slots());
        match (self.independent_blocks(), self.moves.overlap) {
            (Some((_, size)), _) if self.scatters_blocks(size) => {
                self.walk_runs(parts.start * size..parts.end * size, all_heads, Leg::Whole, false, &mut run)
            }
            (Some((_, size)), _) => {
                let (each, streams) = (self.parts_in_block(size), streams(None));
                for index in parts.start / each..parts.end.div_ceil(each) {
                    let own = parts.start.saturating_sub(index * each)..each.min(parts.end - index * each);
                    self.walk_block(index, size, own, streams, &mut run);
                }
            }
            // All of a head's tokens are read into the scratch, and only then written.
            (None, Overlap::Others { slots }) => {
                let (together, saved) = (self.saved_heads(slots), Saved { row: 0, rows: slots });
                for first in parts.clone().step_by(together) {
                    for leg in [Leg::Save(saved), Leg::Restore(saved)] {
                        let heads = first..parts.end.min(first + together);
                        self.walk_runs(all_slots.clone(), heads, leg, false, &mut run);
                    }
                }
            }
            (None, _) => {
                self.walk_runs(all_slots, parts, Leg::Whole, streams(Some(self.chunking().tokens)), &mut run)
            }
        }
    }

    /// The count and the size of the blocks that are written, if they can be written in any order.
    fn independent_blocks(&self) -> Option<(usize, usize)> {
        self.moves.blocks().filter(|_| !matches!(self.moves.overlap, Overlap::Others { .. }))
    }

    fn chunking(&self) -> &Chunking {
        if self.moves.stays_in_place() { &self.plan.route.in_place } else { &self.plan.route.out_of_place }
    }

    fn parts_in_block(&self, block_size: usize) -> usize {
        match self.unit {
            Some(Unit::Block(_)) => 1,
            _ if self.scatters_blocks(block_size) => 1,
            _ => block_size.div_ceil(self.chunking().tokens) * self.plan.heads.count,
        }
    }

    /// `parts` count within the block, through the heads of one chunk and then those of the next.
    fn walk_block<'a>(
        &'a self,
        index: usize,
        size: usize,
        parts: Range<usize>,
        streams: bool,
        run: &mut impl FnMut(Task<'a>),
    ) {
        let route = &self.plan.route;
        if let Some(Unit::Block(regrouping)) = self.unit {
            return self.moves.fills_of(index, 0..size, size).for_each(|Fill { block, live, .. }| {
                run(Task::Regroup(Block { route, cache: self.destination.bytes, regrouping, block, live }))
            });
        }
        let (all_heads, chunk) = (self.plan.heads.count, self.chunking().tokens);
        let mut part = parts.start;
        while part < parts.end {
            let (start, head) = (part / all_heads * chunk, part % all_heads);
            let (tokens, heads) = (start..size.min(start + chunk), (all_heads - head).min(parts.end - part));
            for fill in self.moves.fills_of(index, tokens.clone(), size) {
                let store = if streams && fill.tokens == tokens { Store::Streaming } else { Store::Cached };
                let positions = fill.position..fill.position + fill.tokens.len();
                let (is_scattered, first) = (self.is_scattered(&fill, Leg::Whole), self.tile(head, fill));
                run(if self.moves.stays_in_place() {
                    Task::InPlace { first, heads }
                } else if is_scattered {
                    Task::Scatter(Slots { first, heads, moves: &self.moves, positions, leg: Leg::Whole })
                } else {
                    Task::out_of_place(first, heads, store)
                });
            }
            part += heads;
        }
    }

    /// Takes each run of consecutive slots within a chunk through the heads. Scattered ones share one task.
    fn walk_runs<'a>(
        &'a self,
        positions: Range<usize>,
        heads: Range<usize>,
        mut leg: Leg,
        streams: bool,
        run: &mut impl FnMut(Task<'a>),
    ) {
        let (chunk, end) = (self.chunking().tokens, positions.end);
        let mut fills = self.moves.fills_in(positions, chunk);
        while let Some(fill) = fills.next() {
            let (is_scattered, start, len) =
                (self.is_scattered(&fill, leg), fill.position, fill.tokens.len());
            let (first, heads) = (self.tile(heads.start, fill), heads.len());
            if is_scattered {
                let stop =
                    self.moves.next_run(start + len..end, FEW_TOKENS, self.gathers(leg)).unwrap_or(end);
                run(Task::Scatter(Slots { first, heads, moves: &self.moves, positions: start..stop, leg }));
                let batches = self.moves.batches_in(start..stop, usize::MAX);
                leg = leg.after(|| batches.map(|batch| batch.tokens.len()).sum());
                fills = self.moves.fills_in(stop..end, chunk);
                continue;
            }
            run(match leg {
                // Only whole chunks are whole cache lines, and a later run may have the same slots.
                Leg::Whole if streams && len == chunk => Task::out_of_place(first, heads, Store::Settled),
                Leg::Whole => Task::out_of_place(first, heads, Store::Cached),
                Leg::Save(saved) => Task::Save { first, heads, saved },
                Leg::Restore(saved) => Task::Restore { first, heads, saved },
            });
            leg = leg.after(|| len);
        }
    }

    /// Whether it is best moved token by token.
    fn is_scattered(&self, fill: &Fill, leg: Leg) -> bool {
        let is_gathered = || self.gathers(leg) && self.moves.has_short_sources(fill, FEW_TOKENS);
        self.may_scatter() && (fill.tokens.len() < FEW_TOKENS || is_gathered())
    }

    /// Whether short runs of the source matter. Whole patches gain more, if a packed destination has them.
    fn gathers(&self, leg: Leg) -> bool {
        match leg {
            Leg::Whole => !self.plan.route.to.is_packed(),
            Leg::Save(_) => true,
            Leg::Restore(_) => false,
        }
    }

    fn may_scatter(&self) -> bool {
        !(self.plan.route.is_reference || self.moves.stays_in_place())
    }

    /// Whether blocks are too small to be a task each. A part is then a block with all its heads.
    fn scatters_blocks(&self, block_size: usize) -> bool {
        block_size < FEW_TOKENS && self.may_scatter()
    }

    /// How many heads wait in the scratch together, with so many `slots` each.
    fn saved_heads(&self, slots: usize) -> usize {
        (SAVED_BYTES / self.plan.route.token_bytes() / slots.max(1)).clamp(1, self.plan.heads.count)
    }

    fn tile(&self, head: usize, Fill { block, tokens, first, live, .. }: Fill) -> Tile<'_> {
        Tile {
            route: &self.plan.route,
            chunking: self.chunking(),
            source: self.source.bytes,
            source_tokens: self.moves.source(),
            source_head: self.plan.heads.from + head,
            first,
            live,
            destination: self.destination.bytes,
            block,
            head: self.plan.heads.to + head,
            tokens,
        }
    }
}

//! Walking a layer: cutting its moves into parts that write disjoint memory, and those into tasks.

use std::ops::Range;

use super::layers::Layer;
use crate::engine::{Block, Chunking, Slots, Store, Task, Tile};
use crate::plan::Unit;
use crate::request::{Fill, Overlap};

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
            (_, Overlap::Others { slots }) => slots.saturating_mul(self.plan.route.token_bytes()),
            _ => self.chunking().scratch_bytes(),
        }
    }

    /// Hands `run` the tasks of `parts`, in a job of `job_bytes`.
    pub fn walk<'a>(&'a self, parts: Range<usize>, job_bytes: usize, mut run: impl FnMut(Task<'a>)) {
        let streams = |slots| self.plan.stores.streams(job_bytes, slots);
        if let Some((_, size)) = self.independent_blocks() {
            let (each, streams) = (self.parts_in_block(size), streams(None));
            for index in parts.start / each..parts.end.div_ceil(each) {
                let own = parts.start.saturating_sub(index * each)..each.min(parts.end - index * each);
                self.walk_block(index, size, own, streams, &mut run);
            }
        } else if self.moves.overlap == Overlap::Apart {
            self.walk_slots(parts, streams(Some(self.chunking().tokens)), run);
        } else {
            parts.for_each(|head| self.walk_through_scratch(head, &mut run));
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
                let first = self.tile(head, fill);
                run(if self.moves.stays_in_place() {
                    Task::InPlace { first, heads }
                } else {
                    Task::OutOfPlace { first, heads, store }
                });
            }
            part += heads;
        }
    }

    /// Takes each run of consecutive slots within a chunk through the heads. Short runs share one task.
    fn walk_slots<'a>(&'a self, heads: Range<usize>, streams: bool, mut run: impl FnMut(Task<'a>)) {
        let (chunk, all) = (self.chunking().tokens, self.moves.most_slots());
        let is_short = |fill: &Fill| self.plan.route.scatters(fill.tokens.len());
        let mut fills = self.moves.fills_of(0, 0..all, chunk).peekable();
        while let Some(fill) = fills.next() {
            let (is_scattered, is_whole) = (is_short(&fill), fill.tokens.len() == chunk);
            let (first, heads) = (self.tile(heads.start, fill), heads.len());
            run(if is_scattered {
                while fills.next_if(is_short).is_some() {}
                let tokens = first.first..fills.peek().map_or(all, |long| long.first);
                Task::Scatter(Slots { first, heads, moves: &self.moves, tokens })
            } else {
                // Only whole chunks are whole cache lines, and a later run may have the same slots.
                Task::OutOfPlace {
                    first,
                    heads,
                    store: if streams && is_whole { Store::Settled } else { Store::Cached },
                }
            });
        }
    }

    /// Reads all of a head's tokens into the scratch, and only then writes them.
    fn walk_through_scratch<'a>(&'a self, head: usize, run: &mut impl FnMut(Task<'a>)) {
        for is_saved in [false, true] {
            let mut row = 0;
            for fill in self.moves.fills(self.chunking().tokens) {
                let (len, tile) = (fill.tokens.len(), self.tile(head, fill));
                run(if is_saved { Task::Restore { tile, row } } else { Task::Save { tile, row } });
                row += len;
            }
        }
    }

    fn tile(&self, head: usize, Fill { block, tokens, first, live }: Fill) -> Tile<'_> {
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

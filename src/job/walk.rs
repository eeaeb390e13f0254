//! Walking a layer: cutting its work into parts that write disjoint memory, and those into tasks.

use std::ops::Range;

use super::blocks::{Blocks, List};
use super::layer::Layer;
use super::request::Checked;
use crate::engine::{Block, Cut, Store, Task, Tile};
use crate::plan::Unit;

impl<'a> Layer<'a> {
    /// The number of parts. Different parts may run at the same time.
    pub fn parts(&self) -> usize {
        match &self.request {
            Checked::Blocks(blocks) => blocks.count() * self.parts_in_block(),
            // A slot can be written twice, so each head takes its tokens in order.
            Checked::Slots(_) => self.plan.heads.count,
        }
    }

    /// Roughly how many bytes are written.
    pub fn bytes(&self) -> usize {
        let tokens = match &self.request {
            Checked::Blocks(blocks) => blocks.count() * self.listed_block_size(),
            Checked::Slots(slots) => slots.len(),
        };
        tokens.saturating_mul(self.plan.heads.count * self.plan.route.token_bytes())
    }

    /// The most scratch that one of its tasks needs.
    pub fn scratch_bytes(&self) -> usize {
        match self.unit {
            _ if self.bytes() == 0 => 0,
            Some(Unit::Block(_)) => self.plan.route.block_bytes(),
            _ => self.cut().scratch_bytes(),
        }
    }

    /// Hands `run` the tasks of `parts`, in a job of `job_bytes`.
    pub fn walk(&self, parts: Range<usize>, job_bytes: usize, mut run: impl FnMut(Task<'a>)) {
        let streams = |slots| self.plan.stores.streams(job_bytes, slots);
        let blocks = match &self.request {
            Checked::Blocks(blocks) => blocks,
            Checked::Slots(slots) => {
                return self.walk_slots(slots, parts, streams(Some(self.cut().tokens)), run);
            }
        };
        let (each, store) =
            (self.parts_in_block(), if streams(None) { Store::Streaming } else { Store::Cached });
        for index in parts.start / each..parts.end.div_ceil(each) {
            let own = parts.start.saturating_sub(index * each)..each.min(parts.end - index * each);
            self.walk_block(blocks, blocks.position(index), own, store, &mut run);
        }
    }

    fn cut(&self) -> &'a Cut {
        if self.unit.is_some() { &self.plan.route.in_place } else { &self.plan.route.out_of_place }
    }

    /// The tokens in each block of the destination list.
    fn listed_block_size(&self) -> usize {
        if self.unit.is_some() {
            self.plan.route.larger_block_size()
        } else {
            self.plan.destination().shape().block_size
        }
    }

    fn parts_in_block(&self) -> usize {
        match self.unit {
            Some(Unit::Block(_)) => 1,
            _ => self.listed_block_size().div_ceil(self.cut().tokens) * self.plan.heads.count,
        }
    }

    /// `parts` count within the block, through the heads of one chunk and then those of the next.
    fn walk_block(
        &self,
        blocks: &Blocks<'a>,
        position: usize,
        parts: Range<usize>,
        store: Store,
        run: &mut impl FnMut(Task<'a>),
    ) {
        let (route, block, block_size) = (&self.plan.route, blocks.to[position], self.listed_block_size());
        if let Some(Unit::Block(spans)) = self.unit {
            let live = blocks.tokens.saturating_sub(position * block_size).min(block_size);
            return run(Task::Regroup(Block { route, cache: self.destination.bytes, spans, block, live }));
        }
        let (all_heads, chunk) = (self.plan.heads.count, self.cut().tokens);
        let most_heads = route.task_heads(chunk);
        let mut part = parts.start;
        while part < parts.end {
            let (start, head) = (part / all_heads * chunk, part % all_heads);
            let (tokens, at) = (start..block_size.min(start + chunk), position * block_size + start);
            let live = blocks.tokens.saturating_sub(at).min(tokens.len());
            let first =
                Tile { source_blocks: Some(blocks.from.ids), live, ..self.tile(head, at, block, tokens) };
            let heads = most_heads.min(all_heads - head).min(parts.end - part);
            match self.unit {
                Some(_) => run(Task::InPlace { first, heads }),
                None if blocks.from.lacks_any(at..at + live) => around_nulls(&first, &blocks.from)
                    .for_each(|first| run(Task::OutOfPlace { first, heads, store: Store::Cached })),
                None => run(Task::OutOfPlace { first, heads, store }),
            }
            part += heads;
        }
    }

    /// Takes each run of consecutive slots within a chunk through the heads.
    fn walk_slots(&self, slots: &[i64], heads: Range<usize>, streams: bool, mut run: impl FnMut(Task<'a>)) {
        let (block_size, chunk) = (self.plan.destination().shape().block_size, self.cut().tokens);
        let mut at = 0;
        while let Some(&slot) = slots.get(at) {
            let Ok(index) = usize::try_from(slot) else {
                at += 1;
                continue;
            };
            let (block, start) = (index / block_size, index % block_size);
            let room = (block_size - start).min(chunk - start % chunk);
            let len = slots[at..].iter().zip(slot..).take(room).take_while(|&(&a, b)| a == b).count();
            let most_heads = self.plan.route.task_heads(len);
            for head in heads.clone().step_by(most_heads) {
                let left = heads.end - head;
                // Only whole chunks are whole cache lines, and a later run may have the same slots.
                let store = match streams && len == chunk {
                    true if left <= most_heads => Store::Settled,
                    true => Store::Streaming,
                    false => Store::Cached,
                };
                let first = self.tile(head, at, block, start..start + len);
                run(Task::OutOfPlace { first, heads: left.min(most_heads), store });
            }
            at += len;
        }
    }

    /// The tile whose `tokens` are filled from the source's own, starting at `first`.
    fn tile(&self, head: usize, first: usize, block: usize, tokens: Range<usize>) -> Tile<'a> {
        Tile {
            route: &self.plan.route,
            cut: self.cut(),
            source: self.source.bytes,
            source_blocks: None,
            source_head: self.plan.heads.from + head,
            first,
            live: tokens.len(),
            destination: self.destination.bytes,
            block,
            head: self.plan.heads.to + head,
            tokens,
        }
    }
}

/// Cuts a tile where its source's blocks end, so that what a null block would fill becomes zero.
fn around_nulls<'a>(tile: &Tile<'a>, source: &List) -> impl Iterator<Item = Tile<'a>> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (first, start) = (tile.first + done, tile.tokens.start + done);
        let live = tile.live.saturating_sub(done).min(source.block_size - first % source.block_size);
        let len = if live > 0 { live } else { tile.tokens.end - start };
        let live = if source.lacks_any(first..first + live) { 0 } else { live };
        done += len;
        (len > 0).then_some(Tile { first, live, tokens: start..start + len, ..*tile })
    })
}

//! Walking a layer: cutting its work into parts that write disjoint memory, and those into tasks.

use std::ops::Range;

use super::layer::Layer;
use super::request::{Blocks, Checked};
use crate::Stores;
use crate::backend::{BlockTask, Mode, Task, TileTask};
use crate::plan::Unit;

/// A block can be as long as a prompt, so it is written in chunks to keep the scratch small.
const CHUNK_TOKENS: usize = 64;

/// A packed tile of up to this many tokens, the most that engines page by, is one chunk, and streams as one stretch.
const WHOLE_TILE_TOKENS: usize = 256;

/// Neighbouring heads share a task while they read no more than this. That spreads the cost of starting one,
/// and what is prefetched still fits any second-level cache.
const TASK_BYTES: usize = 32 << 10;

/// More heads than this, with keys and values apart, are more runs of source than can be prefetched.
const TASK_HEADS: usize = 8;

/// Smaller jobs are likely to be read again before they leave the caches.
const STREAM_FROM_BYTES: usize = 4 << 20;

/// Each streamed run of slots waits for its stores, which costs a shorter one more than streaming saves.
const STREAM_FROM_SLOTS: usize = 16;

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
        let (format, shape) = (self.plan.destination(), self.plan.destination().shape());
        let tokens = match &self.request {
            Checked::Blocks(blocks) => blocks.count() * self.listed_block_size(),
            Checked::Slots(slots) => slots.len(),
        };
        tokens.saturating_mul(self.plan.heads.count * shape.row() * format.dtype().size())
    }

    /// The most scratch that one of its tasks needs, in a job of any size.
    pub fn scratch_bytes(&self) -> usize {
        let tokens = self.chunk_tokens().min(self.listed_block_size());
        match self.unit {
            _ if self.bytes() == 0 => 0,
            Some(Unit::Block(_)) => self.plan.route.block_scratch_bytes(),
            _ => self.plan.route.tile_scratch_bytes(tokens, self.mode(usize::MAX)),
        }
    }

    /// Hands `run` the tasks of `parts`, in a job of `job_bytes`.
    pub fn walk(&self, parts: Range<usize>, job_bytes: usize, mut run: impl FnMut(Task<'a>)) {
        let mode = self.mode(job_bytes);
        let blocks = match &self.request {
            Checked::Blocks(blocks) => blocks,
            Checked::Slots(slots) => return self.walk_slots(slots, parts, mode, run),
        };
        let each = self.parts_in_block();
        for index in parts.start / each..parts.end.div_ceil(each) {
            let own = parts.start.saturating_sub(index * each)..each.min(parts.end - index * each);
            self.walk_block(blocks, blocks.position(index), own, mode, &mut run);
        }
    }

    fn mode(&self, job_bytes: usize) -> Mode {
        let short_runs = matches!(self.request, Checked::Slots(_))
            && self.plan.destination().shape().block_size < STREAM_FROM_SLOTS;
        match self.plan.stores {
            _ if self.unit.is_some() => Mode::InPlace,
            Stores::Streaming => Mode::Streaming,
            Stores::Auto if job_bytes >= STREAM_FROM_BYTES && !short_runs => Mode::Streaming,
            Stores::Auto | Stores::Cached => Mode::Cached,
        }
    }

    /// The tokens in each block of the destination list.
    fn listed_block_size(&self) -> usize {
        if self.unit.is_some() {
            self.plan.route.larger_block_size()
        } else {
            self.plan.destination().shape().block_size
        }
    }

    /// The most tokens in one task. Only rows that stay where they are can be cut up in place.
    fn chunk_tokens(&self) -> usize {
        let (source, destination) = (self.plan.source(), self.plan.destination());
        let block_size = destination.shape().block_size;
        let divisible = match self.unit {
            Some(_) => source.same_rows(destination),
            None => !destination.is_packed() || block_size > WHOLE_TILE_TOKENS,
        };
        if divisible { CHUNK_TOKENS } else { block_size }
    }

    fn parts_in_block(&self) -> usize {
        match self.unit {
            Some(Unit::Block(_)) => 1,
            _ => self.listed_block_size().div_ceil(self.chunk_tokens()) * self.plan.heads.count,
        }
    }

    /// The heads in one task of so many tokens.
    fn task_heads(&self, tokens: usize) -> usize {
        let source = self.plan.source();
        (TASK_BYTES / (source.shape().row() * source.dtype().size()) / tokens).clamp(1, TASK_HEADS)
    }

    /// `parts` count within the block, through the heads of one chunk and then those of the next.
    fn walk_block(
        &self,
        blocks: &Blocks<'a>,
        position: usize,
        parts: Range<usize>,
        mode: Mode,
        run: &mut impl FnMut(Task<'a>),
    ) {
        let (block, block_size) = (blocks.to[position], self.listed_block_size());
        if let Some(Unit::Block(spans)) = self.unit {
            let live = blocks.tokens.saturating_sub(position * block_size).min(block_size);
            let (route, cache) = (&self.plan.route, self.destination.bytes);
            return run(Task::Block(BlockTask { route, cache, spans, block, live }));
        }
        let (all_heads, chunk) = (self.plan.heads.count, self.chunk_tokens());
        let most_heads = self.task_heads(chunk.min(block_size));
        let mut part = parts.start;
        while part < parts.end {
            let (start, head) = (part / all_heads * chunk, part % all_heads);
            let (tokens, at) = (start..block_size.min(start + chunk), position * block_size + start);
            let live = blocks.tokens.saturating_sub(at).min(tokens.len());
            let first = TileTask {
                source_blocks: Some(blocks.from),
                live,
                ..self.tile(head, at, block, tokens, mode)
            };
            let heads = most_heads.min(all_heads - head).min(parts.end - part);
            run(Task::Tiles { first, heads, settles: false });
            part += heads;
        }
    }

    /// Takes each run of consecutive slots within a block through the heads.
    fn walk_slots(&self, slots: &[i64], heads: Range<usize>, mode: Mode, mut run: impl FnMut(Task<'a>)) {
        let block_size = self.plan.destination().shape().block_size;
        let chunk = self.chunk_tokens().min(block_size);
        let mut at = 0;
        while let Some(&slot) = slots.get(at) {
            let Ok(index) = usize::try_from(slot) else {
                at += 1;
                continue;
            };
            let (block, start) = (index / block_size, index % block_size);
            let room = (block_size - start).min(chunk - start % chunk);
            let len = slots[at..].iter().zip(slot..).take(room).take_while(|&(&a, b)| a == b).count();
            // Only the longest runs stream: part of a packed tile is not whole cache lines.
            let mode = if len == chunk { mode } else { Mode::Cached };
            let most_heads = self.task_heads(len);
            for head in heads.clone().step_by(most_heads) {
                let left = heads.end - head;
                run(Task::Tiles {
                    first: self.tile(head, at, block, start..start + len, mode),
                    heads: left.min(most_heads),
                    // A later run may have the same slots.
                    settles: mode == Mode::Streaming && left <= most_heads,
                });
            }
            at += len;
        }
    }

    /// The task that fills `tokens` of one tile from the source's own tokens, starting at `first`.
    fn tile(
        &self,
        head: usize,
        first: usize,
        block: usize,
        tokens: Range<usize>,
        mode: Mode,
    ) -> TileTask<'a> {
        TileTask {
            route: &self.plan.route,
            source: self.source.bytes,
            source_blocks: None,
            source_head: self.plan.heads.from + head,
            first,
            live: tokens.len(),
            destination: self.destination.bytes,
            block,
            head: self.plan.heads.to + head,
            tokens,
            mode,
        }
    }
}

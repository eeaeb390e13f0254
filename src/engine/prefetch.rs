//! What to prefetch for a task. All of it lies in the task's tiles.

use std::ops::Range;

use super::route::Side;
use super::task::{Store, Task};
use crate::arch::Runs;
use crate::format::{Format, Half};
use crate::tuning::{FEW_TOKENS, PREFETCH_RUNS};

/// A byte from the middle of the first run that is wanted and one from the last, so of the source and any destination.
pub fn samples(task: &Task, heads: Range<usize>) -> Option<[*const u8; 2]> {
    let mut samples = None;
    wanted(task, heads, |runs| {
        let middle = runs.start.wrapping_add(runs.len / 2).cast_const();
        samples.get_or_insert([middle; 2])[1] = middle;
    });
    samples
}

/// Names what some heads of `task` will read, and what they will write through the caches without reading it.
pub fn wanted(task: &Task, heads: Range<usize>, mut want: impl FnMut(Runs)) {
    let (first, reads, writes_cached) = match task {
        Task::InPlace { first, .. } | Task::Save { first, .. } => (first, true, false),
        Task::OutOfPlace { first, store, .. } => (first, true, *store == Store::Cached),
        Task::Restore { first, .. } => (first, false, true),
        Task::Regroup(block) => return block.runs().for_each(want),
        // These see to their own.
        Task::Copy { .. } | Task::Scatter(_) => return,
    };
    let (route, tile, heads) = (first.route, first.head(heads.start), heads.len());
    if tile.live < FEW_TOKENS {
        return;
    }
    for segment in tile.segments().take(if reads { PREFETCH_RUNS } else { 0 }) {
        let start = |half| tile.source_start(half, segment.block);
        tiles(&route.from, &route.source, start, segment.tokens, heads, &mut |runs| {
            want(within(tile.source, runs))
        });
    }
    // A few tokens of a packed tile are spread over too many lines.
    if writes_cached && (!route.to.is_packed() || 2 * tile.tokens.len() >= tile.chunking.tokens) {
        tiles(
            &route.to,
            &route.destination,
            |half| tile.destination_start(half),
            tile.tokens.clone(),
            heads,
            &mut |runs| want(within(tile.destination, runs)),
        );
    }
}

/// A probe loads from what is wanted, so debug builds check it.
fn within(buffers: [*mut [u8]; 2], runs: Runs) -> Runs {
    let end = || runs.start.addr() + (runs.count - 1) * runs.stride + runs.len;
    debug_assert!(
        buffers
            .iter()
            .any(|buffer| buffer.addr() <= runs.start.addr() && end() <= buffer.addr() + buffer.len())
    );
    runs
}

/// Names `tokens` of a tile, and of those after it: `heads` in all.
fn tiles(
    format: &Format,
    sides: &[Side; 2],
    start: impl Fn(Half) -> *mut u8,
    tokens: Range<usize>,
    heads: usize,
    want: &mut impl FnMut(Runs),
) {
    let (shape, size) = (format.shape(), format.dtype().size());
    let mut want_heads = |half, runs: Runs| {
        let runs = runs.joined();
        let spacing = format.strides(half).head * size;
        if runs.len == spacing {
            // The longer a run, the more the hardware prefetcher helps.
            want(Runs { len: heads * spacing, ..runs }.joined());
        } else {
            (0..heads).for_each(|head| want(Runs { start: runs.start.wrapping_add(head * spacing), ..runs }));
        }
    };
    // Half of a packed tile is spread all over it, and is best prefetched as all of it.
    let is_whole = format.is_packed() && 2 * tokens.len() >= shape.block_size;
    let (tokens, row) = (if is_whole { 0..shape.block_size } else { tokens }, shape.row() * size);
    match format.is_fused() {
        true if is_whole => want_heads(Half::Keys, Runs::single(start(Half::Keys), tokens.len() * row)),
        true if !format.is_packed() => {
            let rows = sides[Half::Keys].grid(start(Half::Keys)).skip(tokens.start);
            want_heads(Half::Keys, Runs::new(rows, row, tokens.len()));
        }
        _ => shape.halves().iter().for_each(|&half| {
            want_heads(half, sides[half].runs(start(half), tokens.clone(), 0..shape.channels(half)))
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::portable::KERNELS;
    use crate::engine::{Route, Tile};
    use crate::format::{DType, Layout, Order, Shape};

    /// Two heads of a chunk of any length of block: neither another's bytes, nor the whole of a long tile.
    #[test]
    fn exactly_the_bytes_that_a_task_reads_are_wanted() {
        for (block_size, order) in [(64, Order::HeadMajor), (64, Order::TokenMajor), (1024, Order::HeadMajor)]
        {
            let shape = Shape { blocks: 2, heads: 4, block_size, key_dim: 16, value_dim: 32 };
            let forms = [Format::fused, Format::split].map(|form| form(DType::Bits8, shape, order).unwrap());
            for (to, layout) in
                forms.into_iter().flat_map(|to| [Layout::Plain, Layout::Vec, Layout::Amx].map(|l| (to, l)))
            {
                let from = to.with_layout(layout).unwrap();
                let route = &Route::new(&KERNELS, false, from, to, Default::default()).unwrap();
                let memory = [std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), from.elements()); 2];
                let tokens = block_size - 64..block_size;
                let first = Tile {
                    route,
                    chunking: &route.out_of_place,
                    source: memory,
                    source_tokens: &crate::Tokens::blocks(&[1]),
                    source_head: 1,
                    first: tokens.start,
                    live: 64,
                    destination: memory,
                    block: 0,
                    head: 0,
                    tokens: tokens.clone(),
                };
                let (mut found, mut read) = (Vec::new(), Vec::new());
                wanted(&Task::OutOfPlace { first, heads: 2, store: Store::Streaming }, 0..2, |runs| {
                    let starts = (0..runs.count).map(|run| runs.start.addr() + run * runs.stride);
                    found.extend(starts.flat_map(|start| start..start + runs.len));
                });
                for (half, head) in [1, 2].into_iter().flat_map(|head| Half::BOTH.map(|half| (half, head))) {
                    for token in tokens.clone() {
                        let at = |channel| {
                            from.tile_start(half, 1, head) + from.offset_in_tile(half, token, channel)
                        };
                        read.extend((0..shape.channels(half)).map(at));
                    }
                }
                found.sort_unstable();
                read.sort_unstable();
                assert!(found == read, "{from:?}");
            }
        }
    }
}

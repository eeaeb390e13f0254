//! What to prefetch for a task.

use std::ops::Range;

use crate::Format;
use crate::backend::kernel::{Runs, Traffic};
use crate::backend::task::{Mode, Task, TileTask};
use crate::format::Half;

/// Fewer tokens than this touch too little of a tile to be worth fetching it.
const MIN_TOKENS: usize = 8;

/// Has the traffic fetch what `task` will read, and what it will write if its mode is `Cached`.
pub fn expect(task: &Task, traffic: &mut Traffic) {
    traffic.stop_fetching();
    match task {
        Task::Block(task) => task.stretches().for_each(|(start, len)| traffic.want(Runs::single(start, len))),
        Task::Tiles { first, heads, .. } if first.live >= MIN_TOKENS => want_tiles(first, *heads, traffic),
        Task::Tiles { .. } => return,
    }
    traffic.start_fetching();
}

fn want_tiles(task: &TileTask, heads: usize, traffic: &mut Traffic) {
    let (from, to) = (&task.route.from, &task.route.to);
    for segment in task.segments() {
        want(from, |half| task.source_tile(half, segment.block), segment.tokens, heads, traffic);
    }
    // A packed tile is fetched whole, which pays only if much of it is written.
    let writes_enough = !to.is_packed() || 2 * task.tokens.len() >= to.shape().block_size;
    if task.mode == Mode::Cached && writes_enough {
        want(to, |half| task.destination_tile(half), task.tokens.clone(), heads, traffic);
    }
}

/// Asks for `tokens` of a tile, and of those after it: `heads` in all.
fn want(
    format: &Format,
    tile: impl Fn(Half) -> *mut u8,
    tokens: Range<usize>,
    heads: usize,
    traffic: &mut Traffic,
) {
    let (shape, size) = (format.shape(), format.dtype().size());
    // In a packed tile a range of tokens is spread all over, so much of it is best fetched as all of it.
    let tokens =
        if format.is_packed() && 2 * tokens.len() >= shape.block_size { 0..shape.block_size } else { tokens };
    let is_scattered = format.is_packed() && tokens.len() < shape.block_size;
    let mut want_rows = |half, channels: usize| {
        let (strides, len) = (format.strides(half), channels * size);
        let rows = if is_scattered {
            let (start, len, count, stride) = format.packed_runs(half, tokens.clone());
            Runs::new(tile(half).wrapping_add(start * size), len * size, count, stride * size)
        } else {
            let stride = if format.is_packed() { len } else { strides.token * size };
            Runs::new(tile(half).wrapping_add(tokens.start * stride), len, tokens.len(), stride)
        };
        let (start, spacing) = (rows.start, strides.head * size);
        if rows.len == spacing {
            // The longer a run, the more the hardware prefetcher helps.
            traffic.want(Runs::new(start, heads * spacing, rows.count, rows.stride));
        } else {
            (0..heads)
                .for_each(|head| traffic.want(Runs { start: start.wrapping_add(head * spacing), ..rows }));
        }
    };
    if format.is_fused() && !is_scattered {
        want_rows(Half::Keys, shape.row());
    } else {
        shape.halves().iter().for_each(|&half| want_rows(half, shape.channels(half)));
    }
}

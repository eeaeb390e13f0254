//! What to prefetch for a task.

use crate::backend::kernel::{Runs, Traffic};
use crate::backend::task::{Segment, Task, TileTask};
use crate::format::Half;

/// Fewer tokens than this touch too little of a tile to be worth fetching it.
const MIN_TOKENS: usize = 8;

/// Has the traffic fetch what `task` will read. Fetching what it will write as well gains nothing.
pub fn expect(task: &Task, traffic: &mut Traffic) {
    traffic.stop_fetching();
    match task {
        Task::Block(task) => task.stretches().for_each(|(start, len)| traffic.want(Runs::single(start, len))),
        Task::Tiles { first, heads, .. } if first.live >= MIN_TOKENS => {
            first.segments().for_each(|segment| want(first, *heads, segment, traffic))
        }
        Task::Tiles { .. } => return,
    }
    traffic.start_fetching();
}

fn want(task: &TileTask, heads: usize, segment: Segment, traffic: &mut Traffic) {
    let format = &task.route.from;
    let (shape, size) = (format.shape(), format.dtype().size());
    // In a packed tile a range of tokens is spread all over.
    let tokens = if format.is_packed() { 0..shape.block_size } else { segment.tokens };
    let mut want_rows = |half, channels: usize| {
        let (strides, len) = (format.strides(half), channels * size);
        let stride = if format.is_packed() { len } else { strides.token * size };
        let start = task.source_tile(half, segment.block).wrapping_add(tokens.start * stride);
        let (rows, spacing) = (Runs::new(start, len, tokens.len(), stride), strides.head * size);
        if rows.len == spacing {
            // The longer a run, the more the hardware prefetcher helps.
            traffic.want(Runs::new(start, heads * spacing, rows.count, rows.stride));
        } else {
            (0..heads)
                .for_each(|head| traffic.want(Runs { start: start.wrapping_add(head * spacing), ..rows }));
        }
    };
    if format.is_fused() {
        want_rows(Half::Keys, shape.row());
    } else {
        shape.halves().iter().for_each(|&half| want_rows(half, shape.channels(half)));
    }
}

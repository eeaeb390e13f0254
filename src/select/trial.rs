//! A contest of about a millisecond between two backends, on data that fits the second-level cache.
//!
//! It packs in place, packs out of place and unpacks, in `vec` and in `amx`. The challenger must write the same bytes,
//! and win all six.

use std::ptr;
use std::time::{Duration, Instant};

use super::Backend;
use crate::Result;
use crate::arch::LINE;
use crate::engine::{Executor, Route, Scratch, Store, Task, Tile};
use crate::format::{DType, Format, Layout, Order, Shape};
use crate::request::Tokens;

const SHAPE: Shape = Shape { blocks: 1, heads: 4, block_size: 64, key_dim: 128, value_dim: 128 };
const BYTES: usize = SHAPE.heads * SHAPE.block_size * SHAPE.row() * 2;
const ROUNDS: usize = 7;

/// How a challenger did against the incumbent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Differs,
    /// The same bytes, in this multiple of the incumbent's time in the challenger's worst case.
    Identical {
        time: f64,
    },
}

/// Packs in place and out of place, and unpacks, in both x86 layouts.
pub(super) fn run(challenger: Backend, incumbent: Backend) -> Result<Verdict> {
    let (mut memory, mut worst) = (memory(), 0f64);
    for packed in [Layout::Vec, Layout::Amx] {
        for (layouts, in_place) in [
            ([Layout::Plain, packed], false),
            ([packed, Layout::Plain], false),
            ([Layout::Plain, packed], true),
        ] {
            match compare(&[route(challenger, layouts)?, route(incumbent, layouts)?], in_place, &mut memory)?
            {
                Verdict::Identical { time } => worst = worst.max(time),
                Verdict::Differs => return Ok(Verdict::Differs),
            }
        }
    }
    Ok(Verdict::Identical { time: worst })
}

/// Room for a source and two outputs. An odd multiplier gives every bit pattern once.
fn memory() -> Vec<u8> {
    (0..3 * BYTES / 2 + LINE).flat_map(|index| (index as u16).wrapping_mul(0x9e37).to_ne_bytes()).collect()
}

fn route(backend: Backend, [from, to]: [Layout; 2]) -> Result<Route> {
    let plain = Format::fused(DType::Bits16, SHAPE, Order::HeadMajor)?;
    backend.route(plain.with_layout(from)?, plain.with_layout(to)?, Default::default())
}

/// The routes must be from [`route`].
fn compare(routes: &[Route; 2], in_place: bool, memory: &mut [u8]) -> Result<Verdict> {
    // Engines' caches start on a cache line, and rows that straddle two could change the winner.
    let start = memory.as_ptr().addr().wrapping_neg() % LINE;
    let (source, rest) = memory[start..][..3 * BYTES].split_at_mut(BYTES);
    let mut outputs: [_; 2] = rest.split_at_mut(BYTES).into();
    for (route, output) in routes.iter().zip(&mut outputs) {
        output.copy_from_slice(source);
        time(route, (!in_place).then_some(source), output)?;
    }
    if outputs[0] != outputs[1] {
        return Ok(Verdict::Differs);
    }
    // They take turns on one output, so that neither gains from when it runs or where its memory lies.
    let mut best = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        for (route, best) in routes.iter().zip(&mut best) {
            *best = time(route, (!in_place).then_some(source), outputs[0])?.min(*best);
        }
    }
    // A clock too coarse to see either run gives a draw.
    let time = if best.contains(&Duration::ZERO) { 1.0 } else { best[0].div_duration_f64(best[1]) };
    Ok(Verdict::Identical { time })
}

/// Moves the block. No source means in place.
fn time(route: &Route, source: Option<&[u8]>, output: &mut [u8]) -> Result<Duration> {
    let chunking = if source.is_some() { &route.out_of_place } else { &route.in_place };
    let (mut scratch, destination) = (Scratch::default(), ptr::from_mut(output));
    scratch.reserve(chunking.scratch_bytes())?;
    let (start, mut executor) = (Instant::now(), Executor::new(&mut scratch));
    let first = Tile {
        route,
        chunking,
        source: [source.map_or(destination, |source| ptr::from_ref(source).cast_mut()); 2],
        source_tokens: &Tokens::IN_ORDER,
        source_head: 0,
        first: 0,
        live: SHAPE.block_size,
        destination: [destination; 2],
        block: 0,
        head: 0,
        tokens: 0..SHAPE.block_size,
    };
    // SAFETY: `compare` gives aligned slices of the format's size, borrowed until the executor has finished, and a
    // fused, head-major tile has the same bytes in every layout.
    unsafe {
        executor.push(match source {
            Some(_) => Task::OutOfPlace { first, heads: SHAPE.heads, store: Store::Cached },
            None => Task::InPlace { first, heads: SHAPE.heads },
        });
    }
    executor.finish();
    Ok(start.elapsed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backends_that_agree_are_identical() {
        assert!(matches!(run(Backend::Portable, Backend::Scalar), Ok(Verdict::Identical { .. })));
    }

    #[test]
    fn other_bytes_are_noticed() {
        let routes =
            [Layout::Vec, Layout::Amx].map(|to| route(Backend::Portable, [Layout::Plain, to]).unwrap());
        for in_place in [false, true] {
            assert_eq!(compare(&routes, in_place, &mut memory()), Ok(Verdict::Differs));
        }
    }
}

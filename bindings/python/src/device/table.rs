//! The words that the direct kernel reads. `kvpack/_device/kernel.py` describes them.

use std::collections::HashMap;

use kvpack::outline::{self, Move, Place};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::{Batch, Side, bytes_of};

/// The entry of a token that is left alone, and of one that becomes zero.
const SKIP: i64 = -1;
const ZERO: i64 = -2;
/// The kernel is compiled for each size of packed block, so it takes only those that engines page by.
const MOST_PACKED_TOKENS: usize = 256;
/// A plain block may be as long as a prompt, so it is walked in rows of up to this many tokens.
const MOST_PLAIN_TOKENS: usize = 64;
/// The widest access of a GPU's thread, in bytes.
const VECTOR: usize = 16;

#[derive(IntoPyObject)]
pub struct Table<'py> {
    words: Bound<'py, PyByteArray>,
    /// Rows of one head of one layer.
    tasks: usize,
    /// In a row.
    tokens: usize,
    walks_source: bool,
    /// Whether keys and values move together, as whole rows.
    is_merged: bool,
    /// Whether no token of a row is left alone.
    is_whole: bool,
    /// The bytes that every address and stride of the walked side is a multiple of.
    alignment: usize,
}

impl<'py> Table<'py> {
    pub fn new(py: Python<'py>, batch: &Batch) -> Option<Self> {
        let sides = [&batch.sides.0, &batch.sides.1];
        if !sides.into_iter().all(is_covered) {
            return None;
        }
        // Only long, consecutive accesses use the link well, so the kernel follows the host's order.
        let walks_source = sides[0].device.is_none();
        let order @ [walked, _] = if walks_source { [0, 1] } else { [1, 0] };
        let sizes = order.map(|at| sides[at].format.shape().block_size);
        let tokens = if sides[walked].is_packed() {
            sizes[0]
        } else {
            sizes[0].min(MOST_PLAIN_TOKENS).next_power_of_two()
        };

        let treats_alike = batch.rotary.is_none()
            && batch.layers.iter().flat_map(|layer| &layer.scales).all(|[keys, values]| keys == values);
        let (is_merged, places) = match sides.map(|side| outline::whole_rows(&side.format)) {
            [Some(from), Some(to)] if treats_alike => (true, [vec![from], vec![to]]),
            _ => (false, sides.map(|side| Vec::from_iter(outline::places(&side.format)))),
        };
        let mut words = vec![0; 4];
        let is_aligned = push_records(&mut words, batch, order, &places);
        let rows_at = words.len();
        push_rows(&mut words, &batch.moves, walks_source, tokens, sizes);
        let rows = (words.len() - rows_at) / (2 + tokens);
        let tasks = batch.layers.len() * rows * batch.heads;
        words[..4].copy_from_slice(&[tasks, rows, batch.heads, rows_at].map(|word| word as i64));

        let is_whole = !walks_source && batch.moves.iter().map(|run| run.len).sum::<usize>() == rows * tokens;
        let alignment = if is_aligned { VECTOR } else { sides[walked].format.dtype().size() };
        let words = bytes_of(py, &words);
        (tasks < 1 << 30).then_some(Self {
            words,
            tasks,
            tokens,
            walks_source,
            is_merged,
            is_whole,
            alignment,
        })
    }
}

/// The kernel counts blocks, tokens and the elements of a row in 32 bits.
fn is_covered(side: &Side) -> bool {
    let shape = side.format.shape();
    let row = (shape.key_dim + shape.value_dim).saturating_mul(MOST_PACKED_TOKENS);
    shape.blocks.max(shape.block_size).max(row) < 1 << 30
        && (!side.is_packed() || shape.block_size <= MOST_PACKED_TOKENS)
}

/// `order` has the walked side first. Gives whether that side's rows are all aligned for vectors.
fn push_records(words: &mut Vec<i64>, batch: &Batch, order: [usize; 2], places: &[Vec<Place>; 2]) -> bool {
    let (sides, mut is_aligned) = ([&batch.sides.0, &batch.sides.1], true);
    for (layer, half) in
        batch.layers.iter().flat_map(|layer| (0..places[0].len()).map(move |half| (layer, half)))
    {
        let [walked, other] = order.map(|at| {
            let (Place { offset, block, head, tokens, .. }, size) =
                (places[at][half], sides[at].format.dtype().size());
            let start = layer.addresses[at][half] + (offset + sides[at].first_head * head) * size;
            [start, block * size, head * size, tokens.outer * size]
        });
        // A packed row is its whole block, so its stride of tokens is not used.
        let used = if sides[order[0]].is_packed() { &walked[..3] } else { &walked };
        is_aligned &= used.iter().all(|bytes| bytes.is_multiple_of(VECTOR));
        words.extend(walked.into_iter().chain(other).map(|bytes| bytes as i64));

        let quantises = sides[1].format.dtype().size() == 1;
        let scales = layer.scales[sides[0].first_head..][..batch.heads].iter().map(|scales| scales[half]);
        words.extend(scales.map(|scale| i64::from(if quantises { scale.recip() } else { scale }.to_bits())));
    }
    is_aligned
}

/// Groups the moves by `tokens` of the walked side. The sizes are those of its blocks and of the other side's.
fn push_rows(
    words: &mut Vec<i64>,
    moves: &[Move],
    walks_source: bool,
    tokens: usize,
    [size, other_size]: [usize; 2],
) {
    let mut latest = HashMap::new();
    for &Move { to, from, len } in moves {
        let (walked, other) = if walks_source { (from, Some(to)) } else { (Some(to), from) };
        let (block, start) = walked.map_or((-1, 0), |slot| ((slot / size) as i64, slot % size));
        let entry = other.map(|slot| ((slot / other_size) as i64) << 32 | (slot % other_size) as i64);
        let mut token = start;
        while token < start + len {
            let first = token - token % tokens;
            let cells = 2 + token - first..2 + tokens.min(start + len - first);
            // A source's token may go to several slots, and then takes a row for each.
            let is_free = |&row: &usize| words[row..][cells.clone()].iter().all(|&cell| cell == SKIP);
            let row = latest.get(&(block, first)).copied().filter(is_free).unwrap_or_else(|| {
                let row = words.len();
                words.extend([block, first as i64]);
                words.resize(row + 2 + tokens, SKIP);
                latest.insert((block, first), row);
                row
            });
            for cell in &mut words[row..][cells] {
                *cell = entry.map_or(ZERO, |entry| entry + (token - start) as i64);
                token += 1;
            }
        }
    }
}

//! The words that the direct kernel reads. `kvpack/_device/kernel.py` describes them.

use std::collections::HashMap;

use kvpack::offload::Move;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::{Batch, Side};
use crate::dtype::is_bits;
use crate::error::{Refusal, Result};
use crate::place::Place;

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
    /// Whether any element is computed, and not just moved.
    casts: bool,
}

impl<'py> Table<'py> {
    pub fn new(py: Python<'py>, batch: &Batch) -> Result<Option<Self>> {
        let sides = &batch.sides;
        // The kernel's programs run in no order.
        if batch.may_overwrite_its_source || !sides.iter().all(is_covered) {
            return Ok(None);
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

        let mut scales = batch.layers.iter().flat_map(|layer| layer.scales());
        let treats_alike = batch.rotary.is_none() && scales.all(|[keys, values]| keys == values);
        let (is_merged, places) = match sides.each_ref().map(|side| side.whole_rows) {
            [Some(from), Some(to)] if treats_alike => (true, [vec![from], vec![to]]),
            _ => (false, sides.each_ref().map(|side| side.places.clone())),
        };
        let mut words = vec![0; 4];
        let is_aligned = push_records(&mut words, batch, order, &places);
        let rows_at = words.len();
        push_rows(&mut words, &batch.moves, walks_source, tokens, sizes)?;
        let rows = (words.len() - rows_at) / (2 + tokens);
        let tasks = batch.layers.len() * rows * batch.heads;
        words[..4].copy_from_slice(&[tasks, rows, batch.heads, rows_at].map(|word| word as i64));

        let [from, to] = sides.each_ref().map(|side| side.format.dtype());
        let is_scaled = batch.layers.iter().flat_map(|layer| layer.scales()).any(|scales| scales != [1.0; 2]);
        let table = Self {
            words: bytes_of(py, words.len(), words.into_iter())?,
            tasks,
            tokens,
            walks_source,
            is_merged,
            is_whole: !walks_source && batch.slots() == rows * tokens,
            alignment: if is_aligned { VECTOR } else { sides[walked].format.dtype().size() },
            casts: is_scaled || !(from == to || is_bits(from) || is_bits(to)),
        };
        Ok((tasks < 1 << 30).then_some(table))
    }
}

/// So many int64.
pub fn bytes_of<'py>(
    py: Python<'py>,
    len: usize,
    words: impl Iterator<Item = i64>,
) -> PyResult<Bound<'py, PyByteArray>> {
    PyByteArray::new_with(py, len.saturating_mul(8).min(isize::MAX as usize), |bytes| {
        bytes.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        Ok(())
    })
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
    let (sides, mut is_aligned) = (&batch.sides, true);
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

        let heads = sides[0].first_head..sides[0].first_head + batch.heads;
        words.extend(heads.map(|head| i64::from(layer.factor(half, head).to_bits())));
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
) -> Result<()> {
    let mut latest = HashMap::new();
    for &Move { source: from, destination: to, len, .. } in moves {
        let (walked, other) = if walks_source { (from, Some(to)) } else { (Some(to), from) };
        let (block, start) = walked.map_or((-1, 0), |slot| ((slot / size) as i64, slot % size));
        let entry = other.map(|slot| ((slot / other_size) as i64) << 32 | (slot % other_size) as i64);
        let mut token = start;
        while token < start + len {
            // There may be a row for each token, and a failed allocation would abort the process.
            let reserved = words.try_reserve(2 + tokens).and_then(|()| latest.try_reserve(1));
            reserved.map_err(|_| Refusal::Memory("cannot allocate the GPU kernel's table".to_owned()))?;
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
    Ok(())
}

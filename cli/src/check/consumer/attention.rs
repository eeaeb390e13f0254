//! One decode step on a fused cache in the `amx` layout. No key or value is read except by a tile load.

use kvpack::Shape;
use kvpack::half::bf16;

use super::tiles::{DEPTH, PANEL, Tiles};

pub const SHAPE: Shape = Shape { blocks: 2, heads: 3, block_size: DEPTH, key_dim: DEPTH, value_dim: DEPTH };
const TOKENS: usize = 101;
const QUERIES_PER_HEAD: usize = 3;

/// The output for each query head, one after another.
pub fn attend(tiles: Tiles, query: &[bf16], cache: &[bf16]) -> Vec<f32> {
    // A tile is a matrix of keys, then one of values.
    let (matrices, _) = cache.as_chunks::<{ DEPTH * DEPTH }>();
    let mut output = Vec::new();
    for (query_head, query) in query.as_chunks::<DEPTH>().0.iter().enumerate() {
        let tile = |block| &matrices[2 * (block * SHAPE.heads + query_head / QUERIES_PER_HEAD)..];
        let scores: Vec<f32> =
            (0..SHAPE.blocks).flat_map(|block| multiply(tiles, query, &tile(block)[0])).collect();
        let mut weights = softmax(&scores[..TOKENS]);
        weights.resize(scores.len(), bf16::ZERO);

        let mut sums = [0.0; DEPTH];
        for (block, weights) in weights.as_chunks().0.iter().enumerate() {
            sums.iter_mut()
                .zip(multiply(tiles, weights, &tile(block)[1]))
                .for_each(|(sum, part)| *sum += part);
        }
        output.extend(sums);
    }
    output
}

fn multiply(tiles: Tiles, row: &[bf16; DEPTH], matrix: &[bf16]) -> impl Iterator<Item = f32> {
    matrix.as_chunks::<PANEL>().0.iter().flat_map(move |panel| tiles.multiply(row, panel))
}

fn softmax(scores: &[f32]) -> Vec<bf16> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let weights = scores.iter().map(|score| ((score - highest) / (DEPTH as f32).sqrt()).exp());
    let total: f32 = weights.clone().sum();
    weights.map(|weight| bf16::from_f32(weight / total)).collect()
}

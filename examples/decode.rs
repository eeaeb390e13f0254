//! A small paged decode loop over a packed cache. Each step stores one token by its slot, and attention finds each
//! element through `Format::element_offset`. Half-way, the sequence is forked.
//!
//! Run it with `cargo run --example decode`.

use kvpack::half::bf16;
use kvpack::{DType, Format, Half, Layout, Order, Plan, Request, Result, Shape, Tokens};

const HEADS: usize = 2;
const DIM: usize = 32;
const BLOCK_SIZE: usize = 16;
const POOL: Shape = Shape { blocks: 8, heads: HEADS, block_size: BLOCK_SIZE, key_dim: DIM, value_dim: DIM };

/// One token's keys or values, `[heads, dim]`.
type Projection = [bf16; HEADS * DIM];

fn main() -> Result<()> {
    let format = Format::fused(DType::Bf16, POOL, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    let projections = Format::separate(DType::Bf16, Shape::unpaged(1, HEADS, DIM), Order::TokenMajor)?;
    // Plans are built once, and run for every token.
    let store = Plan::builder(projections, format).build()?;
    let copy = Plan::builder(format, format).build()?;

    let mut cache = vec![bf16::ZERO; format.elements()];
    let mut block_table: Vec<i32> = vec![5, 2, 7];
    // The same tokens in plain lists, to check the answers against.
    let mut plain: Vec<[Projection; 2]> = Vec::new();

    for position in 0..40 {
        if position == 20 {
            // A fork shares the full block 5, and takes its own copy of block 2.
            copy.run_in_place(&mut cache, Request::mapped(&[2], &[0]))?;
            block_table[1] = 0;
        }
        let [query, keys, values] = [0, 1, 2].map(|which| project(position, which));
        let slot = block_table[position / BLOCK_SIZE] * BLOCK_SIZE as i32 + (position % BLOCK_SIZE) as i32;
        let (source, slots) = ((&keys[..], &values[..]), [slot]);
        store.run(source, &mut cache, Request::between(Tokens::blocks(&[0]), Tokens::slots(&slots)))?;
        plain.push([keys, values]);

        for (head, query) in query.chunks(DIM).enumerate() {
            let output = attend(query, position + 1, |half, token, channel| {
                let block = block_table[token / BLOCK_SIZE] as usize;
                Ok(cache[format.element_offset(half, block, head, token % BLOCK_SIZE, channel)?])
            })?;
            let expected = attend(query, position + 1, |half, token, channel| {
                Ok(plain[token][usize::from(half == Half::Values)][head * DIM + channel])
            })?;
            assert_eq!(output, expected, "head {head} at position {position}");
        }
    }
    println!("{} decode steps over the packed cache gave the answers of plain rows.", plain.len());
    // A vector kernel asks only where a tile starts, and reads its panels in order.
    println!("The values of block 7, head 1 start at element {}.", format.tile_offset(Half::Values, 7, 1)?);
    Ok(())
}

/// One head's attention over `tokens` tokens, whose keys and values `element` gives by token and channel.
fn attend(
    query: &[bf16],
    tokens: usize,
    element: impl Fn(Half, usize, usize) -> Result<bf16>,
) -> Result<[f32; DIM]> {
    let (mut output, mut total) = ([0.0; DIM], 0.0);
    for token in 0..tokens {
        let mut score = 0.0;
        for (channel, q) in query.iter().enumerate() {
            score += q.to_f32() * element(Half::Keys, token, channel)?.to_f32();
        }
        let weight = (score / (DIM as f32).sqrt()).exp();
        total += weight;
        for (channel, sum) in output.iter_mut().enumerate() {
            *sum += weight * element(Half::Values, token, channel)?.to_f32();
        }
    }
    Ok(output.map(|sum| sum / total))
}

/// Stands in for the model's projections.
fn project(position: usize, which: usize) -> Projection {
    std::array::from_fn(|index| bf16::from_f32(((position * 131 + which * 37 + index * 7) as f32).sin()))
}

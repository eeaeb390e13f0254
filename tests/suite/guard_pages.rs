//! Each end of the source and of the destination against an inaccessible page. A stray access is a crash.
//!
//! The property tests run between guard pages too. These make sure of every kernel at both ends.

use kvpack::DType::{Bf16, Bits8, Bits16, Bits32, F8E4M3, F16, F32};
use kvpack::{Backend, Cast, DType, Layout, Order, Rotary, Shape, Stores};
use kvpack_model::{Cache, Case, Form, List, Placement, Target};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> = named![
    packing,
    unpacking,
    scheduled_tiles,
    ragged_slots,
    long_tiles,
    casting,
    reordering,
    partial_blocks_and_slots,
    rewritten_slots,
    regrouping,
    joining_blocks,
    decode_steps,
    scattered_tokens
];

/// `(block_size, key_dim, value_dim)`: whole vectors, narrower ones, and rows shorter than any.
const TILES: [(usize, usize, usize); 4] = [(32, 64, 64), (16, 20, 48), (8, 4, 8), (3, 5, 1)];

/// Caches of one tile, which touches both ends of its buffers, in each packed layout that fits.
fn packed_tiles(dtypes: &[DType]) -> Vec<Cache> {
    let mut caches = Vec::new();
    for (block_size, key_dim, value_dim) in TILES {
        let shape = Shape { blocks: 1, heads: 1, block_size, key_dim, value_dim };
        for &dtype in dtypes {
            for form in [Form::Fused(Order::HeadMajor), Form::Separate(Order::HeadMajor)] {
                caches.extend(Layout::ALL[1..].iter().map(|&layout| Cache { dtype, shape, form, layout }));
            }
        }
    }
    caches.retain(Cache::layout_fits);
    caches
}

fn first_block(source: Cache, destination: Cache) -> Case {
    Case::new(source, destination, Target::Mapped(vec![0], vec![0]))
}

fn at_both_ends(backend: Backend, case: &Case) {
    for placement in [Placement::AfterStart(0), Placement::AtEnd] {
        for prefetches in [true, false] {
            Case { placements: [placement; 2], prefetches, ..case.clone() }.assert_right(backend);
        }
    }
}

fn with_both_stores(backend: Backend, case: &Case) {
    for stores in [Stores::Cached, Stores::Streaming] {
        at_both_ends(backend, &Case { stores, ..case.clone() });
    }
}

fn in_and_out_of_place(backend: Backend, case: Case) {
    with_both_stores(backend, &case);
    at_both_ends(backend, &Case { in_place: true, ..case });
}

fn packing(backend: Backend) {
    for packed in packed_tiles(&[Bits8, Bits16, Bits32]) {
        in_and_out_of_place(backend, first_block(packed.with_layout(Layout::Plain), packed));
    }
}

fn unpacking(backend: Backend) {
    for packed in packed_tiles(&[Bits8, Bits16, Bits32]) {
        in_and_out_of_place(backend, first_block(packed, packed.with_layout(Layout::Plain)));
    }
}

/// The tiles that engines have most, whole and with a tail.
fn scheduled_tiles(backend: Backend) {
    for (block_size, dim) in [(64, 128), (64, 64), (128, 128)] {
        let plain = Cache::fused(Bf16, Shape::unpaged(block_size, 1, dim));
        for packed in [Layout::Vec, Layout::Amx].map(|layout| plain.with_layout(layout)) {
            for case in [first_block(plain, packed), first_block(packed, plain)] {
                at_both_ends(
                    backend,
                    &Case { in_place: true, tokens: Some(block_size - 21), ..case.clone() },
                );
                in_and_out_of_place(backend, case);
            }
        }
    }
}

/// Runs that start or end inside a patch, whose other slots must keep their bytes.
fn ragged_slots(backend: Backend) {
    for (dtype, layout) in
        [(Bf16, Layout::Vec), (Bf16, Layout::Amx), (Bits8, Layout::Vec), (Bits8, Layout::AmxFp8)]
    {
        let packed = Cache::fused(dtype, Shape::unpaged(64, 1, 32)).with_layout(layout);
        for slots in [0..63, 1..64, 5..55, 9..27, 23..41, 33..42, 3..14, 17..50] {
            let source = Cache::fused(dtype, Shape::unpaged(slots.clone().count(), 1, 32));
            at_both_ends(backend, &Case::new(source, packed, Target::Slots(slots.collect())));
        }
    }
}

/// Written in chunks, of which the last is short.
fn long_tiles(backend: Backend) {
    for (tokens, layout) in [(288, Layout::Vec), (261, Layout::Vec), (272, Layout::Amx)] {
        let plain = Cache::fused(Bf16, Shape::unpaged(tokens, 1, 32));
        let packed = plain.with_layout(layout);
        with_both_stores(backend, &first_block(plain, packed));
        with_both_stores(backend, &first_block(packed, plain));
        let slots = Target::Slots((3..tokens as i64).collect());
        with_both_stores(backend, &Case::new(plain, packed, slots));
    }
}

fn reordering(backend: Backend) {
    for (dtype, key_dim) in
        [F8E4M3, Bf16, F32].into_iter().flat_map(|dtype| [128, 70, 2].map(|dim| (dtype, dim)))
    {
        let shape = Shape { key_dim, ..Shape::unpaged(3, 1, 1) };
        let cache = Cache { form: Form::Separate(Order::HeadMajor), ..Cache::fused(dtype, shape) };
        for rotary in Rotary::ALL.iter().flat_map(|&rotary| [(rotary, None), (rotary, Some(2))]) {
            in_and_out_of_place(backend, Case { rotary: Some(rotary), ..first_block(cache, cache) });
        }
    }
}

fn casting(backend: Backend) {
    let quantize = Cast::Quantize { key_scale: 1.0, value_scale: 2.0 };
    let rounding =
        [(F16, Bf16), (Bf16, F16), (Bf16, F32), (F32, F16)].map(|(from, to)| (from, to, Cast::Round));
    let widening = [Bf16, F32, DType::F8E5M2].map(|to| (F8E4M3, to, Cast::Round));
    for (from, to, cast) in
        rounding.into_iter().chain(widening).chain([(Bf16, F8E4M3, quantize), (F32, F8E4M3, quantize)])
    {
        for dim in [1, 7, 8, 17, 32, 63, 64, 87] {
            let shape = Shape::unpaged(8, 1, dim);
            let case = first_block(Cache::fused(from, shape), Cache::fused(to, shape));
            with_both_stores(backend, &Case { cast: Some(cast), ..case });
        }
    }
}

/// The source ends with its last live token, in the middle of the destination's tile.
fn partial_blocks_and_slots(backend: Backend) {
    for packed in packed_tiles(&[Bits8, Bits16]) {
        let tokens = packed.shape.block_size - 1;
        let source =
            Cache { shape: Shape { block_size: tokens, ..packed.shape }, layout: Layout::Plain, ..packed };
        with_both_stores(backend, &first_block(source, packed));
        at_both_ends(backend, &Case::new(source, packed, Target::Slots((1..=tokens as i64).collect())));
    }
}

/// A whole block streams, perhaps during later work, and must not land on top of a later write.
fn rewritten_slots(backend: Backend) {
    for packed in packed_tiles(&[Bf16]) {
        let whole = 0..packed.shape.block_size as i64;
        let slots: Vec<_> = whole.clone().chain(whole.clone()).chain([whole.end - 1]).collect();
        let shape = Shape { block_size: slots.len(), ..packed.shape };
        let source = Cache { dtype: F16, shape, layout: Layout::Plain, ..packed };
        let case = Case::new(source, packed, Target::Slots(slots));
        with_both_stores(backend, &Case { cast: Some(Cast::Round), ..case });
    }
}

fn regrouping(backend: Backend) {
    for tile in packed_tiles(&[Bits16]) {
        let packed = Cache { shape: Shape { heads: 2, ..tile.shape }, ..tile };
        let form = match tile.form {
            Form::Fused(_) => Form::Fused(Order::TokenMajor),
            _ => Form::Separate(Order::TokenMajor),
        };
        let plain = Cache { form, layout: Layout::Plain, ..packed };
        in_and_out_of_place(backend, first_block(plain, packed));
        in_and_out_of_place(backend, first_block(packed, plain));
    }
}

/// Rows are swapped in pairs where there are as many small blocks as heads, and otherwise around longer cycles.
fn joining_blocks(backend: Backend) {
    for (small, large, heads) in [(16, 128, 8), (16, 64, 3), (32, 32, 5)] {
        let shape = Shape { blocks: 2, ..Shape::unpaged(large, heads, 32) };
        for (order, layout) in [(Order::HeadMajor, Layout::Vec), (Order::TokenMajor, Layout::Amx)] {
            let shape_before = Shape { blocks: 2 * large / small, block_size: small, ..shape };
            let plain = Cache { form: Form::Fused(order), ..Cache::fused(Bf16, shape_before) };
            let case =
                Case::new(plain, Cache::fused(Bf16, shape).with_layout(layout), Target::Blocks(vec![1, 0]));
            for tokens in [None, Some(2 * large - 21)] {
                at_both_ends(backend, &Case { in_place: true, tokens, ..case.clone() });
            }
        }
    }
}

/// Single tokens and short runs at both ends of a cache, around a skipped slot and a long run that rewrites one.
fn decode_steps(backend: Backend) {
    for tile in packed_tiles(&[Bits8, Bf16, Bits32]) {
        let packed = Cache { shape: Shape { blocks: 2, heads: 3, ..tile.shape }, ..tile };
        let size = tile.shape.block_size as i64;
        let slots =
            [vec![2 * size - 1, 0, -1, size, size + 1], (0..size).collect(), vec![1, 2 * size - 1]].concat();
        let shape = Shape { blocks: 1, block_size: slots.len(), ..packed.shape };
        let rows = Cache { shape, form: Form::Separate(Order::TokenMajor), layout: Layout::Plain, ..packed };
        for destination in [packed, packed.with_layout(Layout::Plain)] {
            let case = Case::new(rows, destination, Target::Slots(slots.clone()));
            at_both_ends(backend, &case);
            if tile.dtype == Bf16 {
                at_both_ends(
                    backend,
                    &Case { source: Cache { dtype: F32, ..rows }, cast: Some(Cast::Round), ..case },
                );
            }
        }
    }
}

/// Several batches of tokens that have no neighbours, read from a cache and moved within it, also over each other.
fn scattered_tokens(backend: Backend) {
    for tile in packed_tiles(&[Bits8, Bf16]) {
        let packed = Cache { shape: Shape { blocks: 32, heads: 3, ..tile.shape }, ..tile };
        let last = 32 * tile.shape.block_size as i64 - 1;
        let slots = |stride: i64| Vec::from_iter((0..70).map(|token| token * stride % (last + 1)));
        let from = List::Slots([slots(7), vec![-1, last]].concat());
        let plain = |blocks, block_size| {
            let shape = Shape { blocks, block_size, ..packed.shape };
            Cache { shape, form: Form::Fused(Order::TokenMajor), layout: Layout::Plain, ..packed }
        };
        for cache in [packed, packed.with_layout(Layout::Plain)] {
            for (rows, blocks) in [(plain(1, 75), vec![0]), (plain(72, 1), (0..72).rev().collect())] {
                at_both_ends(
                    backend,
                    &Case::new(cache, rows, Target::Between(from.clone(), List::Blocks(blocks))),
                );
            }
            let to = List::Slots([vec![last, 0], slots(11)].concat());
            in_and_out_of_place(backend, Case::new(cache, cache, Target::Between(from.clone(), to)));
        }
    }
}

//! The parts of the API that the generated calls do not go through.

use std::ptr;

use kvpack::half::{bf16, f16};
use kvpack::{
    Backend, BufferMut, Cast, DType, Format, Half, Job, Layout, Order, Piece, Plan, Request, Rotary, Shape,
    Strides, Tokens, heads_of_rank,
};
use kvpack_model::{Cache, Case, Form, Target};

use crate::{Tests, named};

pub const TESTS: Tests<fn()> = named![
    ranks_get_their_heads,
    names_parse_back,
    plans_and_pieces_cross_threads,
    typed_slices_and_pairs,
    layers_inside_blocks,
    a_repeated_layer_is_converted_once,
    null_blocks_leave_gaps,
    an_unpaged_cache_has_no_shared_null_block,
    a_null_block_of_one_side_holds_in_any_cache,
    a_buffer_may_be_longer_only_where_that_moves_nothing,
    ids_of_every_type_mean_the_same,
    tokens_move_within_one_cache,
    a_chunk_may_start_inside_a_block,
    offsets_say_where_a_plan_put_each_element,
    everything_in_one_call,
    views_with_unequal_strides,
];

fn ranks_get_their_heads() {
    let all =
        |heads, ranks| (0..ranks).map(|rank| heads_of_rank(heads, ranks, rank).unwrap()).collect::<Vec<_>>();
    assert_eq!(all(2, 4), [0..1, 0..1, 1..2, 1..2]);
    assert_eq!(all(8, 4), [0..2, 2..4, 4..6, 6..8]);
    assert_eq!(all(3, 3), [0..1, 1..2, 2..3]);
    assert_eq!(heads_of_rank(8, 1, 0), Ok(0..8));
    for (heads, ranks, rank) in [(0, 1, 0), (8, 0, 0), (8, 2, 2), (8, 3, 0), (3, 8, 0)] {
        assert!(heads_of_rank(heads, ranks, rank).is_err(), "rank {rank} of {ranks} on {heads} heads");
    }
}

fn names_parse_back() {
    let layouts: Vec<_> = Layout::ALL.iter().map(Layout::to_string).collect();
    assert_eq!(layouts, ["plain", "vec", "amx", "amx-fp8", "bfmmla", "rocm", "aiter"]);
    Layout::ALL.iter().for_each(|&layout| assert_eq!(layout.to_string().parse(), Ok(layout)));
    DType::ALL.iter().for_each(|&dtype| assert_eq!(dtype.to_string().parse(), Ok(dtype)));
    Rotary::ALL.iter().for_each(|&rotary| assert_eq!(rotary.to_string().parse(), Ok(rotary)));
    Backend::ALL.iter().for_each(|&backend| assert_eq!(backend.to_string().parse(), Ok(backend)));
}

fn plans_and_pieces_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    fn sendable<T: Send>() {}
    let _ = (
        shareable::<Plan>,
        shareable::<Format>,
        shareable::<kvpack::Error>,
        sendable::<Job>,
        sendable::<Piece>,
    );
}

fn typed_slices_and_pairs() {
    let shape = Shape::unpaged(2, 1, 2);
    let source = Format::separate(DType::F16, shape, Order::TokenMajor).unwrap();
    let destination =
        Format::fused(DType::Bf16, shape, Order::HeadMajor).unwrap().with_layout(Layout::Vec).unwrap();
    let (keys, values) = ([1.0, 2.0, 3.0, 4.0].map(f16::from_f32), [5.0, 6.0, 7.0, 8.0].map(f16::from_f32));
    let mut packed = [bf16::NAN; 8];
    let plan = Plan::builder(source, destination).cast(Cast::Round).build().unwrap();
    plan.run((&keys[..], &values[..]), &mut packed, &[0]).unwrap();
    assert_eq!(packed.map(bf16::to_f32), [1.0, 3.0, 2.0, 4.0, 5.0, 6.0, 7.0, 8.0]);

    // Unsigned integers hold any type of their size.
    let (mut keys, mut values) = (vec![1u16, 2, 3, 4], vec![5u16, 6, 7, 8]);
    let request = Request::blocks(&[0]).with_tokens(1);
    Plan::pack(source, Layout::Vec).unwrap().run_in_place((&mut keys, &mut values), request).unwrap();
    assert_eq!((&keys[..], &values[..]), (&[1, 0, 2, 0][..], &[5, 6, 0, 0][..]));
    Plan::unpack(source, Layout::Vec).unwrap().run_in_place((&mut keys, &mut values), &[0]).unwrap();
    assert_eq!(keys, [1, 2, 0, 0]);
}

/// `[blocks, layers, heads, block_size, row]` packs as if the layers were more heads.
fn layers_inside_blocks() {
    const LAYERS: usize = 3;
    let shape = Shape { blocks: 3, heads: 2, block_size: 16, key_dim: 16, value_dim: 16 };
    let whole =
        Format::fused(DType::Bits16, Shape { heads: LAYERS * shape.heads, ..shape }, Order::HeadMajor)
            .unwrap();
    let mut cache: Vec<_> = (0..whole.elements() as u16).collect();
    let mut expected = cache.clone();
    Plan::pack(whole, Layout::Amx).unwrap().run_in_place(&mut expected, &[2, 0]).unwrap();

    let plans: [_; LAYERS] = std::array::from_fn(|layer| {
        let keys = Strides { offset: layer * 1024, block: LAYERS * 1024, head: 512, token: 32 };
        let values = Strides { offset: keys.offset + 16, ..keys };
        Plan::pack(Format::strided(DType::Bits16, shape, keys, values).unwrap(), Layout::Amx).unwrap()
    });
    let bytes = ptr::from_mut::<[u8]>(bytemuck::cast_slice_mut(&mut cache));
    let mut job = Job::new(&[2, 0]);
    for plan in &plans {
        // SAFETY: the cache is initialised, and nothing but the job uses it until the job has run.
        job.add_in_place(plan, unsafe { BufferMut::from_raw(bytes, None) }).unwrap();
    }
    job.run();
    assert!(cache == expected);
}

fn a_repeated_layer_is_converted_once() {
    let format = Format::fused(DType::Bits8, Shape::unpaged(2, 1, 2), Order::HeadMajor).unwrap();
    let [first, alike, unlike] =
        [Plan::pack, Plan::pack, Plan::unpack].map(|plan| plan(format, Layout::Vec).unwrap());
    let mut cache = [1u8, 2, 3, 4, 5, 6, 7, 8];
    let (bytes, mut job) = (ptr::from_mut(&mut cache[..]), Job::new(&[0]));
    // SAFETY: the cache is initialised, and nothing but the job uses it until the job has run.
    let added = [&first, &alike, &unlike]
        .map(|plan| job.add_in_place(plan, unsafe { BufferMut::from_raw(bytes, None) }));
    job.run();
    assert!(matches!(
        added,
        [Ok(()), Ok(()), Err(kvpack::Error::OverlappingBuffers { layer: 2, other: 0, .. })]
    ));
    assert_eq!(cache, [1, 5, 2, 6, 3, 4, 7, 8]);
}

fn null_blocks_leave_gaps() {
    // Block 1 has only null sources, block 2 has one, and the padding is skipped.
    let window = Request::mapped(&[0, 0, 0, 2, 1, usize::MAX], &[1, 2, 3, usize::MAX])
        .with_tokens(5)
        .with_null_block(0);
    assert_eq!(moved(bytes(3, 1), &[1, 2, 3], window), [9, 9, 9, 9, 0, 3, 2, 0]);
    let unpaged = Request::mapped(&[0], &[0, 3]).with_null_blocks(None, Some(0));
    assert_eq!(moved(bytes(1, 4), &[1, 2, 3, 4], unpaged), [9, 9, 9, 9, 9, 9, 3, 4]);
}

/// Blocks of tokens that are one byte each.
fn bytes(blocks: usize, size: usize) -> Format {
    Format::fused(DType::Bits8, Shape::latent(blocks, size, 1), Order::HeadMajor).unwrap()
}

/// What a request leaves in four blocks of two nines.
fn moved(from: Format, source: &[u8], request: Request) -> [u8; 8] {
    let mut cache = [9; 8];
    Plan::builder(from, bytes(4, 2)).build().unwrap().run(source, &mut cache, request).unwrap();
    cache
}

fn an_unpaged_cache_has_no_shared_null_block() {
    let (mut unpaged, plan) = ([9u8; 2], Plan::builder(bytes(1, 2), bytes(1, 2)).build().unwrap());
    plan.run(&[1u8, 2], &mut unpaged, Request::blocks(&[0]).with_null_block(0)).unwrap();
    assert_eq!(unpaged, [1, 2]);
    let request = Request::mapped(&[0], &[0, 3]).with_null_block(0);
    assert_eq!(moved(bytes(1, 4), &[1, 2, 3, 4], request), [9, 9, 9, 9, 9, 9, 3, 4]);
    assert_eq!(moved(bytes(1, 1), &[1], Request::mapped(&[0], &[3]).with_null_block(3)), [9; 8]);
}

fn a_null_block_of_one_side_holds_in_any_cache() {
    let (mut only, plan) = ([9u8; 2], Plan::builder(bytes(1, 2), bytes(1, 2)).build().unwrap());
    for (source, destination) in [(None, Some(0)), (Some(3), Some(0)), (Some(0), None)] {
        plan.run(&[1u8, 2], &mut only, Request::blocks(&[0]).with_null_blocks(source, destination)).unwrap();
        assert_eq!(only, [9, 9]);
    }
    // One for both serves the side that lists blocks.
    let request = Request::between(Tokens::blocks(&[0, 1]), Tokens::slots(&[2, 3])).with_null_block(0);
    assert_eq!(moved(bytes(2, 1), &[1, 2], request), [9, 9, 9, 2, 9, 9, 9, 9]);
}

fn a_buffer_may_be_longer_only_where_that_moves_nothing() {
    let unpaged = Shape::unpaged(4, 2, 2);
    let (paged, one_head) = (Shape { blocks: 2, ..unpaged }, Shape { heads: 1, ..unpaged });
    let fused = |shape, order| Format::fused(DType::Bits8, shape, order);
    let keys = Strides { offset: 0, block: 0, head: 16, token: 4 };
    for (format, is_taken) in [
        (fused(paged, Order::HeadMajor), true),
        (fused(unpaged, Order::TokenMajor), true),
        (fused(one_head, Order::HeadMajor), true),
        (Format::paired(DType::Bits8, paged, Order::HeadMajor), true),
        (Format::strided(DType::Bits8, unpaged, keys, Strides { offset: 2, ..keys }), true),
        (fused(unpaged, Order::HeadMajor), false),
        (fused(one_head, Order::HeadMajor).and_then(|plain| plain.with_layout(Layout::Vec)), false),
        (Format::paired(DType::Bits8, unpaged, Order::TokenMajor), false),
        (Format::split(DType::Bits8, paged, Order::TokenMajor), false),
        (Format::separate(DType::Bits8, unpaged, Order::HeadMajor), false),
    ] {
        let (format, mut keys, mut values) = (format.unwrap(), vec![7u8; 100], vec![7u8; 100]);
        let plan = Plan::builder(format, format).build().unwrap();
        let request = Request::blocks(&[0]).with_tokens(0);
        let result = match plan.run_in_place(&mut keys, request) {
            Err(kvpack::Error::BufferCount { .. }) => plan.run_in_place((&mut keys, &mut values), request),
            result => result,
        };
        assert_eq!(matches!(result, Err(kvpack::Error::BufferTooLong { .. })), !is_taken, "{format:?}");
        assert_eq!((keys[0] == 0, &keys[format.elements()..][..4]), (is_taken, &[7; 4][..]), "{format:?}");
    }
}

fn ids_of_every_type_mean_the_same() {
    let blocks = [Tokens::blocks(&[3i32, 1, -1]), Tokens::blocks(&[3i64, 1, -1]), Tokens::blocks(&[3u32, 1])];
    let slots =
        [Tokens::slots(&[2i32, -1, 0]), Tokens::slots(&[2i64, -1, 0]), Tokens::slots(&[2, usize::MAX, 0])];
    for request in
        [Request::mapped(&[0u32], &[3i64]), Request::slots(&[6i32, 7]), Request::slots(&[6usize, 7])]
    {
        assert_eq!(moved(bytes(1, 2), &[1, 2], request)[5..], [9, 1, 2]);
    }
    assert_eq!(moved(bytes(1, 2), &[1, 2], Request::from(&vec![0i64]))[..3], [1, 2, 9]);
    for (from, to) in slots.into_iter().zip(blocks) {
        let request = Request::between(from, to).with_tokens(3);
        assert_eq!(moved(bytes(1, 3), &[1, 2, 3], request), [9, 9, 1, 0, 9, 9, 3, 9]);
    }
}

fn tokens_move_within_one_cache() {
    let moved = |from, to| {
        let (mut cache, plan) =
            ([0u8, 1, 2, 3, 4, 5, 6, 7], Plan::builder(bytes(4, 2), bytes(4, 2)).build().unwrap());
        plan.run_in_place(&mut cache, Request::between(from, to)).map(|()| cache).unwrap()
    };
    assert_eq!(moved(Tokens::blocks(&[1]), Tokens::blocks(&[3])), [0, 1, 2, 3, 4, 5, 2, 3]);
    assert_eq!(moved(Tokens::blocks(&[0, 1]), Tokens::blocks(&[1, 0])), [2, 3, 0, 1, 4, 5, 6, 7]);
    assert_eq!(moved(Tokens::slots(&[0, 1, 2]), Tokens::slots(&[1, 2, 3])), [0, 0, 1, 2, 4, 5, 6, 7]);
}

fn a_chunk_may_start_inside_a_block() {
    let request = Request::between(Tokens::slots(&[-1, 0, 1]), Tokens::blocks(&[2, 0]));
    assert_eq!(moved(bytes(1, 2), &[1, 2], request), [2, 0, 9, 9, 9, 1, 9, 9]);
    let padded = Request::between(Tokens::slots(&[-1, 0, 1, -1, -1]), Tokens::blocks(&[2, 0])).with_tokens(3);
    assert_eq!(moved(bytes(1, 2), &[1, 2], padded), [2, 0, 9, 9, 9, 1, 9, 9]);
}

fn offsets_say_where_a_plan_put_each_element() {
    let shape = Shape { blocks: 2, heads: 2, block_size: 32, key_dim: 48, value_dim: 32 };
    for form in [Format::fused, Format::split, Format::paired] {
        let plain = form(DType::Bits16, shape, Order::TokenMajor).unwrap();
        let source = Vec::from_iter(0..plain.elements() as u16);
        for format in Layout::ALL.iter().filter_map(|&layout| plain.with_layout(layout).ok()) {
            let mut cache = vec![0u16; source.len()];
            Plan::builder(plain, format).build().unwrap().run(&source, &mut cache, &[0, 1]).unwrap();
            let mut seen = Vec::new();
            for (half, dim) in [(Half::Keys, 48), (Half::Values, 32)] {
                for (row, channel) in
                    (0..2 * 2 * 32).flat_map(|row| (0..dim).map(move |channel| (row, channel)))
                {
                    let at = |format: Format| {
                        format.element_offset(half, row / 64, row / 32 % 2, row % 32, channel)
                    };
                    assert_eq!(usize::from(cache[at(format).unwrap()]), at(plain).unwrap(), "{format:?}");
                    seen.push(cache[at(format).unwrap()]);
                }
            }
            seen.sort_unstable();
            assert!(seen == source, "{format:?}");
        }
    }
}

/// Token-major f16 in blocks of 16, heads 4 to 7, 130 tokens, into bf16 `amx` in blocks of 64.
fn everything_in_one_call() {
    let shape = Shape { blocks: 10, heads: 8, block_size: 16, key_dim: 192, value_dim: 128 };
    let source = Cache { form: Form::Fused(Order::TokenMajor), ..Cache::fused(DType::F16, shape) };
    let destination = Cache::fused(DType::Bf16, Shape { blocks: 4, heads: 4, block_size: 64, ..shape });
    let target = Target::Mapped(vec![9, 1, 2, 3, 8, 5, 6, 7, 0], vec![3, 0, 2]);
    let case = Case::new(source, destination.with_layout(Layout::Amx), target);
    let case = Case { heads: Some((4..8, 0)), cast: Some(Cast::Round), tokens: Some(130), ..case };
    case.assert_right(Backend::selected().unwrap().backend);
}

/// Every second tile of one allocation, and every second or third of the others, at any length.
fn views_with_unequal_strides() {
    let shape = Shape { blocks: 1_000_000, heads: 1, block_size: 2, key_dim: 1, value_dim: 1 };
    let plan = |offset, block| {
        let keys = Strides { offset, block, head: 0, token: 2 };
        let format = Format::strided(DType::Bits8, shape, keys, Strides { offset: offset + 1, ..keys });
        Plan::pack(format.unwrap(), Layout::Vec).unwrap()
    };
    for (offset, block, apart) in [(4, 16, true), (4, 24, true), (4, 12, false), (800_000, 16, false)] {
        let (plans, mut cache) = ([plan(0, 8), plan(offset, block)], [1u8, 2, 3, 4].repeat(6 * shape.blocks));
        let (bytes, mut job) = (ptr::from_mut(&mut cache[..]), Job::new(&[1]));
        // SAFETY: the cache is initialised, and nothing but the job uses it until the job has run.
        let added = plans
            .iter()
            .try_for_each(|plan| job.add_in_place(plan, unsafe { BufferMut::from_raw(bytes, None) }));
        assert_eq!(added.is_ok(), apart, "{offset} {block}: {added:?}");
        job.run();
        assert_eq!(cache[offset + block..][..4] == [1, 3, 2, 4], apart);
    }
}

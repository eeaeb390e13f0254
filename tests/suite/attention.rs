//! Attention's kernels and refusals. `properties.rs` has the generated steps.

use kvpack::DType::{Bf16, Bits16, F8E4M3, F8E5M2, F16, F32};
use kvpack::half::bf16;
use kvpack::{
    Attention, AttentionBuilder, Backend, Batch, Buffer, BufferMut, Cast, DType, ErrorKind, Format, Half,
    Layout, Order, Plan, Shape,
};
use kvpack_model::{Cache, Form, NARROW, Placement, Step, convert};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> = named![
    every_product_between_guard_pages,
    every_end_of_a_request_and_start_of_a_window,
    long_requests_and_many_queries,
    every_stored_number_is_read_exactly,
    scores_far_apart_or_not_a_number,
    an_infinite_value_reaches_only_the_queries_that_see_it,
];
pub const ONCE: Tests<fn()> = named![
    options_without_a_meaning_are_refused,
    bad_calls_are_refused_before_any_write,
    threads_change_no_bit
];

const SHAPE: Shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
const TUNED: [Layout; 2] = [Layout::Amx, Layout::Vec];

fn assert_right(step: &Step, backend: Backend) {
    step.check(&[backend]).unwrap_or_else(|fault| panic!("{fault}\n{step:#?}"));
}

/// The cache is one tile, which touches both ends of its buffers.
fn every_product_between_guard_pages(backend: Backend) {
    let tiles = [(32, 32, 32), (48, 34, 80), (5, 7, 21)];
    for ((block_size, key_dim, value_dim), layout) in
        tiles.into_iter().flat_map(|tile| TUNED.map(|layout| (tile, layout)))
    {
        for (dtype, query) in
            [Bf16, F16, F32, F8E4M3, F8E5M2].into_iter().flat_map(|dtype| [(dtype, Bf16), (dtype, F16)])
        {
            let shape = Shape { blocks: 1, heads: 1, block_size, key_dim, value_dim };
            let cache = Cache { dtype, shape, form: Form::Separate(Order::HeadMajor), layout };
            for group in (1..=8).filter(|_| cache.layout_fits()) {
                let placement = [Placement::AtEnd, Placement::AfterStart(0)][group % 2];
                assert_right(
                    &Step {
                        dtypes: [query, F32],
                        placement,
                        ..Step::new(cache, group, query, &[block_size])
                    },
                    backend,
                );
            }
        }
    }
}

fn every_end_of_a_request_and_start_of_a_window(backend: Backend) {
    let shape = Shape { heads: 1, key_dim: 32, value_dim: 32, ..SHAPE };
    for (layout, length) in TUNED.into_iter().flat_map(|layout| (1..=130).map(move |length| (layout, length)))
    {
        let step = Step::new(Cache::fused(Bf16, shape).with_layout(layout), 1, Bf16, &[length]);
        assert_right(&Step { window: Some(67), ..step }, backend);
    }
}

fn long_requests_and_many_queries(backend: Backend) {
    let shape = Shape { blocks: 80, heads: 1, key_dim: 32, value_dim: 32, ..SHAPE };
    let step = Step::new(Cache::fused(Bf16, shape).with_layout(Layout::Amx), 3, F32, &[]);
    for (requests, window) in
        [(vec![(2100, 1), (1500, 4)], None), (vec![(2000, 3)], Some(1100)), (vec![(70, 70)], Some(9))]
    {
        assert_right(&Step { requests, window, has_sinks: true, scale: Some(1.5), ..step.clone() }, backend);
    }
}

/// A request has one token that counts, so its output is that token's value. Denormal bf16 may be taken as zero.
fn every_stored_number_is_read_exactly(backend: Backend) {
    for (dtype, layout) in
        [F16, Bf16].iter().chain(&NARROW).flat_map(|&dtype| TUNED.map(|layout| (dtype, layout)))
    {
        let stride = if dtype.size() == 1 { 1 } else { 61 };
        let ends = [0x7c00, 0xfc00, 0x7f80, 0x7bff, 0x7f7f, 1, 0x3ff, 0x400];
        let codes = Vec::from_iter((0..1 << (8 * dtype.size())).step_by(stride).chain(ends));
        let shape = Shape {
            blocks: codes.len().div_ceil(256),
            heads: 1,
            block_size: 32,
            key_dim: 32,
            value_dim: 256,
        };
        let format = Format::fused(dtype, shape, Order::HeadMajor).unwrap().with_layout(layout).unwrap();
        let mut cache = vec![0u8; format.elements() * dtype.size()];
        for (index, code) in codes.iter().enumerate() {
            let at = format.element_offset(Half::Values, index / 256, 0, index % 32, index % 256).unwrap();
            cache[at * dtype.size()..][..dtype.size()]
                .copy_from_slice(&u32::to_le_bytes(*code)[..dtype.size()]);
        }
        let builder = Attention::builder(format, 1, Bf16).output(F32).backend(backend);
        let attention = if dtype.size() == 1 { builder.cast(Cast::Round) } else { builder }.build().unwrap();
        let (tables, lengths) = (Vec::from_iter(0..shape.blocks), vec![32; shape.blocks]);
        let (query, mut output) = (vec![bf16::ONE; 32 * shape.blocks], vec![0f32; 256 * shape.blocks]);
        attention
            .run(&query, Buffer::from_bytes(&cache, None), Batch::new(&tables, &lengths), &mut output)
            .unwrap();
        for (code, found) in codes.iter().zip(output) {
            let right =
                f32::from_bits(convert(code & ((1 << (8 * dtype.size())) - 1), dtype, F32, 1.0)) / 32.0;
            // Tiles multiply an infinity by the zero that a whole weight leaves.
            let is_right = if right.is_finite() { (found - right).abs() < 1e-38 } else { !found.is_finite() };
            assert!(is_right, "{dtype} {layout}: {code:#x} gives {found}, not {right}");
        }
    }
}

fn scores_far_apart_or_not_a_number(backend: Backend) {
    let shape = Shape { blocks: 20, heads: 1, key_dim: 32, value_dim: 32, ..SHAPE };
    let format = Format::fused(Bf16, shape, Order::HeadMajor).unwrap().with_layout(Layout::Amx).unwrap();
    let attention = Attention::builder(format, 1, Bf16).backend(backend).build().unwrap();
    let table = Vec::from_iter(0..20);
    for (others, special, token) in
        [(0.0, 1e4, 0), (0.0, 1e30, 1279), (-1e30, -1e9, 700), (1.0, f32::NAN, 900)]
    {
        let mut cache = vec![bf16::ZERO; format.elements()];
        for at in 0..1280 {
            let offset = |half| format.element_offset(half, at / 64, 0, at % 64, 0).unwrap();
            cache[offset(Half::Keys)] = bf16::from_f32(if at == token { special } else { others });
            cache[offset(Half::Values)] = bf16::from_f32(if at == token { 3.0 } else { -100.0 });
        }
        let mut output = [bf16::ZERO; 32];
        attention.run(&[bf16::ONE; 32], &cache, Batch::new(&table, &[1280]), &mut output).unwrap();
        assert!(
            if special.is_nan() { output[0].is_nan() } else { output[0].to_f32() == 3.0 },
            "{special}: {}",
            output[0]
        );
    }
}

fn an_infinite_value_reaches_only_the_queries_that_see_it(backend: Backend) {
    let format = format(Bf16).with_layout(Layout::Amx).unwrap();
    let attention = Attention::builder(format, 4, Bf16).window(70).backend(backend).build().unwrap();
    let (mut cache, mut output) = (vec![bf16::ONE; format.elements()], [bf16::ZERO; 4 * 256]);
    // The first query's oldest token, and the last one's own.
    for token in [27, 99] {
        cache[format.element_offset(Half::Values, token / 64, 0, token % 64, 0).unwrap()] = bf16::INFINITY;
    }
    attention
        .run(
            &[bf16::ZERO; 4 * 256],
            &cache,
            Batch::new(&[0, 1], &[100]).with_query_starts(&[0, 4]),
            &mut output,
        )
        .unwrap();
    assert_eq!([0, 1, 2, 3].map(|token| output[256 * token].is_finite()), [false, true, true, false]);
}

fn format(dtype: DType) -> Format {
    Format::fused(dtype, SHAPE, Order::HeadMajor).unwrap()
}

fn builder() -> AttentionBuilder {
    Attention::builder(format(Bf16), 4, Bf16)
}

fn options_without_a_meaning_are_refused() {
    let of_shape = |shape| Attention::builder(Format::fused(Bf16, shape, Order::HeadMajor).unwrap(), 4, Bf16);
    let scaled = Cast::Dequantize { key_scale: 2.0, value_scale: 2.0 };
    let fp8 = || Attention::builder(format(F8E4M3), 4, Bf16);
    for (builder, cause) in [
        (
            Attention::builder(format(Bf16), 3, Bf16),
            "query heads is 3: it must be a positive multiple of the cache's 2",
        ),
        (Attention::builder(format(Bf16), 0, Bf16), "query heads is 0"),
        (Attention::builder(format(Bf16), usize::MAX - 1, Bf16), "overflows"),
        (Attention::builder(format(Bits16), 4, Bf16), "the cache's type is bits16"),
        (Attention::builder(format(Bf16), 4, F8E4M3), "the query's type is fp8-e4m3"),
        (builder().output(Bits16), "the output's type is bits16"),
        (of_shape(Shape::latent(1, 64, 512)), "latent"),
        (of_shape(Shape { value_dim: 513, ..SHAPE }), "value_dim is 513: attention takes at most 512"),
        (builder().scale(f32::NAN), "the scale is NaN"),
        (builder().scale(1e37), "it must be from -1e30 to 1e30"),
        (builder().window(0), "the window is 0"),
        (builder().soft_cap(0.0), "the soft cap is 0"),
        (builder().sinks([0.0; 2]), "the number of sinks is 2"),
        (builder().sinks([f32::INFINITY; 4]), "a sink is inf"),
        (builder().cast(scaled), "the cache's type is bf16: only a cache of 8 bits takes a cast"),
        (fp8(), "the cache's type is fp8-e4m3: give its scales"),
        (fp8().cast(Cast::Quantize { key_scale: 2.0, value_scale: 2.0 }), "ask for a dequantising cast"),
        (fp8().cast_by_head([scaled; 4]), "scales for 4 heads"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

fn bad_calls_are_refused_before_any_write() {
    let attention = builder().build().unwrap();
    let (cache, query) = (vec![bf16::ONE; format(Bf16).elements()], vec![bf16::ONE; 2 * 256]);
    let mut output = vec![bf16::ZERO; 2 * 256];
    let good = Batch::new(&[0, 1, 2, 3], &[100, 100]);
    let mut refused = |query: Buffer, cache: &[bf16], batch, len: usize, kind, cause: &str| {
        let error = attention.run(query, cache, batch, &mut output[..len]).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{:?}: {error}", error.kind());
        assert!(output.iter().all(|&value| value == bf16::ZERO));
    };
    for (batch, kind, cause) in [
        (
            Batch::new(&[0, 1, 2, 4], &[100, 100]),
            ErrorKind::OutOfRange,
            "entry 1 of request 1's table is block 4",
        ),
        (Batch::new(&[0, 1, -1, 3], &[100, 100]), ErrorKind::OutOfRange, "is block -1"),
        (Batch::new(&[0, 1, 2], &[100, 1]), ErrorKind::Request, "3 entries of block tables are not 2 rows"),
        (
            Batch::new(&[0, 1, 2, 3], &[100, 129]),
            ErrorKind::Request,
            "length of 129, but its table has 2 blocks of 64",
        ),
        (Batch::new(&[0, 1, 2, 3], &[100, i64::MAX]), ErrorKind::Request, "its table has 2 blocks"),
        (
            Batch::new(&[0, 1, 2, 3], &[100, 0]),
            ErrorKind::Request,
            "length of 0, which must include its 1 query",
        ),
        (Batch::new(&[0, 1, 2, 3], &[100, -5]), ErrorKind::Request, "length of -5"),
        (good.with_query_starts(&[0, 1]), ErrorKind::Request, "2 query starts for 2 requests"),
        (good.with_query_starts(&[0, 2, 1]), ErrorKind::Request, "query start 2 is 1"),
        (good.with_query_starts(&[-1, 0, 1]), ErrorKind::Request, "query start 0 is -1"),
        (good.with_query_starts(&[0, 1, 3]), ErrorKind::Buffer, "the query has 512 elements"),
        (Batch::new(&[0, 1], &[100]), ErrorKind::Buffer, "the batch's 1 query token(s) take 256"),
    ] {
        refused((&query).into(), &cache, batch, 512, kind, cause);
    }
    refused((&query).into(), &cache, good, 511, ErrorKind::Buffer, "the output has 511 elements");
    refused((&query).into(), &cache[1..], good, 512, ErrorKind::Buffer, "the cache has");
    refused((&[0f32; 512]).into(), &cache, good, 512, ErrorKind::Buffer, "the query is a slice of f32");
    refused((&query, &query).into(), &cache, good, 512, ErrorKind::Buffer, "takes 1 buffer");

    let both = std::ptr::slice_from_raw_parts_mut(output.as_mut_ptr().cast::<u8>(), 1024);
    // SAFETY: the memory is the output's, and a refused call neither reads nor writes it.
    let (aliased, written) = unsafe { (Buffer::from_raw(both, None), BufferMut::from_raw(both, None)) };
    assert_eq!(
        attention.run(aliased, &cache, good, written).unwrap_err().to_string(),
        "the output overlaps the query"
    );
    let colliding = builder().strides([256, 64], [256, 63]).build().unwrap();
    assert!(
        colliding
            .run(&query, &cache, good, &mut output)
            .unwrap_err()
            .to_string()
            .contains("overlapping strides")
    );

    let (plan, mut other) = (Plan::pack(format(Bf16), Layout::Amx).unwrap(), cache.clone());
    let mut job = attention.job(&query, &cache, good, &mut output).unwrap();
    assert!(job.add_in_place(&plan, &mut other).unwrap_err().to_string().contains("takes no layers"));
    job.run();
    assert!(output.iter().all(|&value| value == bf16::ONE));
}

fn threads_change_no_bit() {
    let shape = Shape { blocks: 150, heads: 1, ..SHAPE };
    let format = Format::fused(Bf16, shape, Order::HeadMajor).unwrap().with_layout(Layout::Amx).unwrap();
    let numbers = |len| Vec::from_iter((0..len).map(|at| bf16::from_f32((at as f32).sin())));
    let (cache, query, table) = (numbers(format.elements()), numbers(4 * 64), Vec::from_iter(0..150));
    let attention = Attention::builder(format, 4, Bf16).output(F32).build().unwrap();
    let mut outputs = [[0f32; 256]; 3];
    let [alone, pooled, split] = outputs
        .each_mut()
        .map(|output| attention.job(&query, &cache, Batch::new(&table, &[9000]), output).unwrap());
    alone.run();
    pooled.run_on_threads(2);
    let pieces = split.split(16);
    assert_eq!(pieces.len(), 16, "one request of one head is shared out");
    std::thread::scope(|scope| pieces.into_iter().for_each(|piece| drop(scope.spawn(|| piece.run()))));
    assert!(outputs[0] == outputs[1] && outputs[0] == outputs[2] && outputs[0] != [0.0; 256]);
}

//! Every error: what causes it, what its message names, and that nothing was written.

use std::collections::{BTreeSet, HashSet};
use std::{ptr, slice};

use kvpack::DType::{Bf16, Bits16, F8E4M3, F8E5M2, F16, F32, I8};
use kvpack::offload::DryRun;
use kvpack::{
    Attention, Backend, Batch, Buffer, BufferMut, Cast, Error, ErrorKind, Format, Half, Job, Layout, Order,
    Plan, Rotary, Shape, Strides, half, heads_of_rank,
};
use kvpack_model::{Cache, Case, Form, List, Outcome, Target};

use crate::allocations::with_heap_limit;
use crate::{Tests, named};

pub const TESTS: Tests<fn()> =
    named![every_error_names_its_cause, errors_have_kinds, a_refused_layer_leaves_the_job_as_it_was];

const SHAPE: Shape = Shape { blocks: 4, heads: 2, block_size: 16, key_dim: 16, value_dim: 16 };
const ROWS: Strides = Strides { offset: 0, block: 1024, head: 512, token: 32 };

/// An error, the variant that it must be, and words that its message must have.
type Row = (Error, &'static str, &'static str);

fn every_error_names_its_cause() {
    let rows = [settings(), formats(), plans(), in_place(), requests(), buffers(), attention()].concat();
    for (error, variant, words) in &rows {
        assert!(format!("{error:?}").split(' ').next() == Some(variant), "{error:?} is not {variant}");
        assert!(error.to_string().contains(words), "{error:?} says \"{error}\", without \"{words}\"");
    }

    // The enum is non-exhaustive, so no `match` here could notice a new variant.
    let source = include_str!("../../src/error.rs");
    let variants =
        source.lines().filter_map(|line| line.strip_prefix("    ")?.split_once(" {")).map(|(name, _)| name);
    let variants: BTreeSet<_> = variants.filter(|name| name.starts_with(char::is_uppercase)).collect();
    assert_eq!(rows.iter().map(|row| row.1).collect::<BTreeSet<_>>(), variants);
}

fn errors_have_kinds() {
    let kinds = |rows: Vec<Row>| HashSet::from_iter(rows.iter().map(|row| row.0.kind()));
    assert_eq!(kinds(settings()), [ErrorKind::Argument, ErrorKind::Backend].into());
    assert_eq!(kinds(in_place()), [ErrorKind::Plan].into());
    assert_eq!(kinds(requests()), HashSet::from([ErrorKind::Request, ErrorKind::OutOfRange]));
    assert_eq!(kinds(buffers()), [ErrorKind::Buffer, ErrorKind::Memory].into());
    assert_eq!(refusal(|case| case.source.shape.heads = 4).kind(), ErrorKind::Plan);
    assert_eq!(refusal(|case| case.source.shape.key_dim = 32).kind(), ErrorKind::Plan);
    assert_eq!(refusal(|case| case.heads = Some((1..3, 0))).kind(), ErrorKind::HeadRange);
    assert_eq!(refusal(|case| case.source.dtype = F16).kind(), ErrorKind::Cast);
    assert_eq!(refusal(|case| case.source.shape.blocks = 0).kind(), ErrorKind::Format);
}

fn format() -> Format {
    Format::fused(Bf16, SHAPE, Order::HeadMajor).unwrap()
}

/// The error of a valid packing call after `change`. The model checks that every buffer is unchanged.
#[track_caller]
fn refusal(change: impl FnOnce(&mut Case)) -> Error {
    let plain = Cache::fused(Bf16, SHAPE);
    let mut case = Case::new(plain, plain.with_layout(Layout::Amx), Target::Blocks(vec![1, 3]));
    change(&mut case);
    match case.outcome(&[Backend::Portable, Backend::Scalar]) {
        Ok(Outcome::Refused(error)) => error,
        other => panic!("{other:?} from {case:#?}"),
    }
}

fn settings() -> Vec<Row> {
    let foreign = if cfg!(target_arch = "aarch64") { Backend::Avx2 } else { Backend::Neon };
    let forced = Plan::builder(format(), format()).backend(foreign).build();
    let (plan, mut dry_run) = (Plan::pack(format(), Layout::Vec).unwrap(), DryRun::new(&[0]));
    let mut add =
        |at: usize| dry_run.add(&plan, None, slice::from_ref(&(at << 16..(at + 1) << 16))).map(drop);
    (0..4096).try_for_each(&mut add).unwrap();
    vec![
        (add(4096).unwrap_err(), "TooManyLayers", "at most 4096 layers"),
        ("amx2".parse::<Layout>().unwrap_err(), "UnknownName", "\"amx2\": expected one of plain, vec"),
        (forced.unwrap_err(), "BackendUnavailable", foreign.name()),
        (heads_of_rank(8, 3, 1).unwrap_err(), "InvalidRank", "rank 1 of 3 on 8 heads"),
    ]
}

/// `attention.rs` has more causes of each, and shows that nothing is written.
fn attention() -> Vec<Row> {
    let attention = Attention::builder(format(), 2, Bf16).build().unwrap();
    let (cache, mut rows) = (vec![0u16; format().elements()], [0u16; 32]);
    let refusal = |batch| attention.run(&[0u16; 32], &cache, batch, &mut [0u16; 32]).unwrap_err();
    let both = ptr::slice_from_raw_parts_mut(rows.as_mut_ptr().cast::<u8>(), 64);
    // SAFETY: the memory is that of `rows`, and a refused call neither reads nor writes it.
    let (query, output) = unsafe { (Buffer::from_raw(both, None), BufferMut::from_raw(both, None)) };
    vec![
        (Attention::builder(format(), 3, Bf16).build().unwrap_err(), "InvalidAttention", "query heads is 3"),
        (refusal(Batch::new(&[0], &[17])), "InvalidBatch", "length of 17"),
        (refusal(Batch::new(&[4], &[16])), "TableEntryOutOfRange", "is block 4"),
        (refusal(Batch::new(&[0, 1], &[1, 1])), "QueryLength", "2 query token(s) take 64"),
        (
            attention.run(query, &cache, Batch::new(&[0], &[1]), output).unwrap_err(),
            "OverlappingOutput",
            "the query",
        ),
    ]
}

fn formats() -> Vec<Row> {
    let shaped = |shape| refusal(|case| case.destination.shape = shape);
    let strided = |keys: Strides, offset| {
        refusal(|case| case.destination.form = Form::Strided([keys, Strides { offset, ..keys }]))
    };
    let latent = Shape::latent(4, 16, 576);
    // Each value is one element further from its key than the last, and none ever reaches the next key.
    let drifting = |offset, block| Strides { offset, block, head: 0, token: 0 };
    let rows = Shape { blocks: 1 << 23, heads: 1, block_size: 1, key_dim: 1, value_dim: 1 };
    let intricate = Format::strided(Bf16, rows, drifting(0, 1 << 24), drifting(1, (1 << 24) + 1));
    vec![
        (shaped(Shape { blocks: 0, ..SHAPE }), "EmptyDimension", "blocks is 0"),
        (shaped(Shape { heads: 0, ..SHAPE }), "EmptyDimension", "heads is 0"),
        (shaped(Shape { block_size: 0, ..SHAPE }), "EmptyDimension", "block_size is 0"),
        (shaped(Shape { key_dim: 0, ..SHAPE }), "EmptyDimension", "key_dim is 0"),
        (shaped(Shape { blocks: usize::MAX / 2, ..SHAPE }), "Overflow", "blocks x heads"),
        (shaped(Shape { value_dim: usize::MAX, ..SHAPE }), "Overflow", "key_dim + value_dim"),
        (shaped(Shape { blocks: usize::MAX / 2048, ..SHAPE }), "Overflow", "size of the cache"),
        (strided(Strides { block: usize::MAX / 2, ..ROWS }, 16), "Overflow", "strides"),
        (strided(ROWS, usize::MAX), "Overflow", "strides"),
        (strided(Strides { token: 15, ..ROWS }, 16), "OverlappingStrides", "token stride is 15"),
        (strided(Strides { head: 0, ..ROWS }, 16), "OverlappingStrides", "head stride is 0"),
        (strided(Strides { block: 1000, ..ROWS }, 16), "OverlappingStrides", "block stride is 1000"),
        (strided(ROWS, 15), "OverlappingHalves", "values at offset 15"),
        (intricate.unwrap_err(), "IntricateStrides", "4194304 comparisons"),
        (strided(ROWS, 17), "OverlappingHalves", "values at offset 17"),
        (strided(Strides { token: 40, head: 640, block: 1280, ..ROWS }, 16), "TileNotDense", "stride of 40"),
        (shaped(latent), "LatentCache", "packed"),
        (Format::split(Bf16, latent, Order::HeadMajor).unwrap_err(), "LatentCache", "split"),
        (Format::paired(Bf16, latent, Order::HeadMajor).unwrap_err(), "LatentCache", "split"),
        (Format::separate(Bf16, latent, Order::HeadMajor).unwrap_err(), "LatentCache", "split"),
        (refusal(|case| case.destination.dtype = F32), "LayoutElement", "amx layout cannot hold f32"),
        (refusal(|case| case.destination.layout = Layout::AmxFp8), "LayoutElement", "cannot hold bf16"),
        (
            shaped(Shape { block_size: 24, ..SHAPE }),
            "LayoutShape",
            "block_size to be a multiple of 16, not 24",
        ),
        (shaped(Shape { key_dim: 7, ..SHAPE }), "LayoutShape", "key_dim to be a multiple of 2, not 7"),
        (shaped(Shape { value_dim: 8, ..SHAPE }), "LayoutShape", "value_dim to be a multiple of 16, not 8"),
    ]
}

fn plans() -> Vec<Row> {
    let packed = format().with_layout(Layout::Vec).unwrap();
    let heads = |range, first| refusal(|case| case.heads = Some((range, first)));
    let cast = |from, to, cast| {
        refusal(|case| (case.source.dtype, case.destination.dtype, case.cast) = (from, to, cast))
    };
    let scales = |key_scale, value_scale| Some(Cast::Quantize { key_scale, value_scale });
    let rotary = |shape, channels| {
        let cache = Cache::fused(Bf16, shape);
        refusal(|case| {
            (case.source, case.destination, case.rotary) = (cache, cache, Some((Rotary::ToHalves, channels)))
        })
    };
    vec![
        (Plan::pack(format(), Layout::Plain).unwrap_err(), "NotPlainAndPacked", "the plain layout"),
        (Plan::unpack(packed, Layout::Amx).unwrap_err(), "NotPlainAndPacked", "a vec format"),
        (
            refusal(|case| case.source.shape.key_dim = 32),
            "ShapeMismatch",
            "source has 32 and the destination 16",
        ),
        (refusal(|case| case.source.shape.value_dim = 32), "ShapeMismatch", "value_dim"),
        (refusal(|case| case.source.shape.value_dim = 0), "EmptyDimension", "value_dim is 0"),
        (Layout::read_by_vllm(F8E4M3, F8E4M3, SHAPE).unwrap_err(), "InvalidModelType", "fp8-e4m3"),
        (refusal(|case| case.source.shape.heads = 4), "HeadCountMismatch", "head range"),
        (heads(1..3, 0), "HeadsOutOfRange", "heads 1..3 are not a non-empty range within the source's 2"),
        (heads(0..2, 1), "HeadsOutOfRange", "destination's 2"),
        (heads(1..1, 0), "HeadsOutOfRange", "1..1"),
        (heads(0..1, usize::MAX), "HeadsOutOfRange", "destination"),
        (cast(F16, Bf16, None), "InvalidCast", "f16 to bf16"),
        (cast(Bf16, F8E4M3, None), "InvalidCast", "quantising"),
        (cast(Bf16, F8E4M3, Some(Cast::Round)), "InvalidCast", "quantising"),
        (cast(F16, Bf16, scales(1.0, 1.0)), "InvalidCast", "rounding cast, which can lose precision"),
        (cast(Bf16, Bf16, scales(1.0, 1.0)), "InvalidCast", "only when quantising"),
        (cast(I8, Bf16, None), "InvalidCast", "dequantising"),
        (
            cast(I8, I8, Some(Cast::Rescale { key_scale: -1.0, value_scale: 1.0 })),
            "InvalidScale",
            "key scale is -1",
        ),
        (cast(F8E4M3, Bf16, None), "InvalidCast", "dequantising"),
        (cast(F8E4M3, Bf16, scales(1.0, 1.0)), "InvalidCast", "dequantising"),
        (
            cast(F8E4M3, F8E5M2, scales(2.0, 2.0)),
            "InvalidCast",
            "rescaling cast or a rounding cast. Both can lose",
        ),
        (
            cast(F8E4M3, Bf16, Some(Cast::Dequantize { key_scale: 1.0, value_scale: 0.0 })),
            "InvalidScale",
            "value scale is 0",
        ),
        (
            refusal(|case| case.head_casts = vec![Cast::Round; 3]),
            "CastCount",
            "3 heads, but the source has 2",
        ),
        (rotary(SHAPE, Some(7)), "InvalidRotary", "7 rotary channels of a key of 16: they turn in pairs"),
        (rotary(SHAPE, Some(0)), "InvalidRotary", "at least 2"),
        (rotary(SHAPE, Some(18)), "InvalidRotary", "too few"),
        (rotary(Shape { key_dim: 15, ..SHAPE }, None), "InvalidRotary", "even"),
        (rotary(Shape { key_dim: 1026, ..SHAPE }, None), "InvalidRotary", "at most 1024"),
        (rotary(Shape::latent(4, 16, 576), Some(64)), "InvalidRotary", "latent"),
        (cast(Bf16, Bits16, Some(Cast::Round)), "InvalidCast", "raw bits"),
        (cast(Bf16, F8E4M3, scales(0.0, 1.0)), "InvalidScale", "key scale is 0"),
        (cast(Bf16, F8E4M3, scales(1.0, -2.0)), "InvalidScale", "value scale is -2"),
        (cast(Bf16, F8E4M3, scales(f32::NAN, 1.0)), "InvalidScale", "NaN"),
        (cast(Bf16, F8E4M3, scales(1.0, f32::INFINITY)), "InvalidScale", "inf"),
    ]
}

fn in_place() -> Vec<Row> {
    let row = |change: fn(&mut Case), words| {
        let error = refusal(|case| {
            case.in_place = true;
            change(case);
        });
        (error, "NotInPlace", words)
    };
    // The first tile has the same bytes in both, but the others do not, since keys and values step apart.
    let woven = |heads, strides: [[(usize, usize, usize); 2]; 2]| {
        let shape = Shape { blocks: 1, heads, block_size: 2, key_dim: 1, value_dim: 1 };
        let [source, destination] = strides.map(|halves| Cache {
            form: Form::Strided(halves.map(|(offset, head, token)| Strides {
                offset,
                block: 0,
                head,
                token,
            })),
            ..Cache::fused(Bits16, shape)
        });
        let whole = Case { in_place: true, ..Case::new(source, destination, Target::Blocks(vec![0])) };
        (refusal(|case| *case = whole), "NotInPlace", "same gapless bytes")
    };
    vec![
        woven(2, [[(1, 100, 2), (0, 200, 2)], [(1, 100, 1), (0, 200, 3)]]),
        woven(3, [[(0, 4, 2), (1, 8, 2)], [(0, 4, 3), (1, 8, 1)]]),
        row(|case| (case.source.dtype, case.cast) = (F32, Some(Cast::Round)), "differ in size"),
        row(|case| case.source.form = Form::Separate(Order::HeadMajor), "one buffer"),
        row(|case| case.source.form = Form::Split(Order::HeadMajor), "same gapless bytes"),
        row(|case| case.source.shape.blocks = 5, "numbers of tokens"),
        row(|case| case.heads = Some((0..1, 1)), "heads would change"),
        row(
            |case| (case.source.form, case.heads) = (Form::Fused(Order::TokenMajor), Some((0..1, 0))),
            "overwrite",
        ),
        row(|case| (case.source.shape.block_size, case.destination.shape.blocks) = (12, 3), "not a multiple"),
        row(
            |case| {
                (case.source.form, case.target) =
                    (Form::Fused(Order::TokenMajor), Target::Mapped(vec![0], vec![1]))
            },
            "each tile has the same bytes",
        ),
        row(|case| case.target = Target::Slots(vec![0]), "must list its source's slots"),
        row(|case| case.target = Target::Between(List::Slots(vec![1]), List::Slots(vec![0])), "two orders"),
        row(
            |case| {
                (case.destination, case.cast) = (Cache { dtype: F16, ..case.source }, Some(Cast::Round));
                case.target = Target::Between(List::Slots(vec![0]), List::Slots(vec![1]));
            },
            "two types",
        ),
        row(
            |case| {
                (case.destination, case.rotary) = (case.source, Some((Rotary::ToInterleaved, None)));
                case.target = Target::Between(List::Slots(vec![0]), List::Slots(vec![1]));
            },
            "rotary order",
        ),
    ]
}

/// The fault comes last in each list, after entries that a hasty run would already have written.
fn requests() -> Vec<Row> {
    let mapped = |from: &[usize], to: &[usize], tokens| {
        refusal(|case| (case.target, case.tokens) = (Target::Mapped(from.to_vec(), to.to_vec()), tokens))
    };
    let in_place = |ids: &[usize], tokens| {
        refusal(|case| {
            (case.in_place, case.target, case.tokens) = (true, Target::Blocks(ids.to_vec()), tokens)
        })
    };
    let slots = |slots, tokens| refusal(|case| (case.target, case.tokens) = (Target::Slots(slots), tokens));
    let between = |from, to| refusal(|case| case.target = Target::Between(from, to));
    let with_nulls = |null_blocks| {
        let target = Target::Between(List::Blocks(vec![1]), List::Slots(vec![0, 1, 16, 17]));
        refusal(|case| (case.target, case.null_blocks) = (target, null_blocks))
    };
    let appended = |slots: std::ops::Range<i64>, tokens| {
        let target = Target::Between(List::Slots(slots.collect()), List::Blocks(vec![1, 2]));
        refusal(|case| (case.target, case.tokens) = (target, Some(tokens)))
    };
    vec![
        (with_nulls([None, Some(0)]), "NullBlockWithSlots", "the destination lists no blocks"),
        (with_nulls([Some(3), Some(0)]), "NullBlockWithSlots", "the destination lists no blocks"),
        (with_nulls([Some(0); 2]), "AmbiguousNullBlock", "the destination lists a slot of block 0"),
        (appended(-3..2, 2), "TokensWithSkippedSlots", "2 tokens is ambiguous"),
        (appended(-1..3, 3), "TokensWithSkippedSlots", "4 source slots"),
        (appended(-3..0, 0), "TokensWithSkippedSlots", "leave the count out"),
        (mapped(&[0, 4], &[0, 1], None), "BlockOutOfRange", "block 4 is out of range: the source has 4"),
        (mapped(&[0, 1], &[0, 4], None), "BlockOutOfRange", "the destination has 4"),
        (in_place(&[0, 1, isize::MAX as usize], None), "BlockOutOfRange", "the cache has 4"),
        (in_place(&[0, 1, usize::MAX], None), "BlockOutOfRange", "block -1 is out of range: it is negative"),
        (in_place(&[0, 1, usize::MAX], Some(33)), "BlockOutOfRange", "the cache has live tokens there"),
        (mapped(&[0, usize::MAX], &[0, 1], Some(17)), "BlockOutOfRange", "the source has live tokens"),
        (
            refusal(|case| (case.target, case.null_blocks) = (Target::Slots(vec![0]), [Some(0); 2])),
            "NullBlockWithSlots",
            "negative",
        ),
        (mapped(&[0, 1, 2], &[3, 0, 3], None), "DuplicateDestination", "block 3"),
        (
            mapped(&[0, 1], &[0], None),
            "BlockCountMismatch",
            "2 source blocks fill 2 destination blocks, but 1",
        ),
        (mapped(&[0], &[0, 1], Some(17)), "TooManyTokens", "17 tokens do not fit the source"),
        (mapped(&[0, 1], &[0], Some(17)), "TooManyTokens", "the destination, whose blocks hold 16"),
        (in_place(&[0, 1], Some(33)), "TooManyTokens", "the cache, whose blocks hold 32"),
        (in_place(&[0, 0, 1], Some(25)), "AmbiguousTokens", "block 1: block 0 is listed twice"),
        (
            refusal(|case| (case.target, case.source.shape.block_size) = (Target::Blocks(vec![2]), 8)),
            "UnmappedBlocks",
            "differ (8 and 16)",
        ),
        (
            refusal(|case| {
                (case.source.shape.block_size, case.null_blocks) = (32, [Some(0); 2]);
                case.target = Target::Mapped(vec![0], vec![0, 3]);
            }),
            "AmbiguousNullBlock",
            "the source lists only block 0",
        ),
        (slots(vec![0; 65], None), "TooManyTokens", "65 tokens"),
        (slots(vec![0, -1, 64], None), "SlotOutOfRange", "slot 64 of token 2"),
        (slots(vec![0], Some(1)), "TokensWithSlots", "1 given"),
        (
            between(List::Slots(vec![0, 64]), List::Blocks(vec![0])),
            "SlotOutOfRange",
            "the source has 64 slots",
        ),
        (
            between(List::Slots(vec![0; 17]), List::Blocks(vec![0])),
            "BlockCountMismatch",
            "17 source slots fill 2",
        ),
        (between(List::Slots(vec![0; 32]), List::Blocks(vec![1, 1])), "DuplicateDestination", "block 1"),
        (between(List::Slots(vec![0, 1]), List::Slots(vec![0])), "SlotCountMismatch", "2 source slots but 1"),
        (
            between(List::Blocks(vec![0]), List::Slots(vec![0; 17])),
            "TooManyTokens",
            "17 tokens do not fit the source",
        ),
        (format().tile_offset(Half::Keys, 4, 0).unwrap_err(), "IndexOutOfRange", "block 4 is out of range"),
        (
            format().element_offset(Half::Values, 0, 0, 0, 16).unwrap_err(),
            "IndexOutOfRange",
            "value channel 16",
        ),
    ]
}

fn buffers() -> Vec<Row> {
    let plan = Plan::pack(format(), Layout::Amx).unwrap();
    let len = format().elements();
    let original: Vec<_> = (0..2 * len as u16).collect();
    let mut memory = original.clone();

    let mistyped = plan.run_in_place(bytemuck::cast_slice_mut::<_, half::f16>(&mut memory), &[0]);
    let pair = plan.run_in_place(memory.split_at_mut(len), &[0]);
    let start = memory.as_mut_ptr().cast::<u8>();
    let bytes = |offset| ptr::slice_from_raw_parts_mut(start.wrapping_add(offset), 2 * len);
    let separate = Plan::pack(Format::separate(Bf16, SHAPE, Order::HeadMajor).unwrap(), Layout::Amx).unwrap();
    // SAFETY: every range is within `memory`, which nothing else uses meanwhile. Overlap is kvpack's to find.
    let [misaligned, source_in_destination, keys_in_values, layer_in_layer] = unsafe {
        let at = |offset| BufferMut::from_raw(bytes(offset), None);
        let mut job = Job::new(&[0]);
        [
            plan.run_in_place(at(1), &[0]),
            plan.run(Buffer::from_raw(bytes(0), None), at(2 * len - 2), &[0]),
            separate.run_in_place(BufferMut::from_raw(bytes(0), Some(bytes(2))), &[0]),
            job.add_in_place(&plan, at(0)).and_then(|()| job.add_in_place(&plan, at(2))),
        ]
    };
    let starved = with_heap_limit(1000, || plan.run_in_place(&mut memory, &[0]));
    let hundred = Format::fused(Bf16, Shape::unpaged(100, 2, 16), Order::HeadMajor).unwrap();
    let longer = Plan::pack(hundred, Layout::Vec).unwrap().run_in_place(&mut memory[..120 * 64], &[0]);
    assert!(memory == original);
    vec![
        (starved.unwrap_err(), "OutOfMemory", "1024 bytes for scratch"),
        (mistyped.unwrap_err(), "ElementMismatch", "f16, but its format holds bf16"),
        (pair.unwrap_err(), "BufferCount", "takes 1 buffer(s), but 2"),
        (
            refusal(|case| case.shortfalls = [1, 0]),
            "BufferTooShort",
            "source has 4095 elements, but its format needs 4096",
        ),
        (refusal(|case| case.shortfalls = [0, 1]), "BufferTooShort", "destination has 4095"),
        (longer.unwrap_err(), "BufferTooLong", "cache has 7680 elements, but its format has 6400"),
        (misaligned.unwrap_err(), "Misaligned", "2-byte"),
        (source_in_destination.unwrap_err(), "OverlappingBuffers", "layer 0"),
        (keys_in_values.unwrap_err(), "OverlappingBuffers", "layer 0"),
        (layer_in_layer.unwrap_err(), "OverlappingBuffers", "layer 1 overlaps a buffer of layer 0"),
    ]
}

fn a_refused_layer_leaves_the_job_as_it_was() {
    let plan = Plan::pack(format(), Layout::Amx).unwrap();
    let fewer_blocks = Format::fused(Bf16, Shape { blocks: 3, ..SHAPE }, Order::HeadMajor).unwrap();
    let fewer_blocks = Plan::pack(fewer_blocks, Layout::Amx).unwrap();
    let plain: Vec<_> = (0..format().elements() as u16).collect();
    let [mut packed, mut first, mut short, mut small, mut last] = [(); 5].map(|()| plain.clone());
    plan.run_in_place(&mut packed, &[0, 3]).unwrap();

    let mut job = Job::new(&[0, 3]);
    job.add_in_place(&plan, &mut first).unwrap();
    assert!(matches!(job.add_in_place(&plan, &mut short[1..]), Err(Error::BufferTooShort { .. })));
    assert!(matches!(job.add_in_place(&fewer_blocks, &mut small), Err(Error::BlockOutOfRange { .. })));
    job.add_in_place(&plan, &mut last).unwrap();
    job.run();
    assert!(packed != plain && [first, last] == [packed.clone(), packed]);
    assert!(short == plain && small == plain);
}

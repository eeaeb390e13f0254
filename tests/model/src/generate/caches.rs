//! Valid shapes, forms and layouts.

use kvpack::{DType, Layout, Order, Shape, Strides};

use crate::cache::{KEYS, VALUES};
use crate::choices::Choices;
use crate::{Cache, Form};

/// Keeps a case cheap under emulation. Only a cache of one tile may be larger.
const ELEMENT_BUDGET: usize = 1 << 17;

const BLOCK_SIZES: &[usize] = &[64, 64, 32, 32, 128, 256, 16];
const HEAD_SIZES: &[usize] = &[64, 64, 128, 128, 32, 32, 48, 80, 96, 112, 160, 192, 224, 256, 512];
const ORDERS: &[Order] = &[Order::HeadMajor, Order::TokenMajor];
const PADDINGS: &[usize] = &[0, 0, 1, 7, 32, 64, 2048];
const SMALL_PADDINGS: &[usize] = &[0, 0, 1, 7, 32];

pub(super) fn shape(choices: &mut Choices) -> Shape {
    let (block_size, key_dim, value_dim) = match choices.within(0..=9) {
        0..=3 => {
            let dim = choices.pick(HEAD_SIZES);
            (choices.pick(BLOCK_SIZES), dim, dim)
        }
        4 => (choices.pick(BLOCK_SIZES), choices.pick(HEAD_SIZES), choices.pick(HEAD_SIZES)),
        // The smallest steps that some panels divide, which leave vectors partly filled.
        5 => (16 * choices.within(1..=5), 2 * choices.within(1..=40), 16 * choices.within(1..=5)),
        6 => (8 * choices.within(1..=9), 4 * choices.within(1..=20), 8 * choices.within(1..=9)),
        7 => (choices.within(1..=70), choices.within(1..=70), choices.within(1..=70)),
        8 => (choices.within(1..=4), choices.within(1..=4), choices.within(1..=4)),
        _ => (choices.pick(&[16, 64, 1, 5]), choices.pick(&[576, 64, 9]), 0),
    };
    let tiles = (ELEMENT_BUDGET / (block_size * (key_dim + value_dim))).max(1);
    let most_heads = if value_dim == 0 { 1 } else { choices.pick(&[4, 4, 4, 20]) };
    let heads = choices.within(1..=tiles.min(most_heads));
    let most_blocks = choices.pick(&[4, 4, 4, 40]);
    let blocks = choices.within(1..=(tiles / heads).min(most_blocks));
    Shape { blocks, heads, block_size, key_dim, value_dim }
}

/// About as many tokens, in blocks of another size or in one unpaged run.
pub(super) fn resized(choices: &mut Choices, shape: Shape) -> Shape {
    let tokens = shape.blocks * shape.block_size;
    let block_size = match choices.within(0..=5) {
        0 => shape.block_size,
        1 | 2 => choices.pick(BLOCK_SIZES),
        3 => choices.within(1..=70),
        // Long enough to be written in chunks, with whole panels.
        4 => tokens.max(257).next_multiple_of(16),
        _ => tokens + choices.within(0..=3),
    };
    Shape { blocks: tokens.div_ceil(block_size) + choices.within(0..=1), block_size, ..shape }
}

/// A cache of any form, which is plain `plain_weight` times for every three that it is packed.
pub(super) fn any(choices: &mut Choices, dtype: DType, shape: Shape, plain_weight: usize) -> Cache {
    let order = choices.pick(ORDERS);
    let mut cache = Cache { dtype, shape, form: named_form(choices, shape, order), layout: Layout::Plain };
    cache.form = match choices.within(0..=7) {
        0..=2 => cache.form,
        3 | 4 => padded(choices, &cache),
        5 => scattered(choices, &cache),
        _ => independent(choices, &cache),
    };
    if has_dense_tiles(&cache) { cache.with_layout(layout(choices, cache, plain_weight)) } else { cache }
}

pub(super) fn layout(choices: &mut Choices, cache: Cache, plain_weight: usize) -> Layout {
    let fitting: Vec<_> =
        Layout::ALL[1..].iter().copied().filter(|&layout| cache.with_layout(layout).layout_fits()).collect();
    let plain = choices.within(1..=plain_weight + 3) <= plain_weight;
    if plain || fitting.is_empty() { Layout::Plain } else { choices.pick(&fitting) }
}

fn named_form(choices: &mut Choices, shape: Shape, order: Order) -> Form {
    let forms = [Form::Fused, Form::Fused, Form::Split, Form::Paired, Form::Separate];
    if shape.value_dim == 0 { Form::Fused(order) } else { choices.pick(&forms)(order) }
}

/// Two gapless forms in which a block has the same bytes.
pub(super) fn forms_sharing_blocks(choices: &mut Choices, shape: Shape) -> [Form; 2] {
    let group: &[fn(Order) -> Form] = match named_form(choices, shape, Order::HeadMajor) {
        _ if shape.value_dim == 0 => &[Form::Fused],
        Form::Split(_) => &[Form::Split],
        Form::Separate(_) => &[Form::Separate],
        _ => &[Form::Fused, Form::Paired],
    };
    [(); 2].map(|()| choices.pick(group)(choices.pick(ORDERS)))
}

/// Dense tiles with gaps before the cache, between blocks and, if it is head-major, between heads.
fn padded(choices: &mut Choices, cache: &Cache) -> Form {
    let head_major = is_head_major(cache);
    let gaps = if cache.shape.blocks > 16 { SMALL_PADDINGS } else { PADDINGS };
    let (offset, between_blocks) = (choices.pick(PADDINGS), choices.pick(gaps));
    let between_heads = if head_major { choices.pick(gaps) } else { 0 };
    let order = if head_major { [0, 1, 2] } else { [1, 0, 2] };
    let order = if head_major && choices.one_in(4) { [0, 2, 1] } else { order };
    nested(cache, offset, order, [0, between_heads, between_blocks])
}

/// The axes in any order, with gaps anywhere.
fn scattered(choices: &mut Choices, cache: &Cache) -> Form {
    let order = choices.distinct(3, 3).try_into().expect("three axes");
    let gaps = [(); 3].map(|()| choices.pick(SMALL_PADDINGS));
    nested(cache, choices.pick(PADDINGS), order, gaps)
}

/// Keys and values that each have strides of their own.
fn independent(choices: &mut Choices, cache: &Cache) -> Form {
    let order = choices.pick(ORDERS);
    let draws = [(); 2].map(|()| {
        let order = if choices.one_in(4) { choices.pick(ORDERS) } else { order };
        let apart = Cache { form: Form::Separate(order), ..*cache };
        let form = if choices.one_in(4) { scattered(choices, &apart) } else { padded(choices, &apart) };
        Cache { form, ..apart }
    });
    let mut halves = [KEYS, VALUES].map(|half| draws[half].plain_strides()[half]);
    if cache.shape.value_dim == 0 {
        return Form::Strided([halves[KEYS]; 2]);
    } else if choices.one_in(3) {
        return Form::SeparateStrided(halves);
    }
    let first = choices.pick(&[KEYS, VALUES]);
    halves[1 - first].offset += draws[first].buffer_lens()[first];
    Form::Strided(halves)
}

/// Explicit strides that keep the halves as the cache's named form has them. The axes are token, head and
/// block; `order` lists them from the innermost, and `gaps` follow each step of an axis.
fn nested(cache: &Cache, offset: usize, order: [usize; 3], gaps: [usize; 3]) -> Form {
    let Shape { blocks, heads, block_size, key_dim, value_dim } = cache.shape;
    // The strides of rows of `row` elements, and the elements that they span.
    let nest = |row: usize| {
        let (mut strides, mut span) = ([0; 3], row);
        for axis in order {
            strides[axis] = span + gaps[axis];
            span = strides[axis] * [block_size, heads, blocks][axis];
        }
        (Strides { offset, token: strides[0], head: strides[1], block: strides[2] }, span)
    };
    let ((keys, key_span), (values, _)) = (nest(key_dim), nest(value_dim));
    match cache.form {
        Form::Separate(_) => Form::SeparateStrided([keys, values]),
        Form::Paired(_) if order[2] == 2 => {
            let block = keys.block + values.block;
            // Values first, which no named form has.
            Form::Strided([
                Strides { offset: offset + values.block, block, ..keys },
                Strides { block, ..values },
            ])
        }
        Form::Fused(_) => {
            let (keys, _) = nest(key_dim + value_dim);
            Form::Strided([keys, Strides { offset: offset + key_dim, ..keys }])
        }
        _ => Form::Strided([keys, Strides { offset: offset + key_span, ..values }]),
    }
}

fn rows(cache: &Cache) -> [(Strides, usize); 2] {
    let fused = cache.is_fused() || cache.shape.value_dim == 0;
    let row = |half| if fused { cache.channels(KEYS) + cache.channels(VALUES) } else { cache.channels(half) };
    [KEYS, VALUES].map(|half| (cache.plain_strides()[half], row(half)))
}

pub(super) fn is_head_major(cache: &Cache) -> bool {
    rows(cache).iter().all(|(strides, row)| strides.token == *row)
}

pub(super) fn has_dense_tiles(cache: &Cache) -> bool {
    let heads = cache.shape.heads;
    is_head_major(cache)
        || rows(cache).iter().all(|&(strides, row)| (strides.head, strides.token) == (row, heads * row))
}

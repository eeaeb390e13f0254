//! Valid calls of every kind, weighted so that both the tuned shapes and the ragged ones are common.

mod caches;
mod requests;
mod steps;

use kvpack::{Cast, DType, Layout, Order, Rotary, Shape, Stores};

use crate::cache::size;
use crate::choices::Choices;
use crate::{Cache, Case, Form, List, NARROW, Placement, Runner, Target, Values, WIDE};

/// A kind of valid call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Out of place between any two caches, by block lists.
    Blocks,
    /// Out of place between any two caches, by a slot mapping.
    Slots,
    /// Out of place between any two caches, with either side by slots.
    Between,
    /// Tokens move to other blocks or slots of one cache.
    Within,
    /// In place, where only the layout or the element type changes.
    InPlace,
    /// In place, where the order, the form or the block size changes too.
    Regrouped,
}

impl Family {
    /// Every family.
    pub const ALL: &[Self] =
        &[Self::Blocks, Self::Slots, Self::Between, Self::Within, Self::InPlace, Self::Regrouped];
}

/// Jobs are split only into pieces of a few hundred KiB.
const LARGE_BYTES: usize = 1 << 20;
const MOST_LAYERS: usize = 24;
const SCALES: &[f32] = &[1.0, 0.5, 3.0, 0.0213, 417.3, 1e-30, 1e30];

impl Case {
    /// The valid call of `family` that `bytes` stand for.
    pub fn valid(family: Family, bytes: &[u8]) -> Self {
        draw(&mut Choices::new(bytes), family)
    }

    /// The valid call of any family that `bytes` stand for.
    pub fn any_valid(bytes: &[u8]) -> Self {
        draw_any(&mut Choices::new(bytes))
    }

    /// The same call on enough layers to be split, unless it is tiny.
    pub fn enlarged(self) -> Self {
        let shape = self.destination.shape;
        let tokens = match &self.target {
            Target::Blocks(ids) | Target::Mapped(_, ids) | Target::Between(_, List::Blocks(ids)) => {
                ids.len() * shape.block_size
            }
            Target::Slots(slots) | Target::Between(_, List::Slots(slots)) => slots.len(),
        };
        let heads = self.heads.as_ref().map_or(shape.heads, |(heads, _)| heads.len());
        let bytes = tokens * heads * (shape.key_dim + shape.value_dim) * size(self.destination.dtype);
        Self { layers: LARGE_BYTES.div_ceil(bytes.max(1)).min(MOST_LAYERS), ..self }
    }
}

pub(crate) fn draw_any(choices: &mut Choices) -> Case {
    let family = choices.pick(Family::ALL);
    draw(choices, family)
}

fn draw(choices: &mut Choices, family: Family) -> Case {
    // First, so that a fuzzer's short inputs take both paths too.
    let prefetches = choices.one_in(2);
    let mut case = match family {
        Family::Blocks | Family::Slots | Family::Between => out_of_place(choices, family),
        Family::InPlace | Family::Within => in_place(choices, family),
        Family::Regrouped => regrouped(choices),
    };
    let shape = case.source.shape;
    if let Some(cast) = case.cast.filter(|_| choices.one_in(2)) {
        case.head_casts = (0..shape.heads).map(|_| rescaled(choices, cast)).collect();
    }
    let can_rotate = shape.key_dim > 1 && (shape.value_dim > 0 || shape.key_dim.is_multiple_of(2));
    let moves_by_slots = case.in_place && matches!(case.target, Target::Between(..));
    case.rotary = (can_rotate && !moves_by_slots && choices.one_in(5)).then(|| rotary(choices, shape));
    requests::leave_gaps(choices, &mut case);
    let seed = choices.within(0..=255) as u8;
    let pieces = choices.within(0..=5);
    Case {
        stores: choices.pick(&[Stores::Auto, Stores::Cached, Stores::Streaming, Stores::Streaming]),
        prefetches,
        layers: choices.pick(&[1, 1, 1, 1, 2, 3]),
        runner: choices.pick(&[Runner::Plan, Runner::Job, Runner::Pieces(pieces)]),
        placements: [(); 2].map(|()| placement(choices)),
        values: choices.pick(&[Values::AnyBits(seed), Values::AnyBits(seed), Values::Moderate(seed)]),
        ..case
    }
}

fn placement(choices: &mut Choices) -> Placement {
    let elements = choices.within(0..=64);
    choices.pick(&[Placement::AfterStart(0), Placement::AtEnd, Placement::AfterStart(elements)])
}

fn out_of_place(choices: &mut Choices, family: Family) -> Case {
    let (dtypes, cast) = dtypes(choices, false);
    let from = caches::shape(choices);
    let mut to = if choices.one_in(2) { caches::resized(choices, from) } else { from };
    let heads = (from.value_dim > 0 && choices.one_in(3)).then(|| {
        to.heads = choices.within(1..=from.heads + 1);
        let count = choices.within(1..=from.heads.min(to.heads));
        let start = choices.within(0..=from.heads - count);
        (start..start + count, choices.within(0..=to.heads - count))
    });
    let source = caches::any(choices, dtypes[0], from, 3);
    let destination = caches::any(choices, dtypes[1], to, 1);
    let (target, tokens) = match family {
        Family::Slots => (requests::slots(choices, from, to), None),
        Family::Between => requests::between(choices, from, to),
        _ => requests::mapped(choices, from, to),
    };
    Case { heads, cast, tokens, ..Case::new(source, destination, target) }
}

fn in_place(choices: &mut Choices, family: Family) -> Case {
    let (dtypes, cast) = dtypes(choices, true);
    let shape = caches::shape(choices);
    let source = caches::any(choices, dtypes[0], shape, 2);
    // Tokens move only between tiles that have the same bytes, and by slots only as they are.
    let by_slots = family == Family::Within && !choices.one_in(3);
    let layout = match family {
        Family::Within if by_slots || !caches::is_head_major(&source) => source.layout,
        _ if caches::has_dense_tiles(&source) => caches::layout(choices, source, 1),
        _ => Layout::Plain,
    };
    let destination = Cache { dtype: dtypes[usize::from(!by_slots)], layout, ..source };

    // A token-major block is head-major once packed, so its heads cannot move one at a time.
    let tiles_stay =
        caches::is_head_major(&source) || (source.layout == Layout::Plain) == (layout == Layout::Plain);
    let heads = (tiles_stay && choices.one_in(3)).then(|| {
        let start = choices.within(0..=shape.heads - 1);
        (start..choices.within(start + 1..=shape.heads), start)
    });
    let (target, tokens) = match family {
        Family::Within if by_slots => requests::between(choices, shape, shape),
        Family::Within => requests::mapped(choices, shape, shape),
        _ => requests::listed(choices, shape),
    };
    let cast = cast.filter(|_| !by_slots);
    Case { in_place: true, heads, cast, tokens, ..Case::new(source, destination, target) }
}

fn regrouped(choices: &mut Choices) -> Case {
    // The usual hand-off has a fast way of its own, which chance alone would seldom find.
    let is_usual = choices.one_in(3);
    let (dtypes, cast) = if is_usual { ([DType::Bf16; 2], None) } else { dtypes(choices, true) };
    let large = caches::shape(choices);
    let ratios: Vec<_> =
        [1, 2, 3, 4, 8].into_iter().filter(|&n| large.block_size.is_multiple_of(n)).collect();
    let ratio = choices.pick(&ratios);
    let small = Shape { blocks: large.blocks * ratio, block_size: large.block_size / ratio, ..large };
    let (shapes, forms) = match is_usual {
        true => (
            [small, large],
            [choices.pick(&[Order::HeadMajor, Order::TokenMajor]), Order::HeadMajor].map(Form::Fused),
        ),
        false => {
            (choices.pick(&[[small, large], [large, small]]), caches::forms_sharing_blocks(choices, large))
        }
    };
    let [source, destination] = [0, 1].map(|side| {
        let plain =
            Cache { dtype: dtypes[side], shape: shapes[side], form: forms[side], layout: Layout::Plain };
        if is_usual && side == 0 {
            plain
        } else {
            plain.with_layout(caches::layout(choices, plain, 2 - side))
        }
    });
    let (target, tokens) = requests::listed(choices, large);
    Case { in_place: true, cast, tokens, ..Case::new(source, destination, target) }
}

fn dtypes(choices: &mut Choices, same_size: bool) -> ([DType; 2], Option<Cast>) {
    let (key_scale, value_scale) = (choices.pick(SCALES), choices.pick(SCALES));
    match choices.within(0..=9) {
        0..=2 => ([choices.pick(&WIDE[..2]); 2], None),
        3 | 4 => ([choices.pick(DType::ALL); 2], None),
        9 => ([(); 2].map(|()| choices.pick(&NARROW)), Some(Cast::Rescale { key_scale, value_scale })),
        5 | 6 if same_size => ([(); 2].map(|()| choices.pick(&WIDE[..2])), Some(Cast::Round)),
        _ if same_size => ([(); 2].map(|()| choices.pick(&NARROW)), Some(Cast::Round)),
        5 => ([(); 2].map(|()| choices.pick(&WIDE)), Some(Cast::Round)),
        6 => ([choices.pick(&NARROW), choices.pick(&[&WIDE[..], &NARROW].concat())], Some(Cast::Round)),
        7 => ([choices.pick(&WIDE), choices.pick(&NARROW)], Some(Cast::Quantize { key_scale, value_scale })),
        _ => {
            ([choices.pick(&NARROW), choices.pick(&WIDE)], Some(Cast::Dequantize { key_scale, value_scale }))
        }
    }
}

/// The same cast with other scales.
fn rescaled(choices: &mut Choices, mut cast: Cast) -> Cast {
    if let Cast::Quantize { key_scale, value_scale }
    | Cast::Dequantize { key_scale, value_scale }
    | Cast::Rescale { key_scale, value_scale } = &mut cast
    {
        (*key_scale, *value_scale) = (choices.pick(SCALES), choices.pick(SCALES));
    }
    cast
}

fn rotary(choices: &mut Choices, shape: Shape) -> (Rotary, Option<usize>) {
    let pairs = shape.key_dim / 2;
    let any = choices.within(1..=pairs);
    let some = if shape.value_dim == 0 { pairs } else { choices.pick(&[pairs.div_ceil(2), any]) };
    let channels = 2 * choices.pick(&[pairs, some]);
    let is_implied = channels == shape.key_dim && shape.value_dim > 0 && choices.one_in(2);
    (choices.pick(Rotary::ALL), (!is_implied).then_some(channels))
}

//! Every hand-off and step of attention that is measured and checked.

use kvpack::DType::{self, Bf16, F8E4M3, F8E4M3Fnuz, F8E5M2, F16, F32, I8};
use kvpack::{Layout, Order, Rotary};

use crate::{Form, Model, Queries, Recipe, Within};

/// A named change to [`Recipe::pack`].
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The name in flags and records.
    pub name: &'static str,
    change: fn(&mut Recipe),
}

const fn case(name: &'static str, change: fn(&mut Recipe)) -> Case {
    Case { name, change }
}

impl Case {
    /// What a decode engine does after a transfer.
    pub const PACK_IN_PLACE: Self = case("pack-in-place", in_place);
    /// Packing from one cache into another.
    pub const PACK: Self = case("pack", |_| {});
    /// Decode attention with Qwen3-0.6B's query heads.
    pub const ATTEND: Self = case("attend-2", |r| attend(r, 2, 1));

    /// Packing and unpacking a fused, head-major cache.
    pub const MAIN: &[Self] = &[Self::PACK_IN_PLACE, Self::PACK, case("unpack", reverse)];

    /// The hand-offs between engines that differ.
    pub const SITUATIONS: &[Self] = &[
        case("unpack-in-place", |r| {
            reverse(r);
            in_place(r);
        }),
        case("split-in-place", |r| {
            (r.from.form, r.to.form) = (Form::Split, Form::Split);
            in_place(r);
        }),
        case("token-major", token_major),
        case("token-major-in-place", |r| {
            token_major(r);
            in_place(r);
        }),
        case("unpaged", |r| r.from.form = Form::Unpaged),
        case("unpaged-token-major", projections),
        case("tail-in-place", |r| {
            // An odd count, so that a live value row pairs with a stale one.
            r.tokens = (r.tokens - r.to.model.block_size / 2) | 1;
            in_place(r);
        }),
        case("16-to-64", |r| block_sizes(r, 16, 64)),
        case("128-to-64", |r| block_sizes(r, 128, 64)),
        case("16-to-64-in-place", |r| {
            block_sizes(r, 16, 64);
            in_place(r);
        }),
        case("16-to-128-in-place", |r| {
            block_sizes(r, 16, 128);
            in_place(r);
        }),
        case("head-range", upper_heads),
        case("amx-to-vec", |r| (r.from.layout, r.to.layout) = (Layout::Amx, Layout::Vec)),
        case("vec-to-amx", |r| (r.from.layout, r.to.layout) = (Layout::Vec, Layout::Amx)),
        case("to-token-major", |r| {
            token_major(r);
            reverse(r);
        }),
        case("slots-1024", |r| slots(r, 1024)),
        case("slots-1024-quantize", |r| {
            slots(r, 1024);
            dtypes(r, Bf16, F8E4M3);
        }),
        case("slots-50", |r| slots(r, 50)),
        case("slots-4", |r| slots(r, 4)),
        case("slots-1", |r| slots(r, 1)),
        case("decode-step", |r| {
            slots(r, 32);
            r.is_scattered = true;
        }),
        case("source-slots", |r| {
            projections(r);
            reverse(r);
            ragged(r, [true, false]);
        }),
        case("blocks-to-slots", |r| ragged(r, [false, true])),
        case("slots-to-slots", |r| ragged(r, [true, true])),
        case("fork", |r| within(r, Within::Apart)),
        case("shift-in-place", |r| {
            within(r, Within::Shifted);
            r.by_slot = [true; 2];
        }),
        case("f32-in-place", |r| stored_as(r, F32, Layout::Vec)),
        case("fp8-in-place", |r| stored_as(r, F8E4M3, r.to.layout)),
        case("amx-fp8-in-place", |r| stored_as(r, F8E4M3, Layout::AmxFp8)),
        case("bfmmla-in-place", |r| stored_as(r, Bf16, Layout::Bfmmla)),
        case("f16-to-bf16", |r| dtypes(r, F16, Bf16)),
        case("bf16-to-f16", |r| dtypes(r, Bf16, F16)),
        case("f32-to-bf16", |r| dtypes(r, F32, Bf16)),
        case("f32-to-f16", |r| dtypes(r, F32, F16)),
        case("bf16-to-e4m3", |r| dtypes(r, Bf16, F8E4M3)),
        case("bf16-to-e5m2", |r| dtypes(r, Bf16, F8E5M2)),
        case("bf16-to-e4m3fnuz", |r| dtypes(r, Bf16, F8E4M3Fnuz)),
        case("bf16-to-e4m3-by-head", |r| by_head(r, Bf16, F8E4M3)),
        case("e4m3-to-bf16", |r| dtypes(r, F8E4M3, Bf16)),
        case("e4m3-to-bf16-by-head", |r| by_head(r, F8E4M3, Bf16)),
        case("e5m2-to-f32", |r| {
            dtypes(r, F8E5M2, F32);
            r.to.layout = Layout::Vec;
        }),
        case("e4m3fnuz-to-e4m3", |r| dtypes(r, F8E4M3Fnuz, F8E4M3)),
        case("e4m3-to-e4m3fnuz-rescaled", |r| rescaled(r, F8E4M3, F8E4M3Fnuz)),
        case("bf16-to-int8", |r| dtypes(r, Bf16, I8)),
        case("int8-to-bf16", |r| dtypes(r, I8, Bf16)),
        case("int8-to-e4m3-rescaled", |r| rescaled(r, I8, F8E4M3)),
        case("null-blocks", |r| r.has_gaps = true),
        case("rocm-16-to-64", |r| from_amd(r, Layout::Rocm)),
        case("aiter-16-to-64", |r| from_amd(r, Layout::Aiter)),
        case("to-rocm", |r| (r.to.form, r.to.layout) = (Form::Split, Layout::Rocm)),
        case("to-aiter", |r| (r.to.form, r.to.layout) = (Form::Split, Layout::Aiter)),
        case("to-interleaved", |r| r.rotary = Some((Rotary::ToInterleaved, None))),
        case("to-halves", |r| r.rotary = Some((Rotary::ToHalves, None))),
        case("to-interleaved-partly", |r| {
            r.rotary = Some((Rotary::ToInterleaved, Some(r.from.model.key_dim.div_ceil(8) * 2)));
        }),
        case("192-128-in-place", |r| {
            for model in [&mut r.from.model, &mut r.to.model] {
                (model.key_dim, model.value_dim) = (192, 128);
            }
            in_place(r);
        }),
        case("gdn-state-in-place", |r| {
            for side in [&mut r.from, &mut r.to] {
                side.form = Form::Split;
                (side.model.key_dim, side.model.value_dim) = (128, 1);
            }
            block_sizes(r, 128, 128);
            stored_as(r, F32, Layout::Vec);
        }),
        case("combined", |r| {
            token_major(r);
            block_sizes(r, 16, 64);
            upper_heads(r);
            dtypes(r, F16, Bf16);
            r.tokens = r.tokens.next_multiple_of(64) - 62;
        }),
    ];

    /// Decode attention, with so many query heads for each KV head.
    pub const ATTENTION: &[Self] = &[
        case("attend-1", |r| attend(r, 1, 1)),
        Self::ATTEND,
        case("attend-4", |r| attend(r, 4, 1)),
        case("attend-7", |r| attend(r, 7, 1)),
        case("attend-8", |r| attend(r, 8, 1)),
        case("attend-2-e4m3", |r| attend_to_fp8(r, 2)),
        case("attend-4-e4m3", |r| attend_to_fp8(r, 4)),
        case("attend-8-e4m3", |r| attend_to_fp8(r, 8)),
        case("attend-4-drafts", |r| attend(r, 4, 4)),
    ];

    /// The conversions: the main cases, then the situations.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        Self::MAIN.iter().chain(Self::SITUATIONS)
    }

    /// This case for a request of `tokens`. What its name states overrides the arguments.
    pub fn recipe(&self, model: Model, layout: Layout, tokens: usize) -> Recipe {
        let mut recipe = Recipe::pack(model, layout, tokens);
        (self.change)(&mut recipe);
        recipe
    }
}

fn in_place(recipe: &mut Recipe) {
    recipe.in_place = true;
}

fn attend(recipe: &mut Recipe, group: usize, tokens: usize) {
    within(recipe, Within::Stay);
    recipe.queries = Some(Queries { group, tokens });
}

fn attend_to_fp8(recipe: &mut Recipe, group: usize) {
    dtypes(recipe, F8E4M3, F8E4M3);
    attend(recipe, group, 1);
}

fn reverse(recipe: &mut Recipe) {
    std::mem::swap(&mut recipe.from, &mut recipe.to);
}

fn token_major(recipe: &mut Recipe) {
    recipe.from.order = Order::TokenMajor;
}

/// The source is `[tokens, heads, dim]`, as attention's projections leave it.
fn projections(recipe: &mut Recipe) {
    recipe.from.form = Form::Unpaged;
    token_major(recipe);
}

fn slots(recipe: &mut Recipe, tokens: usize) {
    projections(recipe);
    (recipe.by_slot[1], recipe.tokens) = (true, tokens);
}

/// Half a block less, so that a run of slots may start anywhere in the first half of one.
fn ragged(recipe: &mut Recipe, by_slot: [bool; 2]) {
    (recipe.by_slot, recipe.tokens) = (by_slot, recipe.tokens - recipe.to.model.block_size / 2);
}

fn within(recipe: &mut Recipe, within: Within) {
    (recipe.from.layout, recipe.within) = (recipe.to.layout, within);
    in_place(recipe);
}

fn block_sizes(recipe: &mut Recipe, from: usize, to: usize) {
    (recipe.from.model.block_size, recipe.to.model.block_size) = (from, to);
}

/// The destination is the second of two tensor-parallel ranks.
fn upper_heads(recipe: &mut Recipe) {
    let heads = recipe.from.model.heads / 2..recipe.from.model.heads;
    recipe.to.model.heads = heads.len();
    recipe.heads = Some((heads, 0));
}

fn dtypes(recipe: &mut Recipe, from: DType, to: DType) {
    (recipe.from.model.dtype, recipe.to.model.dtype) = (from, to);
}

fn rescaled(recipe: &mut Recipe, from: DType, to: DType) {
    dtypes(recipe, from, to);
    recipe.rescales = true;
}

fn by_head(recipe: &mut Recipe, from: DType, to: DType) {
    dtypes(recipe, from, to);
    recipe.scales_by_head = true;
}

fn from_amd(recipe: &mut Recipe, layout: Layout) {
    (recipe.from.form, recipe.from.layout) = (Form::Split, layout);
    block_sizes(recipe, 16, 64);
}

fn stored_as(recipe: &mut Recipe, dtype: DType, layout: Layout) {
    dtypes(recipe, dtype, dtype);
    recipe.to.layout = layout;
    in_place(recipe);
}

//! A recipe of the benchmark, as a call that the model can judge.

use kvpack::Shape;
use kvpack_harness::{Form, Recipe, Side};
use kvpack_model::{Cache, Case, Runner, Target, Values, splitmix64};

/// A job of two unlike layers, in caches with a block to spare, which must not change.
pub fn call(recipe: &Recipe, threads: usize, seed: u8) -> Case {
    let shapes = recipe.shapes(recipe.tokens + recipe.to.model.block_size);
    let (target, tokens, null_block) = match target(recipe, shapes, seed) {
        Target::Mapped(from, to) => {
            let ([from, to], tokens, null_block) = recipe.listed([from, to]);
            (Target::Mapped(from, to), Some(tokens), null_block)
        }
        slots => (slots, None, None),
    };
    Case {
        in_place: recipe.in_place,
        heads: recipe.heads.clone(),
        cast: recipe.casts().first().copied(),
        head_casts: if recipe.scales_by_head { recipe.casts() } else { Vec::new() },
        rotary: recipe.rotary,
        tokens,
        null_blocks: [null_block; 2],
        layers: 2,
        runner: Runner::Pool(threads),
        values: Values::AnyBits(seed),
        ..Case::new(cache(recipe.from, shapes[0]), cache(recipe.to, shapes[1]), target)
    }
}

fn cache(Side { model, form, order, layout }: Side, shape: Shape) -> Cache {
    let form = match form {
        Form::Fused => kvpack_model::Form::Fused(order),
        Form::Split => kvpack_model::Form::Split(order),
        Form::Unpaged => kvpack_model::Form::Separate(order),
    };
    Cache { dtype: model.dtype, shape, form, layout }
}

/// Random blocks, or a run of slots through them.
fn target(recipe: &Recipe, [from, to]: [Shape; 2], seed: u8) -> Target {
    let draw = |shape: Shape, side: u64| {
        let mut ids = Vec::from_iter(0..shape.blocks);
        ids.sort_by_key(|&id| splitmix64(u64::from(seed) << 40 | side << 32 | id as u64));
        ids.truncate(recipe.tokens.div_ceil(shape.block_size));
        ids
    };
    if recipe.in_place {
        // Ids are those of the larger blocks.
        let ids = draw(if from.block_size > to.block_size { from } else { to }, 0);
        Target::Mapped(ids.clone(), ids)
    } else if recipe.by_slot {
        let (ids, size) = (draw(to, 1), to.block_size);
        let first = usize::from(seed) % (ids.len() * size - recipe.tokens + 1);
        let slot = |at: usize| (ids[at / size] * size + at % size) as i64;
        Target::Slots((first..first + recipe.tokens).map(slot).collect())
    } else {
        Target::Mapped(draw(from, 0), draw(to, 1))
    }
}

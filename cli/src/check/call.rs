//! A recipe of the benchmark, as a call that the model can judge.

use kvpack::Shape;
use kvpack_harness::{Form, Lists, Recipe, Side};
use kvpack_model::{Cache, Case, List, Runner, Target, Values, splitmix64};

/// A job of two unlike layers, in caches with a block to spare, which must not change.
pub fn call(recipe: &Recipe, threads: usize, seed: u8) -> Case {
    let sides = if recipe.in_place && !recipe.overwrites() { 2 } else { 1 };
    let shapes = recipe.shapes(sides * (recipe.tokens + recipe.to.model.block_size));
    let Lists { ids, tokens, null_block } = lists(recipe, shapes, seed);
    let [from, to] = [0, 1].map(|side| match recipe.by_slot[side] {
        true => List::Slots(ids[side].clone()),
        false => List::Blocks(ids[side].iter().map(|&id| id as usize).collect()),
    });
    Case {
        in_place: recipe.in_place,
        heads: recipe.heads.clone(),
        cast: recipe.casts().first().copied(),
        head_casts: if recipe.scales_by_head { recipe.casts() } else { Vec::new() },
        rotary: recipe.rotary,
        tokens,
        null_blocks: [null_block; 2],
        prefetches: splitmix64(seed.into()).is_multiple_of(2),
        layers: 2,
        runner: Runner::Pool(threads),
        values: Values::AnyBits(seed),
        ..Case::new(cache(recipe.from, shapes[0]), cache(recipe.to, shapes[1]), Target::Between(from, to))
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

/// Random blocks, or runs of slots through them.
fn lists(recipe: &Recipe, [from, to]: [Shape; 2], seed: u8) -> Lists {
    // In place, ids are those of the larger blocks.
    let larger = if from.block_size > to.block_size { from } else { to };
    let shapes = if recipe.in_place { [larger; 2] } else { [from, to] };
    let sizes = shapes.map(|shape| shape.block_size);
    let ids = [0, 1].map(|side| {
        let (mut ids, order) =
            (Vec::from_iter(0..shapes[side].blocks), if recipe.in_place { 0 } else { side });
        ids.sort_by_key(|&id| splitmix64(u64::from(seed) << 40 | (order as u64) << 32 | id as u64));
        if side == 1 && !recipe.overwrites() {
            ids.reverse();
        }
        ids.truncate(recipe.blocks(sizes)[side]);
        ids
    });
    recipe.lists(ids, sizes, seed.into())
}

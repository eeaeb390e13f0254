//! The conversions that `kvpack check` runs.

use kvpack::DType::{Bf16, F8E4M3, F32};
use kvpack::{Layout, Stores};
use kvpack_harness::{Case, Model, Recipe};
use kvpack_model::{NARROW, Placement, WIDE};

use super::call::call;

/// Small, so that the reference is quick.
const MODEL: Model = Model { heads: 2, key_dim: 64, value_dim: 64, ..Model::QWEN3 };

/// Block and head sizes: the tuned ones, ones that leave part of a vector, and one that fits no vector.
const SIZES: [(usize, usize); 7] = [(64, 128), (128, 64), (32, 80), (32, 256), (256, 32), (16, 48), (5, 7)];

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    recipe: Recipe,
    threads: usize,
    pub call: kvpack_model::Case,
}

impl Scenario {
    /// The ways to make the call, each with its description. All must write the same bytes.
    pub fn variants(&self) -> impl Iterator<Item = (String, kvpack_model::Case)> {
        let Self { name, recipe: Recipe { from, to, in_place, .. }, threads, call } = self;
        // Streaming stores need aligned lines, so a misaligned buffer takes other code.
        let variants: &[_] = match in_place {
            _ if *threads > 1 => &[(Stores::Auto, false)],
            true => &[(Stores::Auto, true), (Stores::Auto, false)],
            false => &[(Stores::Cached, true), (Stores::Streaming, true), (Stores::Streaming, false)],
        };
        variants.iter().map(move |&(stores, misaligned)| {
            let how = if *in_place { "in place".to_owned() } else { format!("{stores:?} stores") };
            let alignment = if misaligned { "misaligned" } else { "aligned" };
            let placements = [Placement::AfterStart(misaligned.into()); 2];
            let prefetching = if call.prefetches { "prefetching" } else { "not prefetching" };
            (
                format!(
                    "{name}, from {from} to {to}, {how}, {alignment}, {prefetching}, {threads} thread(s)"
                ),
                kvpack_model::Case { stores, placements, ..call.clone() },
            )
        })
    }
}

pub fn all() -> Vec<Scenario> {
    let mut scenarios: Vec<Scenario> = Vec::new();
    let mut add_on_threads = |name, recipe: Recipe, threads| {
        let call = call(&recipe, threads, scenarios.len() as u8);
        // The model says what a layout can hold, so that a wrong refusal is a failure and not a skip.
        let fits = call.source.layout_fits() && call.destination.layout_fits();
        if fits && scenarios.iter().all(|scenario| scenario.recipe != recipe) {
            scenarios.push(Scenario { name, recipe, threads, call });
        }
    };
    let mut add = |name, recipe| add_on_threads(name, recipe, 1);

    for &layout in Layout::ALL.iter().filter(|&&layout| layout != Layout::Plain) {
        for dtype in [F8E4M3, Bf16, F32] {
            let model = Model { dtype, ..MODEL };
            for case in Case::all() {
                let recipe = case.recipe(model, layout, 2 * model.block_size);
                add(case.name, Recipe { tokens: recipe.tokens.min(130), ..recipe });
            }
            add("head-offset", Recipe { heads: Some((0..1, 1)), ..Recipe::pack(model, layout, 101) });
            for (block_size, dim) in SIZES {
                let model = Model { block_size, key_dim: dim, value_dim: dim, ..model };
                Case::MAIN.iter().for_each(|case| add(case.name, case.recipe(model, layout, block_size)));
            }
        }
    }
    // Casts meet only rows, so two layouts stand for all.
    let numbers = || WIDE.into_iter().chain(NARROW);
    for layout in [Layout::Plain, Layout::Vec] {
        for from in numbers() {
            for to in numbers().filter(|&to| to != from) {
                let mut recipe = Recipe::pack(Model { dtype: from, ..MODEL }, layout, 101);
                recipe.to.model.dtype = to;
                add("cast", Recipe { in_place: from.size() == to.size(), ..recipe.clone() });
                add("cast", Recipe { rescales: from.size() == 1 && to.size() == 1, ..recipe });
            }
        }
    }

    // Large enough to be split over threads.
    for case in Case::MAIN {
        add_on_threads(case.name, case.recipe(Model::QWEN3, Layout::Amx, 256), 4);
    }
    scenarios
}

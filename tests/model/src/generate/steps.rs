//! Valid calls of attention.

use kvpack::DType::{Bf16, F8E4M3, F8E5M2, F16};
use kvpack::{Layout, Shape};

use super::caches;
use crate::choices::Choices;
use crate::{Cache, NARROW, Placement, Step, WIDE};

/// The products of a query's channel with a key's or a value's, which keeps a step cheap under emulation.
const PRODUCT_BUDGET: usize = 1 << 20;

impl Step {
    /// Any bytes give a valid one, and zeros the simplest.
    pub fn valid(bytes: &[u8]) -> Self {
        let choices = &mut Choices::new(bytes);
        let dtype = match choices.one_in(5) {
            false => choices.pick(&[Bf16, F16, F8E4M3, F8E5M2]),
            true => choices.pick(&[&WIDE[..], &NARROW].concat()),
        };
        let mut shape = caches::shape(choices);
        if shape.value_dim == 0 {
            // In place of a latent cache, blocks of more than one tile.
            shape = Shape {
                blocks: 2,
                heads: 1,
                block_size: choices.pick(&[544, 300]),
                key_dim: 32,
                value_dim: 48,
            };
        }
        shape.heads = shape.heads.min(3);
        let mut cache = caches::any(choices, dtype, shape, 1);
        let tuned = Cache { layout: choices.pick(&[Layout::Amx, Layout::Vec]), ..cache };
        if !choices.one_in(3) && tuned.format().is_ok() {
            cache = tuned;
        }

        let group = if choices.one_in(8) { choices.within(9..=20) } else { choices.within(1..=8) };
        let budget = PRODUCT_BUDGET / (shape.heads * group * (shape.key_dim + shape.value_dim));
        let requests = Vec::from_iter((0..choices.within(1..=3)).map(|_| {
            let queries = choices.pick(&[1, 1, 1, 2, 3, 8, 21, 0]);
            let longest = choices.pick(&[300, 70, 1700]).min(budget / queries.max(1));
            (queries + choices.within(0..=longest), queries)
        }));
        let query = choices.pick(&[Bf16, Bf16, F16, WIDE[2]]);
        Self {
            cache,
            group,
            dtypes: [query, choices.pick(&[WIDE[2], WIDE[2], query, Bf16, F16])],
            gaps: choices.pick(&[[0, 0], [0, 0], [0, 64], [1, 3]]),
            requests,
            scale: choices.pick(&[None, None, Some(0.3), Some(2.5), Some(-0.1), Some(0.0)]),
            window: choices.one_in(3).then(|| choices.pick(&[128, 1, 2, 33, 64, 700])),
            soft_cap: choices.one_in(4).then(|| choices.pick(&[30.0, 0.5, 1e6])),
            has_sinks: choices.one_in(4),
            scales_by_head: choices.one_in(2),
            placement: choices.pick(&[Placement::AtEnd, Placement::AfterStart(0), Placement::AfterStart(1)]),
            seed: choices.within(0..=255) as u8,
        }
    }
}

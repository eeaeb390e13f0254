//! The options of a plan.

use std::ops::Range;

use super::{Cast, Heads, Plan, cast, in_place};
use crate::format::Format;
use crate::select::Backend;
use crate::tuning::Stores;
use crate::{Error, Result};

/// The options of a [`Plan`], from [`Plan::builder`].
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// // The second of two heads, into a cache that has only that one.
/// let rank = Format::fused(DType::F16, Shape { heads: 1, ..shape }, Order::HeadMajor)?;
/// let plan = Plan::builder(format, rank.with_layout(Layout::Vec)?).heads(1..2, 0).build()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the plan"]
pub struct PlanBuilder {
    from: Format,
    to: Format,
    heads: Option<(Range<usize>, usize)>,
    cast: Option<Cast>,
    backend: Option<Backend>,
    stores: Stores,
}

impl PlanBuilder {
    pub(super) fn new(from: Format, to: Format) -> Self {
        Self { from, to, heads: None, cast: None, backend: None, stores: Stores::Auto }
    }

    /// Moves only the source's heads in `source`, to the heads starting at `destination`.
    pub fn heads(self, source: Range<usize>, destination: usize) -> Self {
        Self { heads: Some((source, destination)), ..self }
    }

    /// Allows a change of element type.
    pub fn cast(self, cast: Cast) -> Self {
        Self { cast: Some(cast), ..self }
    }

    /// Forces a backend, in place of [`Backend::selected`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Chooses how the destination is written.
    pub fn stores(self, stores: Stores) -> Self {
        Self { stores, ..self }
    }

    /// Checks the formats and options against each other, and picks the kernels.
    ///
    /// # Errors
    ///
    /// The head sizes differ, the heads do not fit, the cast does not lead from one type to the other or has an
    /// unusable scale, or the backend cannot run here.
    pub fn build(self) -> Result<Plan> {
        let (a, b) = (self.from.shape(), self.to.shape());
        for (dimension, from, to) in
            [("key_dim", a.key_dim, b.key_dim), ("value_dim", a.value_dim, b.value_dim)]
        {
            if from != to {
                return Err(Error::ShapeMismatch { dimension, from, to });
            }
        }
        let heads = Heads::new(self.heads, a.heads, b.heads)?;
        let factors = cast::factors(self.cast, self.from.dtype(), self.to.dtype())?;
        let backend = match self.backend {
            Some(forced) => forced,
            None => Backend::selected()?.backend,
        };
        Ok(Plan {
            route: backend.route(self.from, self.to, factors)?,
            backend,
            heads,
            stores: self.stores,
            regions: [self.from.regions(), self.to.regions()],
            in_place: in_place::unit(&self.from, &self.to, heads),
        })
    }
}

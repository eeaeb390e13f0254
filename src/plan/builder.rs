//! The options of a plan.

use std::ops::Range;

use super::{Cast, Heads, Plan, cast, in_place};
use crate::backend::Route;
use crate::{Backend, Error, Format, Result};

/// Whether out-of-place writes go through the CPU's caches. The bytes are the same either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stores {
    /// Stream the jobs that are too large to stay in cache.
    #[default]
    Auto,
    /// Always write through the caches.
    Cached,
    /// Bypass the caches wherever the backend can. Short runs of slots never do.
    Streaming,
}

/// The options of a [`Plan`], from [`Plan::builder`].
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
            route: Route::new(backend, self.from, self.to, factors)?,
            heads,
            stores: self.stores,
            regions: [self.from.regions(), self.to.regions()],
            in_place: in_place::unit(&self.from, &self.to, heads),
        })
    }
}

//! The options of a plan.

use std::ops::Range;

use super::cast::Casts;
use super::{Cast, Heads, Plan, in_place};
use crate::engine::Transform;
use crate::format::{Format, Rotary, Shape};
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
    casts: Casts,
    rotary: Option<(Rotary, Option<usize>)>,
    backend: Option<Backend>,
    stores: Stores,
    forced_prefetching: Option<bool>,
}

impl PlanBuilder {
    pub(super) fn new(from: Format, to: Format) -> Self {
        Self {
            from,
            to,
            heads: None,
            casts: Casts::Alike(None),
            rotary: None,
            backend: None,
            stores: Stores::Auto,
            forced_prefetching: None,
        }
    }

    /// Moves only the source's heads in `source`, to the heads starting at `destination`.
    pub fn heads(self, source: Range<usize>, destination: usize) -> Self {
        Self { heads: Some((source, destination)), ..self }
    }

    /// Allows a change of element type.
    pub fn cast(self, cast: Cast) -> Self {
        Self { casts: Casts::Alike(Some(cast)), ..self }
    }

    /// In place of [`cast`](Self::cast), one for each of the source's heads, moved or not, with that head's scales.
    ///
    /// Layers whose scales differ each take a plan of their own.
    pub fn cast_by_head(self, casts: impl IntoIterator<Item = Cast>) -> Self {
        Self { casts: Casts::ByHead(casts.into_iter().collect()), ..self }
    }

    /// Reorders the first `channels` of each key, or all of them. At most 1,024 may rotate.
    pub fn rotary(self, rotary: Rotary, channels: Option<usize>) -> Self {
        Self { rotary: Some((rotary, channels)), ..self }
    }

    /// Forces a backend, in place of [`Backend::selected`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Chooses how the destination is written.
    pub fn stores(self, stores: Stores) -> Self {
        Self { stores, ..self }
    }

    /// For kvpack's own tests, which must take both paths wherever their data happens to lie.
    #[doc(hidden)]
    pub fn force_prefetching(self, prefetches: bool) -> Self {
        Self { forced_prefetching: Some(prefetches), ..self }
    }

    /// Checks the formats and options against each other, and picks the kernels.
    ///
    /// # Errors
    ///
    /// The head sizes differ, the heads do not fit, the cast does not lead from one type to the other or has an
    /// unusable scale, the rotary channels are not pairs within a key, the backend cannot run here, or there is no
    /// memory for each head's scales.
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
        let transform = Transform {
            scales: self.casts.scales(self.from.dtype(), self.to.dtype(), a.heads)?,
            rotary: self
                .rotary
                .map(|(rotary, channels)| Ok((rotary, rotating(channels, &a)?)))
                .transpose()?,
        };
        let backend = match self.backend {
            Some(forced) => forced,
            None => Backend::selected()?.backend,
        };
        let mut route = backend.route(self.from, self.to, transform)?;
        route.forced_prefetching = self.forced_prefetching;
        Ok(Plan {
            in_place: in_place::unit(&route, heads),
            route,
            backend,
            heads,
            stores: self.stores,
            regions: [self.from.regions(), self.to.regions()],
        })
    }
}

fn rotating(stated: Option<usize>, shape: &Shape) -> Result<usize> {
    let (channels, key_dim) = (stated.unwrap_or(shape.key_dim), shape.key_dim);
    let rule = if shape.is_latent() && stated != Some(key_dim) {
        "only the end of a latent row rotates, so describe that part alone and state its size"
    } else if channels == 0 || !channels.is_multiple_of(2) {
        "they turn in pairs, so their number must be even and at least 2"
    } else if channels > key_dim {
        "the key has too few"
    } else if channels > Rotary::MOST_CHANNELS {
        "at most 1024 may rotate"
    } else {
        return Ok(channels);
    };
    Err(Error::InvalidRotary { channels, key_dim, rule })
}

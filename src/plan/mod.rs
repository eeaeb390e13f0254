//! Planning: checking a pair of formats, once.

mod builder;
mod cast;
mod heads;
mod in_place;

pub use builder::PlanBuilder;
pub use cast::Cast;
pub(crate) use cast::Casts;
pub use heads::heads_of_rank;
pub(crate) use in_place::Unit;

use crate::engine::Route;
use crate::format::{Format, Layout, Region};
use crate::request::{Moves, Preserved, Request};
use crate::select::Backend;
use crate::tuning::Stores;
use crate::{Error, Result};
use heads::Heads;

/// A checked way from one format to another, bound to a backend.
///
/// Build it once, then run it for each layer and request, from any number of threads. To run many layers as
/// one, or to spread them over threads, use a [`Job`](crate::Job).
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// let mut cache = vec![half::f16::ZERO; format.elements()];
/// Plan::pack(format, Layout::Vec)?.run_in_place(&mut cache, &[3, 0])?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    backend: Backend,
    pub(crate) route: Route,
    pub(crate) heads: Heads,
    pub(crate) stores: Stores,
    /// The source's elements and the destination's, for each run's overlap check.
    pub(crate) regions: [[Option<Region>; 2]; 2],
    /// The unit of work in place, or the rule that forbids it.
    pub(crate) in_place: Result<Unit, &'static str>,
}

impl Plan {
    /// From the format `plain` to the same memory in `layout`.
    ///
    /// # Errors
    ///
    /// `plain` is packed, `layout` is plain, [`Format::with_layout`] refuses it, or no backend can be
    /// [selected](Backend::selected).
    pub fn pack(plain: Format, layout: Layout) -> Result<Self> {
        Self::builder(plain, packed(plain, layout)?).build()
    }

    /// From `layout` back to the format `plain`.
    ///
    /// # Errors
    ///
    /// As for [`pack`](Self::pack).
    pub fn unpack(plain: Format, layout: Layout) -> Result<Self> {
        Self::builder(packed(plain, layout)?, plain).build()
    }

    /// From any format to any other with the same head sizes.
    pub fn builder(source: Format, destination: Format) -> PlanBuilder {
        PlanBuilder::new(source, destination)
    }

    /// The format that is read.
    pub fn source(&self) -> &Format {
        &self.route.from
    }

    /// The format that is written.
    pub fn destination(&self) -> &Format {
        &self.route.to
    }

    /// The backend that does the work.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Checks a request between two caches or, given this plan's unit in place, within one.
    pub(crate) fn moves<'a>(&self, request: &Request<'a>, in_place: Option<&Unit>) -> Result<Moves<'a>> {
        let (from, to) = (self.source(), self.destination());
        let preserved = in_place.map(|unit| match unit {
            Unit::Block(_) => Preserved::Blocks,
            Unit::Tile if from.same_places(to) && self.route.transform.only_moves() => Preserved::Elements,
            Unit::Tile => Preserved::Tiles,
        });
        request.resolve([from.shape(), to.shape()], preserved)
    }

    /// Whether both write the same bytes, whatever their backends.
    pub(crate) fn writes_as(&self, other: &Self) -> bool {
        let [a, b] =
            [self, other].map(|plan| (plan.source(), plan.destination(), plan.heads, &plan.route.transform));
        a == b
    }
}

fn packed(plain: Format, layout: Layout) -> Result<Format> {
    let packed = plain.with_layout(layout)?;
    if plain.layout() != Layout::Plain || layout == Layout::Plain {
        return Err(Error::NotPlainAndPacked { format: plain.layout(), layout });
    }
    Ok(packed)
}

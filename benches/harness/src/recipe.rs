//! What to convert into what, whatever the size of the cache.

use std::fmt;
use std::ops::Range;

use kvpack::{Backend, Cast, DType, Format, Layout, Order, Plan, Rotary, Shape, Stores};

use crate::{Model, Queries};

/// Where a cache keeps its keys and values, as in the constructors of [`Format`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Each token's key, then its value.
    Fused,
    /// All the keys, then all the values.
    Split,
    /// Two buffers without pages, which hold just the request.
    Unpaged,
}

/// Where a request in place puts its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Within {
    /// Where they are.
    Stay,
    /// In other blocks, as a fork does.
    Apart,
    /// In the blocks that they are read from, each in the place of the one before it.
    Shifted,
}

/// The source or the destination of a recipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the types document the fields")]
pub struct Side {
    pub model: Model,
    pub form: Form,
    pub order: Order,
    pub layout: Layout,
}

impl Side {
    fn shape(&self, tokens: usize, capacity: usize) -> Shape {
        let Model { heads, block_size, key_dim, value_dim, .. } = self.model;
        let (blocks, block_size) =
            if self.form == Form::Unpaged { (1, tokens) } else { (capacity / block_size, block_size) };
        Shape { blocks, heads, block_size, key_dim, value_dim }
    }

    fn format(&self, shape: Shape) -> kvpack::Result<Format> {
        let plain = match self.form {
            Form::Fused => Format::fused(self.model.dtype, shape, self.order),
            Form::Split => Format::split(self.model.dtype, shape, self.order),
            Form::Unpaged => Format::separate(self.model.dtype, shape, self.order),
        };
        plain?.with_layout(self.layout)
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model: Model { dtype, heads, block_size, key_dim, value_dim }, form, order, layout } =
            self;
        write!(f, "{dtype} {layout} ({form:?}, {order:?}, {heads} heads of {key_dim}+{value_dim}")?;
        if *form == Form::Unpaged { f.write_str(")") } else { write!(f, ", blocks of {block_size})") }
    }
}

/// A conversion, and the kind of request that it is run with.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// What is read.
    pub from: Side,
    /// What is written.
    pub to: Side,
    /// Whether both are the same memory.
    pub in_place: bool,
    /// The request's live tokens.
    pub tokens: usize,
    /// Whether the source and the destination are listed by slots, and not by blocks.
    pub by_slot: [bool; 2],
    /// Whether each token is written to a block of its own, as those of a decode step's requests are.
    pub is_scattered: bool,
    /// In place, where the tokens go.
    pub within: Within,
    /// As in [`kvpack::PlanBuilder::heads`].
    pub heads: Option<(Range<usize>, usize)>,
    /// Whether a cast has scales for each head.
    pub scales_by_head: bool,
    /// Whether a cast between 8-bit types has scales.
    pub rescales: bool,
    /// As in [`kvpack::PlanBuilder::rotary`].
    pub rotary: Option<(Rotary, Option<usize>)>,
    /// Whether the block lists have null blocks before the live ones, and padding after them.
    pub has_gaps: bool,
    /// How the destination is written.
    pub stores: Stores,
    /// If there are any, the cache is attended to and not converted.
    pub queries: Option<Queries>,
}

/// The arguments of one request.
#[derive(Clone, Debug)]
pub struct Lists {
    /// The source's blocks or slots, and the destination's.
    pub ids: [Vec<i64>; 2],
    /// As in [`kvpack::Request::with_tokens`].
    pub tokens: Option<usize>,
    /// As in [`kvpack::Request::with_null_block`].
    pub null_block: Option<usize>,
}

impl Recipe {
    /// Packs a fused, head-major cache out of place.
    pub fn pack(model: Model, layout: Layout, tokens: usize) -> Self {
        let from = Side { model, form: Form::Fused, order: Order::HeadMajor, layout: Layout::Plain };
        Self {
            from,
            to: Side { layout, ..from },
            in_place: false,
            tokens: tokens.max(model.block_size),
            by_slot: [false; 2],
            is_scattered: false,
            within: Within::Stay,
            heads: None,
            scales_by_head: false,
            rescales: false,
            rotary: None,
            has_gaps: false,
            stores: Stores::Auto,
            queries: None,
        }
    }

    /// The packed layout; of two, the one that is written.
    pub fn layout(&self) -> Layout {
        if self.to.layout == Layout::Plain { self.from.layout } else { self.to.layout }
    }

    /// Whether every block that is read is also written, so that the floor is touch and not a copy.
    pub fn overwrites(&self) -> bool {
        self.in_place && self.within != Within::Apart
    }

    /// The blocks that a request takes from its source and its destination, if their blocks have these sizes.
    pub fn blocks(&self, sizes: [usize; 2]) -> [usize; 2] {
        let [from, to] =
            sizes.map(|size| (self.tokens + usize::from(self.within == Within::Shifted)).div_ceil(size));
        [from, if self.is_scattered { self.tokens } else { to }]
    }

    /// The bytes that a request moves, counted once, on the larger side.
    pub fn bytes(&self, layers: usize) -> usize {
        layers * self.tokens * self.larger_token_bytes()
    }

    /// The bytes that one layer's requests are drawn from, on the larger side.
    pub(crate) fn cache_bytes(&self, [_, to]: &[Format; 2]) -> usize {
        to.shape().blocks * to.shape().block_size * self.larger_token_bytes()
    }

    pub(crate) fn larger_token_bytes(&self) -> usize {
        self.token_bytes().into_iter().fold(0, usize::max)
    }

    /// The bytes that one token of one layer takes on each side, counting only the heads that move.
    pub(crate) fn token_bytes(&self) -> [usize; 2] {
        let Model { heads, key_dim, value_dim, .. } = self.from.model;
        let heads = self.heads.as_ref().map_or(heads, |(range, _)| range.len());
        self.dtypes().map(|dtype| heads * (key_dim + value_dim) * dtype.size())
    }

    pub(crate) fn dtypes(&self) -> [DType; 2] {
        [self.from.model.dtype, self.to.model.dtype]
    }

    /// The source and the destination, with room for at least `capacity` tokens.
    pub fn shapes(&self, capacity: usize) -> [Shape; 2] {
        let block_size = self.from.model.block_size.max(self.to.model.block_size);
        let sides = 1 + usize::from(self.within == Within::Apart);
        let capacity =
            capacity.div_ceil(block_size).max(sides * self.blocks([block_size; 2])[1]) * block_size;
        [self.from, self.to].map(|side| side.shape(self.tokens, capacity))
    }

    /// If the element types differ, one cast for all the source's heads or one for each.
    pub fn casts(&self) -> Vec<Cast> {
        let [from, to] = self.dtypes();
        let cast = |head: usize| {
            let (key_scale, value_scale) = (0.03 * (1 + head) as f32, 0.7 / (1 + head) as f32);
            match (from.size(), to.size()) {
                (2.., 1) => Cast::Quantize { key_scale, value_scale },
                (1, 2..) => Cast::Dequantize { key_scale, value_scale },
                (1, 1) if self.rescales => Cast::Rescale { key_scale, value_scale },
                _ => Cast::Round,
            }
        };
        let heads = if self.scales_by_head { self.from.model.heads } else { 1 };
        (0..heads).filter(|_| from != to || self.rescales).map(cast).collect()
    }

    /// The request whose live tokens are in these blocks, of these sizes. `random` says where a run of slots starts.
    pub fn lists(&self, ids: [Vec<usize>; 2], sizes: [usize; 2], random: usize) -> Lists {
        const NULL: i64 = i64::MAX;
        let behind = if self.has_gaps { ids[0].len() } else { 0 };
        let list = |side: usize| {
            let (ids, size) = (&ids[side], sizes[side]);
            if !self.by_slot[side] {
                let ids = ids.iter().map(|&id| id as i64);
                return [NULL].repeat(behind).into_iter().chain(ids).chain([-1].repeat(behind)).collect();
            }
            if self.is_scattered {
                return ids.iter().map(|&id| (id * size + (random % size + 7 * id) % size) as i64).collect();
            }
            let first = match self.within {
                Within::Shifted => 1 - side,
                _ => random % (ids.len() * size - self.tokens + 1),
            };
            (first..first + self.tokens).map(|at| (ids[at / size] * size + at % size) as i64).collect()
        };
        Lists {
            ids: [0, 1].map(list),
            tokens: (!self.by_slot[1]).then_some(behind * sizes[1] + self.tokens),
            null_block: self.has_gaps.then_some(NULL as usize),
        }
    }

    pub(crate) fn formats(&self, capacity: usize) -> kvpack::Result<[Format; 2]> {
        let [from, to] = self.shapes(capacity);
        Ok([self.from.format(from)?, self.to.format(to)?])
    }

    pub(crate) fn plan(&self, [from, to]: [Format; 2], backend: Backend) -> kvpack::Result<Plan> {
        let mut builder = Plan::builder(from, to).backend(backend).stores(self.stores);
        if let Some((range, first)) = self.heads.clone() {
            builder = builder.heads(range, first);
        }
        builder = match self.casts()[..] {
            [] => builder,
            [cast] => builder.cast(cast),
            _ => builder.cast_by_head(self.casts()),
        };
        if let Some((rotary, channels)) = self.rotary {
            builder = builder.rotary(rotary, channels);
        }
        builder.build()
    }
}

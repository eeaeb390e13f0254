//! The description of one call.

use std::ops::Range;

use kvpack::{Backend, Cast, Plan, Request, Rotary, Stores, Tokens};

use crate::{Cache, Placement, Values};

/// A constructor of [`Request`], with its arguments.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is named after its constructor")]
pub enum Target {
    Blocks(Vec<usize>),
    Mapped(Vec<usize>, Vec<usize>),
    Slots(Vec<i64>),
    Between(List, List),
}

/// A constructor of [`Tokens`], with its argument.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is named after its constructor")]
pub enum List {
    Blocks(Vec<usize>),
    Slots(Vec<i64>),
}

impl List {
    fn tokens(&self) -> Tokens<'_> {
        match self {
            Self::Blocks(ids) => Tokens::blocks(ids),
            Self::Slots(slots) => Tokens::slots(slots),
        }
    }
}

/// How the layers are run.
#[derive(Clone, Copy, Debug)]
pub enum Runner {
    /// One call of the plan for each layer.
    Plan,
    /// One job.
    Job,
    /// One job split into at most so many pieces, which run last to first.
    Pieces(usize),
    /// One job split into at most so many pieces, each on a thread of its own.
    OwnThreads(usize),
    /// `Job::run_on_threads`.
    Pool(usize),
}

/// Everything about one call but its backend. It need not be valid.
#[derive(Clone, Debug)]
pub struct Case {
    /// What is read.
    pub source: Cache,
    /// What is written.
    pub destination: Cache,
    /// Whether both are the same memory.
    pub in_place: bool,
    /// The source's heads, and the first head of the destination.
    pub heads: Option<(Range<usize>, usize)>,
    /// The cast that is asked for.
    pub cast: Option<Cast>,
    /// If there are any, they are asked for in its place, by head.
    pub head_casts: Vec<Cast>,
    /// The reordering of the keys, and how many channels rotate.
    pub rotary: Option<(Rotary, Option<usize>)>,
    /// The kind of stores.
    pub stores: Stores,
    /// Whether it prefetches, which would otherwise depend on where its data happens to lie.
    pub prefetches: bool,
    /// The blocks or slots.
    pub target: Target,
    /// The count of live tokens.
    pub tokens: Option<usize>,
    /// The source's id that is not read, and the destination's that is not written.
    pub null_blocks: [Option<usize>; 2],
    /// The layers, each with buffers of its own.
    pub layers: usize,
    /// How they are run.
    pub runner: Runner,
    /// Where the source and the destination lie between their guard pages.
    pub placements: [Placement; 2],
    /// How many elements the source's and the destination's last buffers are too short.
    pub shortfalls: [usize; 2],
    /// What the buffers hold beforehand.
    pub values: Values,
}

impl Case {
    /// One layer of random bits, out of place, with no options.
    pub fn new(source: Cache, destination: Cache, target: Target) -> Self {
        Self {
            source,
            destination,
            in_place: false,
            heads: None,
            cast: None,
            head_casts: Vec::new(),
            rotary: None,
            stores: Stores::Auto,
            prefetches: true,
            target,
            tokens: None,
            null_blocks: [None; 2],
            layers: 1,
            runner: Runner::Plan,
            placements: [Placement::AtEnd; 2],
            shortfalls: [0; 2],
            values: Values::AnyBits(0),
        }
    }

    /// The plan of this call.
    pub fn plan(&self, backend: Backend) -> kvpack::Result<Plan> {
        let mut builder = Plan::builder(self.source.format()?, self.destination.format()?);
        if let Some((source, destination)) = self.heads.clone() {
            builder = builder.heads(source, destination);
        }
        if let Some(cast) = self.cast {
            builder = builder.cast(cast);
        }
        if !self.head_casts.is_empty() {
            builder = builder.cast_by_head(self.head_casts.clone());
        }
        if let Some((rotary, channels)) = self.rotary {
            builder = builder.rotary(rotary, channels);
        }
        builder.stores(self.stores).force_prefetching(self.prefetches).backend(backend).build()
    }

    /// The request of this call.
    pub fn request(&self) -> Request<'_> {
        let request = match &self.target {
            Target::Blocks(ids) => Request::blocks(ids),
            Target::Mapped(source, destination) => Request::mapped(source, destination),
            Target::Slots(slots) => Request::slots(slots),
            Target::Between(source, destination) => Request::between(source.tokens(), destination.tokens()),
        };
        let request = self.tokens.map_or(request, |tokens| request.with_tokens(tokens));
        request.with_null_blocks(self.null_blocks[0], self.null_blocks[1])
    }
}

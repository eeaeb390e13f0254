//! Building plans, and keeping the latest for the calls that follow.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use kvpack::{Backend, Cast, Format, Plan, Rotary};

use crate::error::{Refusal, Result};
use crate::message;

/// Enough for a model whose every layer has fp8 scales of its own.
const KEPT_PLANS: usize = 128;

/// Only ever tried, never waited for: whoever finds it held, as a forked child might, builds a plan instead.
static KEPT: Mutex<Kept> = Mutex::new(Kept { plans: Vec::new(), last_used: 0, added: 0 });

/// All that a plan depends on, besides its formats.
#[derive(Clone, PartialEq)]
pub enum Recipe {
    Pack,
    Unpack,
    Convert(Options),
    ReshapeAndCache(Option<Cast>),
}

#[derive(Clone, Default, PartialEq)]
pub struct Options {
    pub heads: Option<Range<usize>>,
    pub destination_head: Option<usize>,
    /// None, one for all heads, or one for each.
    pub casts: Vec<Cast>,
    pub rotary: Option<(Rotary, Option<usize>)>,
    pub backend: Option<Backend>,
}

struct Kept {
    plans: Vec<(Recipe, [Format; 2], Arc<Plan>)>,
    last_used: usize,
    added: usize,
}

impl Recipe {
    /// For `Pack` and `Unpack` alike, the plain format comes first.
    pub fn plan(&self, formats: [&Format; 2]) -> Result<Arc<Plan>> {
        if let Some(plan) = KEPT.try_lock().ok().and_then(|mut kept| kept.find(self, formats)) {
            return Ok(plan);
        }
        let plan = Arc::new(self.build(formats)?);
        if let Ok(mut kept) = KEPT.try_lock() {
            kept.add(self.clone(), formats.map(|&format| format), plan.clone());
        }
        Ok(plan)
    }

    #[cold]
    fn build(&self, [&from, &to]: [&Format; 2]) -> Result<Plan> {
        match *self {
            Self::Pack => Ok(Plan::pack(from, to.layout())?),
            Self::Unpack => Ok(Plan::unpack(from, to.layout())?),
            Self::Convert(ref options) => Ok(options.build(from, to)?),
            Self::ReshapeAndCache(cast) => Options { casts: Vec::from_iter(cast), ..Options::default() }
                .build(from, to)
                .map_err(|error| Refusal::worded(&error, message::of_reshape_and_cache)),
        }
    }
}

impl Options {
    fn build(&self, from: Format, to: Format) -> kvpack::Result<Plan> {
        let mut builder = Plan::builder(from, to);
        if self.heads.is_some() || self.destination_head.is_some() {
            let heads = self.heads.clone().unwrap_or(0..from.shape().heads);
            builder = builder.heads(heads, self.destination_head.unwrap_or(0));
        }
        builder = match self.casts[..] {
            [] => builder,
            [cast] => builder.cast(cast),
            _ => builder.cast_by_head(self.casts.clone()),
        };
        if let Some((rotary, channels)) = self.rotary {
            builder = builder.rotary(rotary, channels);
        }
        if let Some(backend) = self.backend {
            builder = builder.backend(backend);
        }
        builder.build()
    }
}

impl Kept {
    /// Layers come round in the same order, so the plan is most often the last one used or the one after it.
    fn find(&mut self, recipe: &Recipe, formats: [&Format; 2]) -> Option<Arc<Plan>> {
        let mut order = (self.last_used..self.plans.len()).chain(0..self.last_used);
        self.last_used =
            order.find(|&at| self.plans[at].0 == *recipe && self.plans[at].1.each_ref() == formats)?;
        Some(self.plans[self.last_used].2.clone())
    }

    /// Takes the place of the oldest, once there are enough.
    fn add(&mut self, recipe: Recipe, formats: [Format; 2], plan: Arc<Plan>) {
        self.last_used = self.added % KEPT_PLANS;
        self.added += 1;
        match self.plans.get_mut(self.last_used) {
            Some(oldest) => *oldest = (recipe, formats, plan),
            None => self.plans.push((recipe, formats, plan)),
        }
    }
}

//! Building plans, and keeping them for the calls that follow.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use kvpack::{Backend, Cast, Format, Plan, Rotary};
use pyo3::prelude::*;

use crate::cast::Casts;
use crate::error::{Refusal, Result, message_of_reshape_and_cache};

/// In units of about 3 KiB, of which a plan takes one for each of its casts.
const BUDGET: usize = 16_384;
/// What any plan counts as, so that there are never too many to search.
const LEAST_WEIGHT: usize = 16;

/// Only ever tried, never waited for: whoever finds it held, as a forked child might, builds a plan instead.
static CACHE: Mutex<PlanCache> = Mutex::new(PlanCache::EMPTY);
static BUILT: AtomicUsize = AtomicUsize::new(0);

/// How many plans the process has had to build.
#[pyfunction]
#[pyo3(name = "_plans_built")]
pub fn plans_built() -> usize {
    BUILT.load(Relaxed)
}

struct PlanCache {
    entries: Vec<(PlanKey, [Format; 2], Arc<Plan>)>,
    last_used: usize,
    weight: usize,
}

impl PlanCache {
    const EMPTY: Self = Self { entries: Vec::new(), last_used: 0, weight: 0 };

    /// A model's layers come round in order, so the search starts where the last one ended.
    fn find(&mut self, key: &PlanKey, formats: [&Format; 2]) -> Option<Arc<Plan>> {
        self.last_used = (self.last_used..self.entries.len()).chain(0..self.last_used).find(|&at| {
            let (known, known_formats, _) = &self.entries[at];
            known == key && known_formats.each_ref() == formats
        })?;
        Some(self.entries[self.last_used].2.clone())
    }

    /// When it is full it starts afresh, which costs each plan that is still in use one more build.
    fn add(&mut self, key: &PlanKey, formats: [&Format; 2], plan: &Arc<Plan>) {
        let weight = key.casts().len().max(LEAST_WEIGHT);
        if weight > BUDGET {
            return;
        }
        let entry = (key.clone(), formats.map(|&format| format), plan.clone());
        if self.weight + weight > BUDGET {
            // Each length of a chunk has a plan. A heavy one replaces its like, whose tables it shares.
            let is_like = |(known, ..): &(PlanKey, _, _)| weight > LEAST_WEIGHT && known == key;
            if let Some(at) = self.entries.iter().position(is_like) {
                (self.last_used, self.entries[at]) = (at, entry);
                return;
            }
            *self = Self::EMPTY;
        }
        (self.last_used, self.weight) = (self.entries.len(), self.weight + weight);
        self.entries.push(entry);
    }
}

/// All that a plan depends on, besides its formats.
#[derive(Clone, PartialEq)]
pub enum PlanKey {
    Pack,
    Unpack,
    Convert(Options),
    ReshapeAndCache(Option<Cast>),
}

#[derive(Clone, Default, PartialEq)]
pub struct Options {
    pub heads: Option<Range<usize>>,
    pub destination_head: Option<usize>,
    pub casts: Option<Casts>,
    pub rotary: Option<(Rotary, Option<usize>)>,
    pub backend: Option<Backend>,
}

impl PlanKey {
    /// For `Pack` and `Unpack` alike, the plain format comes first.
    pub fn plan(&self, formats: [&Format; 2]) -> Result<Arc<Plan>> {
        if let Some(plan) = CACHE.try_lock().ok().and_then(|mut cache| cache.find(self, formats)) {
            return Ok(plan);
        }
        let plan = Arc::new(self.build(formats)?);
        BUILT.fetch_add(1, Relaxed);
        if let Ok(mut cache) = CACHE.try_lock() {
            cache.add(self, formats, &plan);
        }
        Ok(plan)
    }

    fn casts(&self) -> &[Cast] {
        match self {
            Self::Pack | Self::Unpack => &[],
            Self::Convert(options) => options.casts(),
            Self::ReshapeAndCache(cast) => cast.as_slice(),
        }
    }

    #[cold]
    fn build(&self, [&from, &to]: [&Format; 2]) -> Result<Plan> {
        match *self {
            Self::Pack => Ok(Plan::pack(from, to.layout())?),
            Self::Unpack => Ok(Plan::unpack(from, to.layout())?),
            Self::Convert(ref options) => Ok(options.build(from, to)?),
            Self::ReshapeAndCache(cast) => {
                Options { casts: cast.map(|cast| [cast].into()), ..Options::default() }
                    .build(from, to)
                    .map_err(|error| Refusal::worded(&error, message_of_reshape_and_cache))
            }
        }
    }
}

impl Options {
    /// Those of the source, and the destination's first.
    pub fn heads(&self, source: &Format) -> (Range<usize>, usize) {
        (self.heads.clone().unwrap_or(0..source.shape().heads), self.destination_head.unwrap_or(0))
    }

    fn casts(&self) -> &[Cast] {
        self.casts.as_ref().map_or(&[], |casts| casts)
    }

    fn build(&self, from: Format, to: Format) -> kvpack::Result<Plan> {
        let mut builder = Plan::builder(from, to);
        if self.heads.is_some() || self.destination_head.is_some() {
            let (heads, first) = self.heads(&from);
            builder = builder.heads(heads, first);
        }
        builder = match *self.casts() {
            [] => builder,
            [cast] => builder.cast(cast),
            _ => builder.cast_by_head(self.casts().iter().copied()),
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

//! Building plans, and keeping them for the calls that follow.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kvpack::{Backend, Cast, Format, Plan, Rotary};
use pyo3::prelude::*;

use crate::cast::{self, Casts};
use crate::error::{Refusal, Result};
use crate::kept::Kept;
use crate::message;

/// In units of about 3 KiB, of which a plan takes one, and one more for each of its casts.
const BUDGET: usize = 16_384;

type Entry = (Recipe, [Format; 2], Arc<Plan>);

/// Only ever tried, never waited for: whoever finds it held, as a forked child might, builds a plan instead.
static KEPT: Mutex<Kept<Entry>> = Mutex::new(Kept::new(BUDGET));
static BUILT: AtomicUsize = AtomicUsize::new(0);

/// How many plans the process has had to build.
#[pyfunction]
#[pyo3(name = "_plans_built")]
pub fn plans_built() -> usize {
    BUILT.load(Relaxed)
}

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
    pub casts: Option<Casts>,
    pub rotary: Option<(Rotary, Option<usize>)>,
    pub backend: Option<Backend>,
}

impl Recipe {
    /// For `Pack` and `Unpack` alike, the plain format comes first.
    pub fn plan(&self, formats: [&Format; 2]) -> Result<Arc<Plan>> {
        let is_wanted = |(recipe, known, _): &Entry| recipe == self && known.each_ref() == formats;
        if let Ok(mut kept) = KEPT.try_lock()
            && let Some((.., plan)) = kept.find(is_wanted, || self.hash(formats))
        {
            return Ok(plan.clone());
        }
        let plan = Arc::new(self.build(formats)?);
        BUILT.fetch_add(1, Relaxed);
        if let Ok(mut kept) = KEPT.try_lock() {
            let entry = (self.clone(), formats.map(|&format| format), plan.clone());
            kept.add(entry, self.hash(formats), 1 + self.casts().len());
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

    fn hash(&self, formats: [&Format; 2]) -> u64 {
        let mut hasher = DefaultHasher::new();
        (std::mem::discriminant(self), formats).hash(&mut hasher);
        if let Self::Convert(Options { heads, destination_head, casts: _, rotary, backend }) = self {
            (heads, destination_head, rotary, backend.map(Backend::name)).hash(&mut hasher);
        }
        for cast in self.casts() {
            (std::mem::discriminant(cast), cast::scales(cast).map(f32::to_bits)).hash(&mut hasher);
        }
        hasher.finish()
    }

    #[cold]
    fn build(&self, [&from, &to]: [&Format; 2]) -> Result<Plan> {
        match *self {
            Self::Pack => Ok(Plan::pack(from, to.layout())?),
            Self::Unpack => Ok(Plan::unpack(from, to.layout())?),
            Self::Convert(ref options) => Ok(options.build(from, to)?),
            Self::ReshapeAndCache(cast) => {
                Options { casts: cast.map(|cast| Arc::new(vec![cast])), ..Options::default() }
                    .build(from, to)
                    .map_err(|error| Refusal::worded(&error, message::of_reshape_and_cache))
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

//! Running plans and attention: checking memory and requests, and walking the tiles.

mod attention;
mod buffer;
mod layers;
mod piece;
#[cfg(feature = "rayon")]
mod threads;
mod walk;

pub use buffer::{Buffer, BufferMut};
pub use layers::DryRun;
pub use piece::Piece;

use crate::attention::Work;
use crate::engine::Scratch;
use crate::plan::Plan;
use crate::request::Request;
use crate::tuning::{MIN_ATTENDED_BYTES, MIN_PIECE_BYTES};
use crate::{Error, Result};
use buffer::Memory;
use layers::{Layer, Layers};
use piece::SharedJob;

impl Plan {
    /// Converts the requested blocks of `cache` where they lie, or moves tokens within it.
    ///
    /// Where the request's two sides differ, every token is read before any is written. That needs formats in which each
    /// tile has the same bytes and, if a side is by slots, the same order and element type.
    ///
    /// A typed slice is checked against the source's element type.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), or the formats do not take the same memory, or do not allow such a move.
    pub fn run_in_place<'a>(
        &self,
        cache: impl Into<BufferMut<'a>>,
        request: impl Into<Request<'a>>,
    ) -> Result<()> {
        self.run_layer(None, cache.into().0, request.into())
    }

    /// Converts the requested tokens of `source` into `destination`.
    ///
    /// # Errors
    ///
    /// A buffer is short, [too long](crate::Format::elements), misaligned, of another type, or overlaps one that is
    /// written; the request does not suit the formats; or the scratch cannot be allocated. Nothing has been written.
    pub fn run<'a>(
        &self,
        source: impl Into<Buffer<'a>>,
        destination: impl Into<BufferMut<'a>>,
        request: impl Into<Request<'a>>,
    ) -> Result<()> {
        self.run_layer(Some(source.into().0), destination.into().0, request.into())
    }

    fn run_layer(&self, source: Option<Memory>, destination: Memory, request: Request) -> Result<()> {
        let (layer, mut scratch) =
            (Layer::new(self, source, destination, &request, 0, None)?, Scratch::default());
        layer.footprint()?;
        scratch.reserve(layer.scratch_bytes())?;
        // SAFETY: the caller's borrows last for the call, the footprint has no overlap, and nothing else has the layer.
        unsafe { piece::run(&[layer], piece::WHOLE, &mut scratch) };
        Ok(())
    }
}

/// Checked work that can be spread over threads: one request applied to many layers, or a step of
/// [attention](crate::Attention::job). Nothing is written until it runs.
///
/// Adding a layer checks it. One that is added again, with the same memory and conversion, is converted once.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// # let mut layers = vec![vec![0u16; format.elements()]; 3];
/// let plan = Plan::pack(format, Layout::Vec)?;
/// let mut job = Job::new(Request::blocks(&[2, 0]).with_tokens(101));
/// for layer in &mut layers {
///     job.add_in_place(&plan, layer)?;
/// }
/// job.run();
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job<'a>(Contents<'a>);

#[derive(Debug)]
enum Contents<'a> {
    /// The scratch is enough for any of the layers, so that running them cannot fail.
    Conversion(Layers<'a>, Scratch),
    Attention(Work<'a>),
}

impl<'a> Job<'a> {
    /// A job with no layers yet.
    pub fn new(request: impl Into<Request<'a>>) -> Self {
        Self(Contents::Conversion(Layers::new(request.into()), Scratch::default()))
    }

    /// Adds what [`Plan::run_in_place`] would do.
    ///
    /// # Errors
    ///
    /// As for that call, or the memory overlaps another layer's, or the job has 4,096 layers. The job is then as it was.
    pub fn add_in_place(&mut self, plan: &'a Plan, cache: impl Into<BufferMut<'a>>) -> Result<()> {
        self.add_layer(plan, None, cache.into().0)
    }

    /// Adds what [`Plan::run`] would do.
    ///
    /// # Errors
    ///
    /// As for that call, or memory that one layer writes overlaps another's, or the job has 4,096 layers. The job
    /// is then as it was.
    pub fn add(
        &mut self,
        plan: &'a Plan,
        source: impl Into<Buffer<'a>>,
        destination: impl Into<BufferMut<'a>>,
    ) -> Result<()> {
        self.add_layer(plan, Some(source.into().0), destination.into().0)
    }

    /// Does the work on the calling thread.
    pub fn run(mut self) {
        // SAFETY: the job holds the borrows, any overlap was refused, and this uses the job up.
        unsafe {
            match &mut self.0 {
                Contents::Conversion(layers, scratch) => piece::run(&layers.all, piece::WHOLE, scratch),
                Contents::Attention(work) => work.run(piece::WHOLE),
            }
        }
    }

    /// Cuts the work across layers, blocks and heads, for the caller's own threads.
    ///
    /// There is at least one piece, and fewer than `at_most` where the job is too small to gain from more.
    #[must_use = "the job is not done until every piece has run"]
    pub fn split(self, at_most: usize) -> Vec<Piece<'a>> {
        let least_bytes =
            if matches!(self.0, Contents::Attention(_)) { MIN_ATTENDED_BYTES } else { MIN_PIECE_BYTES };
        let count = self.worthwhile(least_bytes).min(at_most.max(1));
        piece::split(SharedJob::new(self.0), count)
    }

    /// How many pieces of so many bytes it can be cut into.
    fn worthwhile(&self, least_bytes: usize) -> usize {
        let (bytes, parts) = match &self.0 {
            Contents::Conversion(layers, _) => (piece::bytes(&layers.all), piece::parts(&layers.all)),
            Contents::Attention(work) => (work.positions(), work.parts()),
        };
        (bytes / least_bytes).min(parts).max(1)
    }

    fn add_layer(&mut self, plan: &'a Plan, source: Option<Memory>, destination: Memory) -> Result<()> {
        let Contents::Conversion(layers, scratch) = &mut self.0 else { return Err(Error::LayerInAttention) };
        layers.add(plan, source, destination, |layer| scratch.reserve(layer.scratch_bytes())).map(drop)
    }
}

//! Running checked layers, whole or in pieces.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::Contents;
use super::layers::Layer;
use crate::attention::Work;
use crate::engine::{Executor, Scratch};

/// A share of a [`Job`](super::Job) that no other piece touches. Run each once, on any thread, in any order.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// # let plan = Plan::pack(format, Layout::Vec)?;
/// # let mut cache = vec![0u16; format.elements()];
/// # let mut job = Job::new(&[2, 0]);
/// # job.add_in_place(&plan, &mut cache)?;
/// std::thread::scope(|scope| {
///     for piece in job.split(4) {
///         scope.spawn(|| piece.run());
///     }
/// });
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the cache is only partly converted until every piece has run"]
pub struct Piece<'a> {
    job: Arc<SharedJob<'a>>,
    /// Counted across the layers.
    parts: Range<usize>,
}

impl Piece<'_> {
    /// Does this piece's work on the calling thread.
    pub fn run(self) {
        // SAFETY: `split` gave these parts to this piece alone, and running it uses it up.
        unsafe { self.job.run([self.parts]) }
    }
}

/// A job that several threads work on.
#[derive(Debug)]
pub(super) enum SharedJob<'a> {
    Conversion {
        layers: Vec<Layer<'a>>,
        scratch_bytes: usize,
        /// For a thread that has kept none. Those that cannot allocate any take turns, so a job that has begun ends.
        spare: Mutex<Scratch>,
    },
    Attention(Work<'a>),
}

impl<'a> SharedJob<'a> {
    pub fn new(contents: Contents<'a>) -> Self {
        match contents {
            Contents::Conversion(layers, spare) => Self::Conversion {
                layers: layers.all,
                scratch_bytes: spare.bytes(),
                spare: Mutex::new(spare),
            },
            Contents::Attention(work) => Self::Attention(work),
        }
    }

    /// How many parts there are to share out. Those of attention differ in size, so its positions stand for them.
    pub fn parts(&self) -> usize {
        match self {
            Self::Conversion { layers, .. } => parts(layers),
            Self::Attention(work) => work.positions(),
        }
    }

    /// # Safety
    ///
    /// No other call may be given any of these parts.
    pub unsafe fn run(&self, ranges: impl IntoIterator<Item = Range<usize>>) {
        let (layers, scratch_bytes, shared) = match self {
            Self::Conversion { layers, scratch_bytes, spare } => (layers, *scratch_bytes, spare),
            // SAFETY: the job checked the work and holds its borrows, and the caller holds the parts.
            Self::Attention(work) => return unsafe { work.run(ranges) },
        };
        let (mut own, mut spare) = (Scratch::kept(scratch_bytes), None);
        if own.is_none() {
            spare = shared.try_lock().ok();
        }
        let scratch = if let Some(spare) = &mut spare {
            spare
        } else if own.get_or_insert_default().reserve(scratch_bytes).is_ok() {
            own.get_or_insert_default()
        } else {
            &mut **spare.insert(shared.lock().unwrap_or_else(PoisonError::into_inner))
        };
        // SAFETY: the layers are those of one job, which checked them, and the caller holds the parts.
        unsafe { run(layers, ranges, scratch) }
    }
}

pub(super) fn parts(layers: &[Layer]) -> usize {
    layers.last().map_or(0, Layer::parts_end)
}

pub(super) fn bytes(layers: &[Layer]) -> usize {
    layers.last().map_or(0, Layer::bytes_end)
}

pub(super) fn split(job: SharedJob, count: usize) -> Vec<Piece> {
    let parts = job.parts();
    let boundary = |piece: usize| piece * (parts / count) + piece.min(parts % count);
    let job = Arc::new(job);
    (0..count).map(|piece| Piece { job: job.clone(), parts: boundary(piece)..boundary(piece + 1) }).collect()
}

/// All the parts of any job.
pub(super) const WHOLE: [Range<usize>; 1] = [Range { start: 0, end: usize::MAX }];

/// Runs ranges of parts. Each is prefetched while the one before ends.
///
/// # Safety
///
/// The layers' buffers must still be borrowed, and no memory that a layer writes may be in another buffer. No other
/// call may be given any of these parts.
pub(super) unsafe fn run(
    layers: &[Layer],
    ranges: impl IntoIterator<Item = Range<usize>>,
    scratch: &mut Scratch,
) {
    let (bytes, mut executor) = (bytes(layers), Executor::new(scratch));
    for parts in ranges {
        let first = layers.partition_point(|layer| layer.parts_before <= parts.start).saturating_sub(1);
        for layer in layers[first..].iter().take_while(|layer| layer.parts_before < parts.end) {
            let own = parts.start.saturating_sub(layer.parts_before)
                ..layer.parts().min(parts.end - layer.parts_before);
            if !own.is_empty() {
                // SAFETY: `Layer::new` checked that the buffers hold their formats and that the request is within
                // them. Different parts write different bytes, and a run of slots that streams settles before the next.
                // Within one cache, the moves know whether the blocks that are read and written are apart.
                layer.walk(own, bytes, |task| unsafe { executor.push(task) });
            }
        }
    }
    executor.finish();
}

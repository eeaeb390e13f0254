//! Decode attention over a paged cache: its options, its batches, and the division of its work.

mod batch;
mod builder;
mod reference;
mod work;

pub use batch::Batch;
pub use builder::AttentionBuilder;
pub(crate) use work::{Tensors, Work};

use crate::arch::{Kernels, Matrix};
use crate::format::{DType, Format};
use crate::select::Backend;

/// One layer's decode attention, which reads a paged cache in whatever layout it has.
///
/// Build it once, then [`run`](Self::run) it at each step, from any number of threads.
///
/// ```
/// # use kvpack::{half::bf16, *};
/// let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
/// let attention = Attention::builder(format, 8, DType::Bf16).build()?;
///
/// // Two requests, of 100 tokens and of 3. Each has one token to attend for, with 8 heads of 64.
/// let batch = Batch::new(&[5, 2, 7, -1], &[100, 3]);
/// let (cache, query) = (vec![bf16::ONE; format.elements()], vec![bf16::ONE; 2 * 8 * 64]);
/// let mut output = vec![bf16::ZERO; 2 * 8 * 64];
/// attention.run(&query, &cache, batch, &mut output)?;
/// assert!(output.iter().all(|&value| value == bf16::ONE));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    pub(crate) format: Format,
    pub(crate) query_heads: usize,
    /// The query, and the output.
    pub(crate) rows: [HeadRows; 2],
    scale: f32,
    window: usize,
    soft_cap: Option<f32>,
    /// None, or one for each query head.
    sinks: Vec<f32>,
    /// Those of the keys and the values: none, one for all heads, or one for each.
    scales: Vec<[f32; 2]>,
    backend: Backend,
    kernels: &'static Kernels,
    matrices: [Matrix; 2],
}

/// How a `[tokens, query_heads, channels]` tensor lies, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadRows {
    pub dtype: DType,
    pub channels: usize,
    pub token: usize,
    pub head: usize,
}

impl Attention {
    /// Attention over a cache of this format, for queries and outputs of `dtype`: f16, bf16 or f32.
    ///
    /// Neighbouring query heads share a KV head, so their number must be a multiple of the cache's.
    pub fn builder(cache: Format, query_heads: usize, dtype: DType) -> AttentionBuilder {
        AttentionBuilder::new(cache, query_heads, dtype)
    }

    /// The backend that does the work.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The query heads for each KV head.
    fn group(&self) -> usize {
        self.query_heads / self.format.shape().heads
    }

    /// What a head's keys and values are multiplied by.
    fn scales(&self, head: usize) -> [f32; 2] {
        self.scales.get(head).or(self.scales.first()).copied().unwrap_or([1.0; 2])
    }

    /// The tokens that the query at this position sees.
    fn visible(&self, position: usize) -> std::ops::Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }
}

//! How much is moved, and of which model's cache.

use kvpack::{Backend, DType};

/// One layer of a model's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `kvpack::Shape`")]
pub struct Model {
    pub dtype: DType,
    pub heads: usize,
    pub block_size: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl Model {
    /// Qwen3-0.6B's, at the tuned block size.
    pub const QWEN3: Self =
        Self { dtype: DType::Bf16, heads: 8, block_size: 64, key_dim: 128, value_dim: 128 };
}

/// The size of a request, and of the cache that its blocks are drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// The name in flags and records.
    pub name: &'static str,
    /// The layers, all in one job.
    pub layers: usize,
    /// The request's tokens, or one block's if that is more.
    pub tokens: usize,
    /// The tokens that a layer has room for, at least.
    pub capacity: usize,
    /// Whether the same memory is used again and again, so that it stays in the CPU's caches.
    pub hot: bool,
}

impl Workload {
    /// A prompt of 9,216 tokens.
    pub const LONG: Self = Self { name: "long", layers: 28, tokens: 9216, capacity: 160 * 64, hot: false };
    /// A prompt of 1,024 tokens.
    pub const MEDIUM: Self = Self { name: "medium", tokens: 1024, ..Self::LONG };
    /// One block of every layer.
    pub const SHORT: Self = Self { name: "short", tokens: 1, ..Self::LONG };
    /// Twelve blocks of one layer, 3 MiB, which most CPUs hold only in their last-level cache.
    pub const WARM: Self = Self { name: "warm", tokens: 12 * 64, ..Self::HOT };
    /// One block of one layer.
    pub const HOT: Self = Self { name: "hot", layers: 1, tokens: 1, capacity: 1, hot: true };

    /// The workloads that the main cases run on.
    pub const STANDARD: [Self; 5] = [Self::LONG, Self::MEDIUM, Self::SHORT, Self::WARM, Self::HOT];

    /// Requests that differ only in length, to show how time grows with it.
    pub const LINEAR: [Self; 3] =
        [Self::linear("1k", 1_000), Self::linear("10k", 10_000), Self::linear("100k", 100_000)];

    /// Whether the backend is worth timing here unasked. The reference takes many seconds on a prompt.
    pub fn suits(&self, backend: Backend) -> bool {
        (self.hot && self.tokens == 1) || backend != Backend::Scalar
    }

    const fn linear(name: &'static str, tokens: usize) -> Self {
        Self { name, layers: 2, tokens, capacity: 112_000, hot: false }
    }
}

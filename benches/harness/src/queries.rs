//! The queries of attention's benchmarks, and its output.

use fastrand::Rng;
use kvpack::half::{bf16, f16};
use kvpack::{Attention, Backend, Batch, Buffer, BufferMut, Cast, DType, Format};

use crate::memory::Pattern;

/// What attends to a request's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queries {
    /// The query heads for each KV head.
    pub group: usize,
    /// The request's last tokens, which have queries.
    pub tokens: usize,
}

/// The same queries for every layer, and room for one layer's output.
#[derive(Debug)]
pub(crate) struct Step {
    format: Format,
    queries: Queries,
    dtype: DType,
    query: Vec<u8>,
    output: Vec<u8>,
}

impl Step {
    /// What rounding to bf16 can change an output by, as a share of the largest.
    pub const TOLERANCE: f32 = 1.0 / 128.0;

    pub fn new(format: Format, queries: Queries, rng: &mut Rng) -> Self {
        let dtype = if format.dtype().size() == 1 { DType::Bf16 } else { format.dtype() };
        let shape = format.shape();
        let rows = |channels| vec![0; queries.tokens * shape.heads * queries.group * channels * dtype.size()];
        let mut query = rows(shape.key_dim);
        Pattern::typical(dtype, rng).fill(&mut query);
        Self { format, queries, dtype, query, output: rows(shape.value_dim) }
    }

    pub fn attention(&self, backend: Backend) -> kvpack::Result<Attention> {
        let (shape, is_narrow) = (self.format.shape(), self.format.dtype().size() == 1);
        // Typical values then give scores that spread as a model's do.
        let scale = 0.2 / (shape.key_dim as f32).sqrt();
        let builder = Attention::builder(self.format, shape.heads * self.queries.group, self.dtype);
        let builder = if is_narrow { builder.cast(Cast::Round) } else { builder };
        builder.scale(scale).backend(backend).build()
    }

    pub fn run(
        &mut self,
        attention: &Attention,
        cache: Buffer,
        blocks: &[usize],
        tokens: usize,
        threads: usize,
    ) -> kvpack::Result<()> {
        let (lengths, starts) = ([tokens], [0, self.queries.tokens]);
        let batch = Batch::new(blocks, &lengths).with_query_starts(&starts);
        let (query, output) =
            (Buffer::from_bytes(&self.query, None), BufferMut::from_bytes(&mut self.output, None));
        attention.job(query, cache, batch, output)?.run_on_threads(threads);
        Ok(())
    }

    /// The last output, which is then replaced by NaN.
    pub fn take_output(&mut self) -> Vec<f32> {
        let number = |bytes: &[u8]| match *bytes {
            [a, b] if self.dtype == DType::F16 => f16::from_ne_bytes([a, b]).to_f32(),
            [a, b] => bf16::from_ne_bytes([a, b]).to_f32(),
            _ => f32::from_ne_bytes(bytes.try_into().expect("an output has 2 or 4 bytes")),
        };
        let numbers = self.output.chunks(self.dtype.size()).map(number).collect();
        self.output.fill(0xff);
        numbers
    }
}

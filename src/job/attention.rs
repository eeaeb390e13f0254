//! Checking attention's buffers, and making a job of it.

use super::buffer::Memory;
use super::{Buffer, BufferMut, Contents, Job};
use crate::attention::{Attention, Batch, HeadRows, Tensors, Work};
use crate::format::{Half, Region};
use crate::{Error, Result};

impl Attention {
    /// Writes the batch's attention to `output`, on the calling thread.
    ///
    /// `query` is `[tokens, query_heads, key_dim]`, and `output` is `[tokens, query_heads, value_dim]`. The cache must
    /// already hold the keys and values of those tokens. It keeps up to 64 MiB of working memory, so a batch like
    /// an earlier one allocates nothing.
    ///
    /// # Errors
    ///
    /// The batch's lists do not go together or name a block that is not in the cache; a buffer has the wrong length,
    /// type or alignment; the output overlaps another; or memory cannot be allocated. Nothing has been written.
    pub fn run<'a>(
        &self,
        query: impl Into<Buffer<'a>>,
        cache: impl Into<Buffer<'a>>,
        batch: Batch<'_>,
        output: impl Into<BufferMut<'a>>,
    ) -> Result<()> {
        self.job(query.into(), cache.into(), batch, output.into()).map(Job::run)
    }

    /// Checks what [`run`](Self::run) would do, and gives it as a job for many threads. Even one request is shared out.
    ///
    /// On one backend, a request gets the same bits whatever its batch and however the job is run.
    ///
    /// # Errors
    ///
    /// As for `run`.
    pub fn job<'a>(
        &'a self,
        query: impl Into<Buffer<'a>>,
        cache: impl Into<Buffer<'a>>,
        batch: Batch<'_>,
        output: impl Into<BufferMut<'a>>,
    ) -> Result<Job<'a>> {
        let (query, cache, output) = (query.into().0, cache.into().0, output.into().0);
        cache.check_type(self.format.dtype(), "cache")?;
        cache.check_bounds(&self.format, "cache")?;
        let tokens = batch.tokens()?;
        let read = self.check_rows(&query, self.rows[0], tokens, &batch, "query")?;
        let written = self.check_rows(&output, self.rows[1], tokens, &batch, "output")?;
        let (regions, size) = (self.format.regions(), self.format.dtype().size());
        let [keys, values] =
            Half::BOTH.map(|half| Some(regions[half]?.in_memory(cache.bytes[half].addr(), size)));
        for (other, region) in [("query", read), ("cache", keys), ("cache", values)] {
            if let (Some(written), Some(region)) = (written, region)
                && written.overlaps(&region)?
            {
                return Err(Error::OverlappingOutput { other });
            }
        }
        let tensors = Tensors {
            query: query.bytes[0].cast(),
            cache: cache.bytes.map(<*mut _>::cast),
            output: output.bytes[0].cast(),
        };
        Ok(Job(Contents::Attention(Work::new(self, &batch, tensors)?)))
    }

    /// Checks the query or the output, and gives the bytes of its first `tokens`, if there are any.
    fn check_rows(
        &self,
        memory: &Memory,
        rows: HeadRows,
        tokens: usize,
        batch: &Batch,
        side: &'static str,
    ) -> Result<Option<Region>> {
        let (address, size) = (memory.bytes[0].addr(), rows.dtype.size());
        memory.check_type(rows.dtype, side)?;
        memory.check_count(1, side)?;
        let len = memory.bytes[0].len() / size;
        let axes = [("head", self.query_heads, rows.head), ("token", tokens, rows.token)];
        let region = (tokens > 0).then(|| Region::of_rows(rows.channels, axes)).transpose()?;
        let needed = region.map_or(0, |region| region.end());
        // Without gaps or query starts, a longer one has tokens that no request would attend for.
        let is_dense = self.query_heads * rows.channels == rows.token;
        if len < needed || (len > needed && is_dense && !batch.allows_padding()) {
            return Err(Error::QueryLength { side, len, tokens, needed });
        }
        if needed > 0 && !address.is_multiple_of(size) {
            return Err(Error::Misaligned { side, address, alignment: size });
        }
        Ok(region.map(|region| region.in_memory(address, size)))
    }
}

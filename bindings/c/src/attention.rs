//! Decode attention.

use std::ffi::c_char;
use std::sync::Arc;

use kvpack::{Attention, Batch, Cast, Format, Job};

use crate::arguments::{constant, growable, list, output, refuse_if, required};
use crate::backend;
use crate::buffer::{kvpack_buffer, kvpack_const_buffer};
use crate::format::{DTYPES, kvpack_format};
use crate::job::kvpack_job;
use crate::status::{Result, boundary, kvpack_status};

/// One layer's decode attention over a cache of any format. Any number of threads may run it at once.
pub struct kvpack_attention(Arc<Attention>);

/// What attends to a cache. Zero is the default of each field after `dtype`.
#[repr(C)]
pub struct kvpack_attention_options {
    /// sizeof(kvpack_attention_options)
    pub struct_size: usize,
    /// A multiple of the cache's heads. Neighbouring query heads share one of those.
    pub query_heads: usize,
    /// The query's KVPACK_DTYPE_* constant: F16, BF16 or F32.
    pub dtype: u32,
    /// The output's, if it differs.
    pub output_dtype: u32,
    /// The elements from one token of the query to the next, if there are gaps between them.
    pub query_stride: usize,
    /// The same for the output.
    pub output_stride: usize,
    /// What each product of a query and a key is multiplied by, in place of 1 / sqrt(key_dim).
    pub scale: f32,
    /// Turns each scaled score into soft_cap * tanh(score / soft_cap).
    pub soft_cap: f32,
    /// How many tokens a query sees, its own included.
    pub window: usize,
    /// If not NULL, a logit for each query head, which takes its share of the softmax and adds no value.
    pub sinks: *const f32,
    /// What the keys of an 8-bit cache are multiplied by. Such a cache needs its scales, even if they are 1.
    pub key_scales: *const f32,
    /// The same for its values.
    pub value_scales: *const f32,
    /// The length of each of those: 1, or the cache's heads.
    pub scale_count: usize,
    /// If not NULL, the name of a backend to force.
    pub backend: *const c_char,
}

/// The requests of one step of attention.
#[repr(C)]
pub struct kvpack_batch {
    /// sizeof(kvpack_batch)
    pub struct_size: usize,
    /// How many there are.
    pub requests: usize,
    /// For each, a row of `width` block ids. Only the entries of blocks that a query sees are read.
    pub block_tables: *const i32,
    /// The length of such a row.
    pub width: usize,
    /// For each, its tokens, its queries' own included.
    pub lengths: *const i32,
    /// If not NULL, where each request's tokens start in the query, and then where the last one's end. Otherwise each
    /// has one. Several are causal among themselves.
    pub query_starts: *const i32,
}

impl kvpack_attention_options {
    /// # Safety
    ///
    /// Each pointer in the options must be null, or point to what the header says.
    unsafe fn build(&self, format: Format) -> Result<Attention> {
        let dtype = |code, name| constant(code, DTYPES, name, "KVPACK_DTYPE");
        let strides = |stated: usize, channels: usize| {
            [if stated == 0 { self.query_heads.saturating_mul(channels) } else { stated }, channels]
        };
        let mut builder = Attention::builder(format, self.query_heads, dtype(self.dtype, "options->dtype")?)
            .strides(
                strides(self.query_stride, format.shape().key_dim),
                strides(self.output_stride, format.shape().value_dim),
            );
        if self.output_dtype != 0 {
            builder = builder.output(dtype(self.output_dtype, "options->output_dtype")?);
        }
        if self.scale != 0.0 {
            builder = builder.scale(self.scale);
        }
        if self.soft_cap != 0.0 {
            builder = builder.soft_cap(self.soft_cap);
        }
        if self.window != 0 {
            builder = builder.window(self.window);
        }
        let has_scales = !self.key_scales.is_null() || !self.value_scales.is_null();
        refuse_if(has_scales && self.scale_count == 0, "the options' scales need scale_count")?;
        // SAFETY: C promises that the pointers in its struct are valid, with these lengths.
        unsafe {
            if !self.sinks.is_null() {
                builder =
                    builder.sinks(list(self.sinks, self.query_heads, "options->sinks")?.iter().copied());
            }
            if !self.backend.is_null() {
                builder = builder.backend(backend::named(self.backend)?);
            }
            let keys = list(self.key_scales, self.scale_count, "options->key_scales")?;
            let values = list(self.value_scales, self.scale_count, "options->value_scales")?;
            let cast = |head: usize| Cast::Dequantize { key_scale: keys[head], value_scale: values[head] };
            builder = match self.scale_count {
                0 => builder,
                1 => builder.cast(cast(0)),
                heads => builder.cast_by_head((0..heads).map(cast)),
            };
        }
        Ok(builder.build()?)
    }
}

/// # Safety
///
/// The batch must be as the header says, and the buffers must stay valid for `'a`.
unsafe fn checked<'a>(
    attention: &'a Attention,
    query: kvpack_const_buffer,
    cache: kvpack_const_buffer,
    batch: *const kvpack_batch,
    output: kvpack_buffer,
) -> Result<Job<'a>> {
    // SAFETY: the caller passes on C's pointers, whose lists have these lengths.
    unsafe {
        let kvpack_batch { requests, block_tables, width, lengths, query_starts, .. } =
            growable(batch, "batch")?;
        let tables = list(block_tables, requests.saturating_mul(width), "batch->block_tables")?;
        let mut batch = Batch::new(tables, list(lengths, requests, "batch->lengths")?);
        if !query_starts.is_null() {
            batch = batch.with_query_starts(list(query_starts, requests + 1, "batch->query_starts")?);
        }
        Ok(attention.job(query.borrow("query")?, cache.borrow("cache")?, batch, output.borrow("output")?)?)
    }
}

/// Makes attention over a cache of this format. After an error `*attention` is NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_attention_new(
    cache: *const kvpack_format,
    options: *const kvpack_attention_options,
    attention: *mut *mut kvpack_attention,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        let attention = output(attention, "attention")?.write(std::ptr::null_mut());
        let built = growable(options, "options")?.build(kvpack_format::read(cache, "cache")?)?;
        *attention = Box::into_raw(Box::new(kvpack_attention(Arc::new(built))));
        Ok(())
    })
}

/// Frees attention; NULL is ignored. Its jobs keep working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_attention_free(attention: *mut kvpack_attention) {
    if !attention.is_null() {
        // SAFETY: it came from `kvpack_attention_new`, and C gives it up.
        drop(unsafe { Box::from_raw(attention) });
    }
}

/// Writes the batch's attention to `output`, on the calling thread.
///
/// `query` is [tokens, query_heads, key_dim], and `output` is [tokens, query_heads, value_dim].
#[must_use]
#[unsafe(no_mangle)]
#[allow(rustdoc::broken_intra_doc_links, reason = "they are shapes")]
pub unsafe extern "C" fn kvpack_attend(
    attention: *const kvpack_attention,
    query: kvpack_const_buffer,
    cache: kvpack_const_buffer,
    batch: *const kvpack_batch,
    output: kvpack_buffer,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        checked(&required(attention, "attention")?.0, query, cache, batch, output).map(Job::run)
    })
}

/// Checks what kvpack_attend would do, and makes a job of it, for kvpack_job_split. The buffers must stay valid until
/// the job ends. After an error `*job` is NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_attention_job(
    attention: *const kvpack_attention,
    query: kvpack_const_buffer,
    cache: kvpack_const_buffer,
    batch: *const kvpack_batch,
    output: kvpack_buffer,
    job: *mut *mut kvpack_job,
) -> kvpack_status {
    // SAFETY: the header's contract. The job keeps the attention alive for longer than its work.
    boundary(|| unsafe {
        let job = self::output(job, "job")?.write(std::ptr::null_mut());
        let attention = required(attention, "attention")?.0.clone();
        *job = kvpack_job::boxed(checked(&*Arc::as_ptr(&attention), query, cache, batch, output)?, attention);
        Ok(())
    })
}

//! The options of attention.

use super::{Attention, HeadRows};
use crate::arch::{MOST_CHANNELS, Matrix};
use crate::format::{DType, Format, Half};
use crate::plan::{Cast, Casts};
use crate::select::Backend;
use crate::{Error, Result};

/// The options of an [`Attention`], from [`Attention::builder`].
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 8, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// let fp8 = Format::fused(DType::F8E4M3, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
/// let attention = Attention::builder(fp8, 8, DType::Bf16)
///     .cast(Cast::Dequantize { key_scale: 0.02, value_scale: 0.3 })
///     .window(1024)
///     .build()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the attention"]
pub struct AttentionBuilder {
    format: Format,
    query_heads: usize,
    dtypes: [DType; 2],
    strides: Option<[[usize; 2]; 2]>,
    scale: Option<f32>,
    window: usize,
    soft_cap: Option<f32>,
    sinks: Option<Vec<f32>>,
    casts: Casts,
    backend: Option<Backend>,
}

impl AttentionBuilder {
    pub(super) fn new(format: Format, query_heads: usize, dtype: DType) -> Self {
        Self {
            format,
            query_heads,
            dtypes: [dtype; 2],
            strides: None,
            scale: None,
            window: usize::MAX,
            soft_cap: None,
            sinks: None,
            casts: Casts::Alike(None),
            backend: None,
        }
    }

    /// What each product of a query and a key is multiplied by, in place of `1 / sqrt(key_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Has each query see only this many tokens, its own included.
    pub fn window(self, tokens: usize) -> Self {
        Self { window: tokens, ..self }
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// A logit for each query head, which takes its share of the softmax and adds no value.
    pub fn sinks(self, logits: impl IntoIterator<Item = f32>) -> Self {
        Self { sinks: Some(logits.into_iter().collect()), ..self }
    }

    /// The [`Cast::Dequantize`] of an 8-bit cache, which needs one. [`Cast::Round`] stands for scales of 1.
    pub fn cast(self, cast: Cast) -> Self {
        Self { casts: Casts::Alike(Some(cast)), ..self }
    }

    /// In place of [`cast`](Self::cast), one for each KV head.
    pub fn cast_by_head(self, casts: impl IntoIterator<Item = Cast>) -> Self {
        Self { casts: Casts::ByHead(casts.into_iter().collect()), ..self }
    }

    /// Gives the output another type than the query's.
    pub fn output(self, dtype: DType) -> Self {
        Self { dtypes: [self.dtypes[0], dtype], ..self }
    }

    /// For tensors with gaps, such as the queries within a fused projection: the elements from one token to the next,
    /// and from one head to the next.
    pub fn strides(self, query: [usize; 2], output: [usize; 2]) -> Self {
        Self { strides: Some([query, output]), ..self }
    }

    /// Forces a backend, in place of `KVPACK_BACKEND`'s or the fastest for this cache and these heads.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Checks the options against the format, and picks the kernels.
    ///
    /// # Errors
    ///
    /// The cache is latent, holds raw bits or has heads of over 512 channels; the query heads are no multiple of its
    /// own; an option has no meaning; the cast does not suit the cache; or the backend cannot run here.
    pub fn build(self) -> Result<Attention> {
        let (format, shape, query_heads) = (self.format, self.format.shape(), self.query_heads);
        if shape.is_latent() {
            return Err(Error::LatentCache { action: "attended to" });
        }
        let scale = self.scale.unwrap_or((shape.key_dim as f32).sqrt().recip());
        self.check(scale)?;
        let scales = match self.casts {
            Casts::Alike(None) => Vec::new(),
            casts => casts.scales(format.dtype(), DType::F32, shape.heads)?,
        };
        let overflow = Error::Overflow { what: "the size of a token's queries" };
        query_heads.checked_mul(4 * shape.row()).ok_or(overflow)?;
        let rows = [0, 1].map(|side| {
            let channels = [shape.key_dim, shape.value_dim][side];
            let [token, head] =
                self.strides.map_or([query_heads * channels, channels], |strides| strides[side]);
            HeadRows { dtype: self.dtypes[side], channels, token, head }
        });
        let backend = match self.backend {
            Some(forced) => forced,
            None => Backend::for_attention(format.dtype(), query_heads / shape.heads)?,
        };
        backend.enable()?;
        let kernels = backend.kernels()?;
        Ok(Attention {
            format,
            query_heads,
            rows,
            scale,
            window: self.window,
            soft_cap: self.soft_cap,
            sinks: self.sinks.unwrap_or_default(),
            scales,
            backend,
            kernels,
            matrices: Half::BOTH.map(|half| Matrix::new(&kernels.attention, &format, half, self.dtypes[0])),
        })
    }

    fn check(&self, scale: f32) -> Result<()> {
        let refuse = |option, value: &dyn ToString, rule: &str| {
            Err(Error::InvalidAttention { option, value: value.to_string(), rule: rule.to_owned() })
        };
        let (shape, held, heads) = (self.format.shape(), self.format.dtype(), self.query_heads);
        if held.is_bits() {
            return refuse("the cache's type", &held, "state the dtype that those bits stand for");
        }
        match (held.size(), matches!(self.casts, Casts::Alike(None))) {
            (1, true) => {
                return refuse("the cache's type", &held, "give its scales, with a Dequantize as the cast");
            }
            (2.., false) => return refuse("the cache's type", &held, "only a cache of 8 bits takes a cast"),
            _ => {}
        }
        for (option, dtype) in [("the query's type", self.dtypes[0]), ("the output's type", self.dtypes[1])] {
            if !matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) {
                return refuse(option, &dtype, "it must be f16, bf16 or f32");
            }
        }
        for (option, channels) in [("key_dim", shape.key_dim), ("value_dim", shape.value_dim)] {
            if channels > MOST_CHANNELS {
                return refuse(option, &channels, &format!("attention takes at most {MOST_CHANNELS}"));
            }
        }
        if heads == 0 || !heads.is_multiple_of(shape.heads) {
            let rule = format!("it must be a positive multiple of the cache's {} heads", shape.heads);
            return refuse("the number of query heads", &heads, &rule);
        }
        if !(-1e30..=1e30).contains(&scale) {
            return refuse("the scale", &scale, "it must be from -1e30 to 1e30");
        }
        if self.window == 0 {
            return refuse("the window", &0, "it counts the query's own token, so leave it out for none");
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !(1e-30..=1e30).contains(cap)) {
            return refuse("the soft cap", &cap, "it must be from 1e-30 to 1e30, so leave it out for none");
        }
        let Some(sinks) = &self.sinks else { return Ok(()) };
        if sinks.len() != heads {
            return refuse(
                "the number of sinks",
                &sinks.len(),
                &format!("each of the {heads} query heads has one"),
            );
        }
        match sinks.iter().find(|&&sink| sink.is_nan() || sink > 1e30) {
            Some(sink) => refuse("a sink", sink, "it must be a number, and at most 1e30"),
            None => Ok(()),
        }
    }
}

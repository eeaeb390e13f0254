//! Changes of element type.

use crate::format::DType;
use crate::{Error, Result};

/// Permission to change the element type, and how. Without one, a plan moves bits and computes nothing.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// let fp8 = Format::fused(DType::F8E4M3, shape, Order::HeadMajor)?;
/// let plan = Plan::builder(format, fp8).cast(Cast::Quantize { key_scale: 0.02, value_scale: 0.3 }).build()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cast {
    /// Between f16, bf16 and f32, rounding to nearest even: too large a value becomes infinite. From fp8 to those,
    /// exactly. Between fp8 types, saturating and rounding to nearest even. NaN stays NaN.
    Round,
    /// From f16, bf16 or f32 to fp8: multiply in f32 by `1 / scale`, saturate, and round to nearest even.
    /// NaN becomes the largest positive value.
    Quantize {
        /// The scale of the keys, and of a latent cache.
        key_scale: f32,
        /// The scale of the values.
        value_scale: f32,
    },
    /// From fp8 to f16, bf16 or f32: widen to f32, multiply by the scale, and round to nearest even.
    Dequantize {
        /// The scale of the keys, and of a latent cache.
        key_scale: f32,
        /// The scale of the values.
        value_scale: f32,
    },
}

/// The casts that a plan was asked for.
#[derive(Clone, Debug)]
pub(super) enum Casts {
    Alike(Option<Cast>),
    ByHead(Vec<Cast>),
}

impl Casts {
    /// Checks that each leads from one type to the other, and gives its scales.
    pub fn scales(&self, from: DType, to: DType, heads: usize) -> Result<Vec<[f32; 2]>> {
        match self {
            Self::Alike(cast) => Ok(Vec::from_iter(scales(*cast, from, to)?)),
            Self::ByHead(casts) if casts.len() != heads => {
                Err(Error::CastCount { casts: casts.len(), heads })
            }
            Self::ByHead(casts) => {
                casts.iter().map(|&cast| Ok(scales(Some(cast), from, to)?.unwrap_or([1.0; 2]))).collect()
            }
        }
    }
}

fn scales(cast: Option<Cast>, from: DType, to: DType) -> Result<Option<[f32; 2]>> {
    let rule = match (cast, from.fp8().is_some(), to.fp8().is_some()) {
        (None | Some(Cast::Round), ..) if from == to => return Ok(None),
        _ if from.is_bits() => "raw bits cannot be cast",
        _ if to.is_bits() => "raw bits cannot be the result of a cast",
        (Some(Cast::Quantize { key_scale, value_scale }), false, true)
        | (Some(Cast::Dequantize { key_scale, value_scale }), true, false) => {
            return Ok(Some([usable("key", key_scale)?, usable("value", value_scale)?]));
        }
        (_, false, true) => "it loses precision, so ask for it with a quantising cast and its scales",
        (Some(Cast::Round), ..) => return Ok(None),
        (_, true, false) => {
            "ask for it with a dequantising cast and its scales or, if it has none, a rounding cast"
        }
        (None, ..) => "it changes the bits, so ask for it with a rounding cast",
        (Some(_), ..) => "scales apply only when quantising to fp8 from a wider type, or dequantising back",
    };
    Err(Error::InvalidCast { from, to, rule })
}

fn usable(half: &'static str, scale: f32) -> Result<f32> {
    let usable = scale > 0.0 && scale.is_normal() && scale.recip().is_normal();
    if usable { Ok(scale) } else { Err(Error::InvalidScale { half, scale }) }
}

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
    /// Between f16, bf16 and f32, rounding to nearest even. Too large a value becomes infinite, and NaN
    /// stays NaN.
    Round,
    /// From f16, bf16 or f32 to fp8: multiply in f32 by `1 / scale`, saturate, and round to nearest even.
    /// NaN becomes the largest positive value.
    Quantize {
        /// The scale of the keys, and of a latent cache.
        key_scale: f32,
        /// The scale of the values.
        value_scale: f32,
    },
}

/// Checks that `cast` leads from one type to the other, and gives the factors for keys and values.
pub(super) fn factors(cast: Option<Cast>, from: DType, to: DType) -> Result<[f32; 2]> {
    let is_wide = |dtype| matches!(dtype, DType::F16 | DType::Bf16 | DType::F32);
    let is_fp8 = |dtype| matches!(dtype, DType::F8E4M3 | DType::F8E5M2);
    let rule = match cast {
        None | Some(Cast::Round) if from == to => return Ok([1.0; 2]),
        Some(Cast::Round) if is_wide(from) && is_wide(to) => return Ok([1.0; 2]),
        Some(Cast::Quantize { key_scale, value_scale }) if is_wide(from) && is_fp8(to) => {
            return Ok([reciprocal("key", key_scale)?, reciprocal("value", value_scale)?]);
        }
        _ if !is_wide(from) => "only f16, bf16 and f32 can be cast",
        _ if is_fp8(to) => "it loses precision, so ask for it with a quantising cast and its scales",
        _ if !is_wide(to) => "raw bits cannot be the result of a cast",
        None => "it changes the bits, so ask for it with a rounding cast",
        Some(_) => "scales apply only when quantising to fp8",
    };
    Err(Error::InvalidCast { from, to, rule })
}

fn reciprocal(half: &'static str, scale: f32) -> Result<f32> {
    let usable = scale > 0.0 && scale.is_normal() && scale.recip().is_normal();
    if usable { Ok(scale.recip()) } else { Err(Error::InvalidScale { half, scale }) }
}

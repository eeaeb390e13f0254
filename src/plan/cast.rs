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
    /// Between f16, bf16 and f32, rounding to nearest even: too large a value becomes infinite. From fp8 or int8 to
    /// those, exactly. Between 8-bit types, as [`Rescale`](Self::Rescale) by 1.
    Round,
    /// From f16, bf16 or f32 to fp8 or int8: multiply in f32 by `1 / scale`, saturate, and round to nearest even.
    /// NaN becomes the largest positive value.
    Quantize {
        /// The scale of the keys, and of a latent cache.
        key_scale: f32,
        /// The scale of the values.
        value_scale: f32,
    },
    /// From fp8 or int8 to f16, bf16 or f32: widen to f32, multiply by the scale, and round to nearest even.
    Dequantize {
        /// The scale of the keys, and of a latent cache.
        key_scale: f32,
        /// The scale of the values.
        value_scale: f32,
    },
    /// Between 8-bit types, or within one: multiply in f32 by the scale, saturate, and round to nearest even. The scale
    /// is the source's divided by the destination's. NaN stays NaN, or in int8 becomes 127.
    Rescale {
        /// What the keys, and a latent cache, are multiplied by.
        key_scale: f32,
        /// What the values are multiplied by.
        value_scale: f32,
    },
}

impl Cast {
    /// Whether it leads from one element type to the other, whatever its scales.
    fn suits(self, from: DType, to: DType) -> bool {
        let are_narrow = [from, to].map(|dtype| dtype.size() == 1);
        match self {
            Self::Round if is_moved_as_it_is(from, to) => true,
            _ if from.is_bits() || to.is_bits() => false,
            Self::Round => are_narrow != [false, true],
            Self::Quantize { .. } => are_narrow == [false, true],
            Self::Dequantize { .. } => are_narrow == [true, false],
            Self::Rescale { .. } => are_narrow == [true, true],
        }
    }
}

/// Bytes of no stated type may be int8.
fn is_moved_as_it_is(from: DType, to: DType) -> bool {
    from == to || matches!((from, to), (DType::I8, DType::Bits8) | (DType::Bits8, DType::I8))
}

/// The casts that a plan was asked for.
#[derive(Clone, Debug)]
pub(crate) enum Casts {
    Alike(Option<Cast>),
    ByHead(Vec<Cast>),
}

impl Casts {
    /// Checks that each leads from one type to the other, and gives its scales. There are none if bits only move.
    pub fn scales(self, from: DType, to: DType, heads: usize) -> Result<Vec<[f32; 2]>> {
        let mut all = match self {
            Self::Alike(cast) => vec![scales(cast, from, to)?],
            Self::ByHead(casts) if casts.len() != heads => {
                return Err(Error::CastCount { casts: casts.len(), heads });
            }
            Self::ByHead(casts) => {
                casts.into_iter().map(|cast| scales(Some(cast), from, to)).collect::<Result<_>>()?
            }
        };
        if is_moved_as_it_is(from, to) && all.iter().all(|&scales| scales == [1.0; 2]) {
            all.clear();
        }
        Ok(all)
    }
}

fn scales(cast: Option<Cast>, from: DType, to: DType) -> Result<[f32; 2]> {
    match cast.or(is_moved_as_it_is(from, to).then_some(Cast::Round)).filter(|cast| cast.suits(from, to)) {
        None => Err(Error::InvalidCast { from, to, rule: advice(from, to) }),
        Some(Cast::Round) => Ok([1.0; 2]),
        Some(
            Cast::Quantize { key_scale, value_scale }
            | Cast::Dequantize { key_scale, value_scale }
            | Cast::Rescale { key_scale, value_scale },
        ) => Ok([usable("key", key_scale)?, usable("value", value_scale)?]),
    }
}

/// The casts that suit two types, and what each of them loses.
fn advice(from: DType, to: DType) -> &'static str {
    match (from.size(), to.size()) {
        _ if from.is_bits() => "raw bits cannot be cast",
        _ if to.is_bits() => "raw bits cannot be the result of a cast",
        (1, 1) if from == to => "it takes no cast, or else a rescaling one, which rounds and saturates",
        _ if from == to => {
            "it takes no cast: scales apply only when quantising to 8 bits, or casting from them"
        }
        (1, 1) => {
            "ask for a rescaling cast or a rounding cast. Both can lose values: they round, and saturate at the \
             destination's largest, which only a small enough scale avoids"
        }
        (1, _) => {
            "ask for a dequantising cast, which rounds each product and makes too large a one infinite, or without scales \
             a rounding cast, which is exact"
        }
        (_, 1) => "ask for a quantising cast and its scales, which loses precision and saturates",
        (_, 4) => "ask for a rounding cast, which is exact",
        _ => "ask for a rounding cast, which can lose precision, and makes too large a value infinite",
    }
}

fn usable(half: &'static str, scale: f32) -> Result<f32> {
    let usable = scale > 0.0 && scale.is_normal() && scale.recip().is_normal();
    if usable { Ok(scale) } else { Err(Error::InvalidScale { half, scale }) }
}

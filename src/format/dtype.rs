//! Element types, and the Rust types that may hold them.

use half::{bf16, f16};

/// The type of a cache's elements.
///
/// ```
/// # use kvpack::*;
/// assert_eq!("bf16".parse::<DType>()?.size(), 2);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// IEEE single precision.
    F32,
    /// 8-bit e4m3fn: no infinities, largest value 448.
    F8E4M3,
    /// 8-bit e5m2: largest finite value 57,344.
    F8E5M2,
    /// Any 1-byte data. It can be moved, but not cast.
    Bits8,
    /// Any 2-byte data. It can be moved, but not cast.
    Bits16,
    /// Any 4-byte data. It can be moved, but not cast.
    Bits32,
    /// 8-bit e4m3fnuz, as AMD GPUs hold it: no infinities or negative zero, largest value 240.
    F8E4M3Fnuz,
    /// 8-bit e5m2fnuz: no infinities or negative zero, largest value 57,344.
    F8E5M2Fnuz,
    /// A signed 8-bit number, as TensorRT-LLM and ONNX Runtime quantise a cache.
    I8,
}

/// The encoding of an 8-bit float, from [`DType::fp8`]. Without its sign bit, its codes count upwards from zero.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fp8 {
    /// The bits of the mantissa.
    pub mantissa_bits: i32,
    /// The exponent of the smallest normal value.
    pub least_exponent: i32,
    /// The code of the largest finite value.
    pub largest_code: u8,
    /// Whether the code after that is infinity.
    pub has_infinity: bool,
    /// The NaN that casts give. It is the sign bit alone in a type that has no negative zero.
    pub nan_code: u8,
}

impl Fp8 {
    pub(crate) const SIGN: u8 = 0x80;

    pub(crate) const fn has_negative_zero(self) -> bool {
        self.nan_code != Self::SIGN
    }

    /// What a code stands for. A NaN is quiet, and has no payload.
    #[inline]
    pub(crate) const fn value(self, code: u8) -> f32 {
        const QUIET_NAN: f32 = f32::from_bits(0x7fc0_0000);
        let magnitude = match code & !Self::SIGN {
            _ if code == self.nan_code => QUIET_NAN,
            finite if finite <= self.largest_code => {
                // The denormals have the same step as the binade above them.
                let binade = (finite >> self.mantissa_bits).saturating_sub(1) as i32;
                let steps = finite as i32 - (binade << self.mantissa_bits);
                steps as f32 * power_of_two(self.least_exponent + binade - self.mantissa_bits)
            }
            next if self.has_infinity && next == self.largest_code + 1 => f32::INFINITY,
            _ => QUIET_NAN,
        };
        if code & Self::SIGN == 0 { magnitude } else { -magnitude }
    }
}

pub(crate) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

impl DType {
    /// Every element type.
    pub const ALL: &[Self] = &[
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::Bits8,
        Self::Bits16,
        Self::Bits32,
        Self::F8E4M3Fnuz,
        Self::F8E5M2Fnuz,
        Self::I8,
    ];

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::I8 | Self::Bits8 => 1,
            Self::F16 | Self::Bf16 | Self::Bits16 => 2,
            Self::F32 | Self::Bits32 => 4,
        }
    }

    /// The name that `Display` writes and `FromStr` reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F8E4M3 => "fp8-e4m3",
            Self::F8E5M2 => "fp8-e5m2",
            Self::Bits8 => "bits8",
            Self::Bits16 => "bits16",
            Self::Bits32 => "bits32",
            Self::F8E4M3Fnuz => "fp8-e4m3fnuz",
            Self::F8E5M2Fnuz => "fp8-e5m2fnuz",
            Self::I8 => "int8",
        }
    }

    /// How it is encoded, if it is an 8-bit float.
    pub const fn fp8(self) -> Option<Fp8> {
        let (mantissa_bits, least_exponent, largest_code, has_infinity, nan_code) = match self {
            Self::F8E4M3 => (3, -6, 0x7e, false, 0x7f),
            Self::F8E5M2 => (2, -14, 0x7b, true, 0x7e),
            Self::F8E4M3Fnuz => (3, -7, 0x7f, false, Fp8::SIGN),
            Self::F8E5M2Fnuz => (2, -15, 0x7f, false, Fp8::SIGN),
            _ => return None,
        };
        Some(Fp8 { mantissa_bits, least_exponent, largest_code, has_infinity, nan_code })
    }

    /// What each element of an 8-bit type stands for.
    pub(crate) fn values_of_bytes(self) -> &'static [f32; 256] {
        const fn values(dtype: DType) -> [f32; 256] {
            let (mut values, mut byte) = ([0.0; 256], 0);
            while byte < 256 {
                values[byte] =
                    if let Some(fp8) = dtype.fp8() { fp8.value(byte as u8) } else { byte as i8 as f32 };
                byte += 1;
            }
            values
        }
        match self {
            Self::F8E4M3 => &const { values(Self::F8E4M3) },
            Self::F8E5M2 => &const { values(Self::F8E5M2) },
            Self::F8E4M3Fnuz => &const { values(Self::F8E4M3Fnuz) },
            Self::F8E5M2Fnuz => &const { values(Self::F8E5M2Fnuz) },
            _ => &const { values(Self::I8) },
        }
    }

    pub(crate) const fn is_bits(self) -> bool {
        matches!(self, Self::Bits8 | Self::Bits16 | Self::Bits32)
    }

    /// Whether a slice of `self` may hold a cache of `other`.
    pub(crate) fn can_hold(self, other: Self) -> bool {
        self == other || (self.size() == other.size() && (self.is_bits() || other.is_bits()))
    }
}

crate::error::display_and_parse_by_name!(DType, "element type");

/// A Rust type whose slices can hold a cache.
///
/// `f16`, `bf16`, `f32` and `i8` hold their own [`DType`]. `u8`, `u16` and `u32` hold the bits of any type of
/// their size, which is how fp8 is passed.
///
/// ```
/// # use kvpack::*;
/// assert_eq!((half::bf16::DTYPE, u8::DTYPE), (DType::Bf16, DType::Bits8));
/// ```
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// The element type that this Rust type stands for.
    const DTYPE: DType;
}

mod sealed {
    /// Kernels write arbitrary bits, so only types without invalid values may be elements.
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => Bf16, f32 => F32, i8 => I8, u8 => Bits8, u16 => Bits16, u32 => Bits32);

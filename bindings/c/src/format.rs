//! Describing a cache.
//!
//! Each family of constants has its own hundred, so zero and a constant in the wrong field are errors.

use kvpack::{DType, Format, Layout, Order, Shape, Strides};

use crate::arguments::{constant, growable, output, refuse_if};
use crate::status::{KVPACK_ERROR_FORMAT, Result, boundary, kvpack_status};
use {kvpack_arrangement::*, kvpack_dtype::*, kvpack_layout::*, kvpack_order::*};

/// The type of a cache's elements. The BITS types are any data of that width: moved, but never cast.
#[repr(C)]
pub enum kvpack_dtype {
    KVPACK_DTYPE_F16 = 101,
    KVPACK_DTYPE_BF16 = 102,
    KVPACK_DTYPE_F32 = 103,
    KVPACK_DTYPE_FP8_E4M3 = 104,
    KVPACK_DTYPE_FP8_E5M2 = 105,
    KVPACK_DTYPE_BITS8 = 106,
    KVPACK_DTYPE_BITS16 = 107,
    KVPACK_DTYPE_BITS32 = 108,
    KVPACK_DTYPE_FP8_E4M3FNUZ = 109,
    KVPACK_DTYPE_FP8_E5M2FNUZ = 110,
    /// A signed 8-bit number.
    KVPACK_DTYPE_INT8 = 111,
}

pub(crate) const DTYPES: &[(u32, DType)] = &[
    (KVPACK_DTYPE_F16 as u32, DType::F16),
    (KVPACK_DTYPE_BF16 as u32, DType::Bf16),
    (KVPACK_DTYPE_F32 as u32, DType::F32),
    (KVPACK_DTYPE_FP8_E4M3 as u32, DType::F8E4M3),
    (KVPACK_DTYPE_FP8_E5M2 as u32, DType::F8E5M2),
    (KVPACK_DTYPE_BITS8 as u32, DType::Bits8),
    (KVPACK_DTYPE_BITS16 as u32, DType::Bits16),
    (KVPACK_DTYPE_BITS32 as u32, DType::Bits32),
    (KVPACK_DTYPE_FP8_E4M3FNUZ as u32, DType::F8E4M3Fnuz),
    (KVPACK_DTYPE_FP8_E5M2FNUZ as u32, DType::F8E5M2Fnuz),
    (KVPACK_DTYPE_INT8 as u32, DType::I8),
];

/// The order of the elements inside a tile: one head's keys and values for the tokens of one block.
#[repr(C)]
pub enum kvpack_layout {
    /// One row of channels for each token, as prefill produces it.
    KVPACK_LAYOUT_PLAIN = 201,
    /// Keys transposed, values as they are.
    KVPACK_LAYOUT_VEC = 202,
    /// AMX-BF16 tile operands.
    KVPACK_LAYOUT_AMX = 203,
    /// AMX-FP8 tile operands.
    KVPACK_LAYOUT_AMX_FP8 = 204,
    /// Arm BFMMLA operands.
    KVPACK_LAYOUT_BFMMLA = 205,
    /// ROCm's paged attention: keys as [dim / x, block_size, x], with x elements in 16 bytes; values transposed.
    KVPACK_LAYOUT_ROCM = 206,
    /// AITER's shuffled cache: the same keys, and values as [block_size / x, dim, x].
    KVPACK_LAYOUT_AITER = 207,
}

const LAYOUTS: &[(u32, Layout)] = &[
    (KVPACK_LAYOUT_PLAIN as u32, Layout::Plain),
    (KVPACK_LAYOUT_VEC as u32, Layout::Vec),
    (KVPACK_LAYOUT_AMX as u32, Layout::Amx),
    (KVPACK_LAYOUT_AMX_FP8 as u32, Layout::AmxFp8),
    (KVPACK_LAYOUT_BFMMLA as u32, Layout::Bfmmla),
    (KVPACK_LAYOUT_ROCM as u32, Layout::Rocm),
    (KVPACK_LAYOUT_AITER as u32, Layout::Aiter),
];

/// Where the keys and values lie when the cache is plain. The shapes are for KVPACK_ORDER_HEAD_MAJOR.
#[repr(C)]
pub enum kvpack_arrangement {
    /// [blocks, heads, block_size, key_dim + value_dim]
    KVPACK_ARRANGEMENT_FUSED = 301,
    /// [2, blocks, heads, block_size, dim]
    KVPACK_ARRANGEMENT_SPLIT = 302,
    /// [blocks, 2, heads, block_size, dim]
    KVPACK_ARRANGEMENT_PAIRED = 303,
    /// Two buffers, each [blocks, heads, block_size, dim].
    KVPACK_ARRANGEMENT_SEPARATE = 304,
    /// One buffer, with the format's `keys` and `values` strides.
    KVPACK_ARRANGEMENT_STRIDED = 305,
    /// Two buffers, with the format's `keys` and `values` strides.
    KVPACK_ARRANGEMENT_SEPARATE_STRIDED = 306,
}

#[derive(Clone, Copy)]
enum Constructor {
    Dense(fn(DType, Shape, Order) -> kvpack::Result<Format>),
    Strided(fn(DType, Shape, Strides, Strides) -> kvpack::Result<Format>),
}

const ARRANGEMENTS: &[(u32, Constructor)] = &[
    (KVPACK_ARRANGEMENT_FUSED as u32, Constructor::Dense(Format::fused)),
    (KVPACK_ARRANGEMENT_SPLIT as u32, Constructor::Dense(Format::split)),
    (KVPACK_ARRANGEMENT_PAIRED as u32, Constructor::Dense(Format::paired)),
    (KVPACK_ARRANGEMENT_SEPARATE as u32, Constructor::Dense(Format::separate)),
    (KVPACK_ARRANGEMENT_STRIDED as u32, Constructor::Strided(Format::strided)),
    (KVPACK_ARRANGEMENT_SEPARATE_STRIDED as u32, Constructor::Strided(Format::separate_strided)),
];

/// Which axis is outermost inside a block when the cache is plain.
#[repr(C)]
pub enum kvpack_order {
    /// [heads, tokens, channels], also called HND.
    KVPACK_ORDER_HEAD_MAJOR = 401,
    /// [tokens, heads, channels], also called NHD.
    KVPACK_ORDER_TOKEN_MAJOR = 402,
}

const ORDERS: &[(u32, Order)] = &[
    (KVPACK_ORDER_HEAD_MAJOR as u32, Order::HeadMajor),
    (KVPACK_ORDER_TOKEN_MAJOR as u32, Order::TokenMajor),
];

/// Where the keys, or the values, of a plain cache lie, in elements. Channels always have stride 1.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct kvpack_strides {
    /// From the start of the buffer to the first element.
    pub offset: usize,
    /// From one block to the next.
    pub block: usize,
    /// From one head to the next.
    pub head: usize,
    /// From one token of a block to the next.
    pub token: usize,
}

impl From<kvpack_strides> for Strides {
    fn from(kvpack_strides { offset, block, head, token }: kvpack_strides) -> Self {
        Self { offset, block, head, token }
    }
}

/// Where every element of one layer's cache lies.
///
/// Describe the plain cache. With another `layout`, the format is that same memory, packed.
#[repr(C)]
pub struct kvpack_format {
    /// sizeof(kvpack_format)
    pub struct_size: usize,
    /// A KVPACK_DTYPE_* constant.
    pub dtype: u32,
    /// A KVPACK_LAYOUT_* constant.
    pub layout: u32,
    /// A KVPACK_ARRANGEMENT_* constant.
    pub arrangement: u32,
    /// A KVPACK_ORDER_* constant; 0 with a strided arrangement.
    pub order: u32,
    /// Blocks (pages) in the cache. An unpaged cache is one block that holds all its tokens.
    pub blocks: usize,
    /// KV heads.
    pub heads: usize,
    /// Tokens in a block.
    pub block_size: usize,
    /// Channels in a key, or in a row of a latent cache.
    pub key_dim: usize,
    /// Channels in a value; 0 in a latent cache.
    pub value_dim: usize,
    /// Not 0 for a latent (MLA) cache, which has no values and is never split or packed.
    pub latent: usize,
    /// The strides of the keys, with a strided arrangement.
    pub keys: kvpack_strides,
    /// The strides of the values, with a strided arrangement.
    pub values: kvpack_strides,
}

impl kvpack_format {
    /// # Safety
    ///
    /// `format` must be null, or point to as many bytes as its `struct_size` says.
    pub(crate) unsafe fn read(format: *const Self, name: &str) -> Result<Format> {
        // SAFETY: the caller passes on C's pointer.
        unsafe { growable(format, name) }?.build().map_err(|failure| failure.within(name))
    }

    fn build(&self) -> Result<Format> {
        let &Self { blocks, heads, block_size, key_dim, value_dim, keys, values, .. } = self;
        let shape = Shape { blocks, heads, block_size, key_dim, value_dim };
        let dtype = constant(self.dtype, DTYPES, "dtype", "KVPACK_DTYPE")?;
        let layout = constant(self.layout, LAYOUTS, "layout", "KVPACK_LAYOUT")?;
        // A forgotten field is 0 in C, and must not quietly make the cache latent.
        if (value_dim == 0) != (self.latent != 0) {
            let message = format!("value_dim is {value_dim}: it must be 0 if and only if `latent` is set");
            return Err(KVPACK_ERROR_FORMAT.because(message));
        }
        let plain = match constant(self.arrangement, ARRANGEMENTS, "arrangement", "KVPACK_ARRANGEMENT")? {
            Constructor::Dense(new) => {
                let has_strides = [keys, values] != [kvpack_strides::default(); 2];
                refuse_if(has_strides, "strides apply only to a strided arrangement")?;
                new(dtype, shape, constant(self.order, ORDERS, "order", "KVPACK_ORDER")?)
            }
            Constructor::Strided(new) => {
                refuse_if(self.order != 0, "order must be 0 with a strided arrangement")?;
                let has_stray_values = self.latent != 0 && values != kvpack_strides::default();
                refuse_if(has_stray_values, "a latent cache takes no strides for values")?;
                new(dtype, shape, keys.into(), values.into())
            }
        };
        // Even strides too intricate to compare are the format's fault here: there is no buffer yet.
        plain
            .and_then(|plain| plain.with_layout(layout))
            .map_err(|error| KVPACK_ERROR_FORMAT.because(error.to_string()))
    }
}

/// Checks a format, and gives the length that its buffer needs; of two buffers, the longer.
///
/// A longer buffer is refused where a longer cache would have its elements elsewhere: in KVPACK_ARRANGEMENT_SPLIT, and
/// in a single block unless that is plain rows in token order. A strided arrangement takes any buffer.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_format_bytes(
    format: *const kvpack_format,
    bytes: *mut usize,
) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let (format, bytes) = unsafe { (kvpack_format::read(format, "format")?, output(bytes, "bytes")?) };
        bytes.write(format.elements() * format.dtype().size());
        Ok(())
    })
}

/// The KVPACK_LAYOUT_* that vLLM reads on this CPU, for a model of type `model_dtype` with such a cache.
///
/// The model's type is F16, BF16 or F32. It is the cache's too, unless the cache has 8 bits.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_layout_read_by_vllm(
    model_dtype: u32,
    cache: *const kvpack_format,
    layout: *mut u32,
) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let (cache, layout) = unsafe { (kvpack_format::read(cache, "cache")?, output(layout, "layout")?) };
        let model = constant(model_dtype, DTYPES, "model_dtype", "KVPACK_DTYPE")?;
        let read = Layout::read_by_vllm(model, cache.dtype(), cache.shape())?;
        layout.write(LAYOUTS.iter().find(|&&(_, known)| known == read).expect("every layout has a code").0);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_dtype_and_layout_of_the_library_has_a_constant() {
        assert_eq!(DTYPES.iter().map(|entry| entry.1).collect::<Vec<_>>(), DType::ALL);
        assert_eq!(LAYOUTS.iter().map(|entry| entry.1).collect::<Vec<_>>(), Layout::ALL);
    }
}

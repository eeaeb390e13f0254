//! The sizes and strides of a cache.

use crate::{Error, Result};

/// The sizes of one layer's cache.
///
/// ```
/// # use kvpack::*;
/// let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// assert_eq!(Shape::unpaged(64, 2, 64), Shape { blocks: 1, ..shape });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Blocks (pages) in the cache.
    pub blocks: usize,
    /// KV heads.
    pub heads: usize,
    /// Tokens in a block.
    pub block_size: usize,
    /// Channels in a key.
    pub key_dim: usize,
    /// Channels in a value; 0 in a latent cache, which has one head.
    pub value_dim: usize,
}

impl Shape {
    /// A cache without pages: one block, with id 0, that holds all the tokens.
    pub const fn unpaged(tokens: usize, heads: usize, head_dim: usize) -> Self {
        Self { blocks: 1, heads, block_size: tokens, key_dim: head_dim, value_dim: head_dim }
    }

    /// A latent (MLA) cache, `[blocks, block_size, dim]`. It can be copied, cast and re-blocked, but it is
    /// never split into keys and values, and so never packed.
    pub const fn latent(blocks: usize, block_size: usize, dim: usize) -> Self {
        Self { blocks, heads: 1, block_size, key_dim: dim, value_dim: 0 }
    }

    pub(crate) const fn is_latent(&self) -> bool {
        self.value_dim == 0
    }

    pub(crate) const fn halves(&self) -> &'static [Half] {
        if self.is_latent() { &[Half::Keys] } else { &[Half::Keys, Half::Values] }
    }

    pub(crate) const fn channels(&self, half: Half) -> usize {
        match half {
            Half::Keys => self.key_dim,
            Half::Values => self.value_dim,
        }
    }

    /// The channels of a key and a value together.
    pub(crate) const fn row(&self) -> usize {
        self.key_dim + self.value_dim
    }

    /// Checks that no axis is empty, and that no product of the sizes overflows.
    pub(super) fn validate(&self) -> Result<()> {
        let sizes = [
            ("blocks", self.blocks),
            ("heads", self.heads),
            ("block_size", self.block_size),
            ("key_dim", self.key_dim),
        ];
        if let Some(&(dimension, _)) = sizes.iter().find(|(_, size)| *size == 0) {
            return Err(Error::EmptyDimension { dimension });
        }
        // A latent cache has one head, so with more this is a mistake.
        if self.is_latent() && self.heads > 1 {
            return Err(Error::EmptyDimension { dimension: "with more than one head, value_dim" });
        }
        let row = self.key_dim.checked_add(self.value_dim);
        row.and_then(|row| {
            [self.blocks, self.heads, self.block_size].into_iter().try_fold(row, usize::checked_mul)
        })
        .map(drop)
        .ok_or(Error::Overflow { what: "blocks x heads x block_size x (key_dim + value_dim)" })
    }
}

/// Which axis is outermost inside a block of a plain cache.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// // [blocks, block_size, heads, key_dim + value_dim]
/// let format = Format::fused(DType::F16, shape, Order::TokenMajor)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// `[heads, tokens, channels]`, also called HND.
    HeadMajor,
    /// `[tokens, heads, channels]`, also called NHD.
    TokenMajor,
}

/// Where the keys, or the values, of a plain cache lie, in elements. Channels always have stride 1.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// // Fused, head-major pages of 16,384 elements, each padded by 256.
/// let keys = Strides { offset: 0, block: 16_384 + 256, head: 64 * 128, token: 128 };
/// let format = Format::strided(DType::F16, shape, keys, Strides { offset: 64, ..keys })?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Strides {
    /// From the start of the buffer to the first element.
    pub offset: usize,
    /// From one block to the next.
    pub block: usize,
    /// From one head to the next.
    pub head: usize,
    /// From one token of a block to the next.
    pub token: usize,
}

impl Strides {
    /// The strides of a gapless array with rows of `row` elements.
    pub(super) const fn dense(shape: &Shape, order: Order, row: usize) -> Self {
        let (head, token) = match order {
            Order::HeadMajor => (shape.block_size * row, row),
            Order::TokenMajor => (row, shape.heads * row),
        };
        Self { offset: 0, block: shape.heads * shape.block_size * row, head, token }
    }
}

/// The keys or the values of a cache. It indexes arrays that have an entry for each.
///
/// ```
/// # use kvpack::*;
/// assert_eq!([192, 128][Half::Values], 128);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    /// The keys, or the whole of a latent cache.
    Keys,
    /// The values.
    Values,
}

impl Half {
    pub(crate) const BOTH: [Self; 2] = [Self::Keys, Self::Values];
}

impl<T> std::ops::Index<Half> for [T; 2] {
    type Output = T;

    fn index(&self, half: Half) -> &T {
        &self[half as usize]
    }
}

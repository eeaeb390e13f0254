//! The order of the elements inside a tile.

use super::{DType, Half, Shape};
use crate::layouts::{LAYOUTS, Row};
use crate::{Error, Result};

/// The order of the elements inside a tile: one head's keys and values for the tokens of one block.
///
/// The layout belongs to whoever reads the cache. Every backend writes every layout, with the same bytes,
/// and the bytes of a named layout never change.
///
/// ```
/// # use kvpack::*;
/// let plain = Format::fused(DType::Bf16, Shape::unpaged(64, 8, 128), Order::HeadMajor)?;
/// assert_eq!(plain.with_layout("amx".parse()?)?.layout(), Layout::Amx);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// One row of channels for each token, as prefill produces it.
    Plain,
    /// Keys transposed, values as they are.
    Vec,
    /// AMX-BF16 tile operands: panels 16 wide, in pairs.
    Amx,
    /// AMX-FP8 tile operands: panels 16 wide, in fours.
    AmxFp8,
    /// Arm BFMMLA operands: panels 8 wide, in fours.
    Bfmmla,
    /// ROCm's paged attention: keys as `[dim / x, block_size, x]`, with `x` elements in 16 bytes, and values transposed.
    Rocm,
    /// AITER's shuffled cache: keys as in `Rocm`, and values as `[block_size / x, dim, x]`.
    Aiter,
}

const _: () = assert!(Layout::ALL.len() == LAYOUTS.len(), "each layout has a row in the table");

impl Layout {
    /// Every layout, `Plain` first.
    pub const ALL: &[Self] =
        &[Self::Plain, Self::Vec, Self::Amx, Self::AmxFp8, Self::Bfmmla, Self::Rocm, Self::Aiter];

    /// The name that `Display` writes and `FromStr` reads.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    pub(crate) const fn row(self) -> &'static Row {
        &LAYOUTS[self as usize]
    }

    /// The panel width, if it is not all the columns, and the group.
    fn panels(self, half: Half, dtype: DType) -> (Option<usize>, usize) {
        let panels = [self.row().keys, self.row().values][half];
        (panels.width, panels.group.rows(dtype.size()))
    }

    /// Checks that a packed layout can hold such a cache.
    pub(super) fn check_holds(self, dtype: DType, shape: &Shape) -> Result<()> {
        if shape.is_latent() {
            return Err(Error::LatentCache { action: "packed" });
        }
        if !self.row().sizes.contains(&dtype.size()) {
            // Each size is a bit of the sum.
            let sizes = ["1 byte", "2 bytes", "1 or 2 bytes", "4 bytes", "1 or 4 bytes", "2 or 4 bytes"];
            let sizes = sizes[self.row().sizes.iter().sum::<usize>() - 1];
            return Err(Error::LayoutElement { layout: self, dtype, sizes });
        }
        let [(key_width, key_group), (value_width, value_group)] =
            Half::BOTH.map(|half| self.panels(half, dtype));
        for (dimension, value, multiple) in [
            ("block_size", shape.block_size, key_width.unwrap_or(1).max(value_group)),
            ("key_dim", shape.key_dim, key_group),
            ("value_dim", shape.value_dim, value_width.unwrap_or(1)),
        ] {
            if !value.is_multiple_of(multiple) {
                return Err(Error::LayoutShape { layout: self, dimension, value, multiple });
            }
        }
        Ok(())
    }
}

crate::error::display_and_parse_by_name!(Layout, "layout");

//! Describing a cache: where every element lies.

mod dtype;
mod layout;
mod region;
mod rotary;
mod shape;
mod span;
mod vllm;

pub(crate) use dtype::power_of_two;
pub use dtype::{DType, Element, Fp8};
pub use layout::Layout;
pub(crate) use region::Region;
pub use rotary::Rotary;
pub use shape::{Half, Order, Shape, Strides};
pub(crate) use span::Spans;

use crate::pattern::Pattern;
use crate::{Error, Result};
use region::Axis;

/// Where every element of one layer's cache lies. A format that exists is valid.
///
/// The constructors describe plain caches, and [`with_layout`](Self::with_layout) gives the same memory in a
/// packed layout. The shapes below are for [`Order::HeadMajor`]; `TokenMajor` swaps `heads` and `block_size`.
///
/// ```
/// # use kvpack::*;
/// let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// assert_eq!(format.with_layout(Layout::Amx)?.elements(), 4 * 2 * 64 * 128);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    dtype: DType,
    shape: Shape,
    layout: Layout,
    buffers: usize,
    /// The strides of the plain form.
    plain: [Strides; 2],
    /// The strides in `layout`. In a packed one `token` is the channel count, as if the panels were rows.
    strides: [Strides; 2],
    /// The length that the buffer of each half needs.
    ends: [usize; 2],
    surplus: Surplus,
}

/// Whether a buffer may be longer than the format. It may not where a longer cache would have other strides, since the
/// likeliest cause is a plan that was made for fewer tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Surplus {
    Allowed,
    AllowedWhilePlain,
    Refused,
}

impl Surplus {
    /// For rows that nothing else divides. A longer cache has more blocks or, if it is unpaged, more tokens.
    fn of_rows(shape: &Shape, order: Order) -> Self {
        match order {
            _ if shape.blocks > 1 => Self::Allowed,
            Order::HeadMajor if shape.heads > 1 => Self::Refused,
            _ => Self::AllowedWhilePlain,
        }
    }
}

impl Format {
    /// `[blocks, heads, block_size, key_dim + value_dim]`: each token's key, then its value.
    ///
    /// # Errors
    ///
    /// A size is zero, or the cache is larger than the address space.
    pub fn fused(dtype: DType, shape: Shape, order: Order) -> Result<Self> {
        shape.validate()?;
        let keys = Strides::dense(&shape, order, shape.row());
        let format = Self::strided(dtype, shape, keys, Strides { offset: shape.key_dim, ..keys })?;
        Ok(Self { surplus: Surplus::of_rows(&shape, order), ..format })
    }

    /// `[2, blocks, heads, block_size, dim]`: all the keys, then all the values.
    ///
    /// # Errors
    ///
    /// As for [`fused`](Self::fused), or the shape is latent.
    pub fn split(dtype: DType, shape: Shape, order: Order) -> Result<Self> {
        let [keys, values] = dense_halves(&shape, order)?;
        let format =
            Self::strided(dtype, shape, keys, Strides { offset: shape.blocks * keys.block, ..values })?;
        Ok(Self { surplus: Surplus::Refused, ..format })
    }

    /// `[blocks, 2, heads, block_size, dim]`: each block's keys, then its values.
    ///
    /// # Errors
    ///
    /// As for [`fused`](Self::fused), or the shape is latent.
    pub fn paired(dtype: DType, shape: Shape, order: Order) -> Result<Self> {
        let [keys, values] = dense_halves(&shape, order)?;
        let block = keys.block + values.block;
        let values = Strides { offset: keys.block, block, ..values };
        let surplus = if shape.blocks > 1 { Surplus::Allowed } else { Surplus::Refused };
        Ok(Self { surplus, ..Self::strided(dtype, shape, Strides { block, ..keys }, values)? })
    }

    /// Two buffers, keys and values, each `[blocks, heads, block_size, dim]`.
    ///
    /// With [`Shape::unpaged`] they are `[heads, tokens, dim]` or `[tokens, heads, dim]`.
    ///
    /// # Errors
    ///
    /// As for [`fused`](Self::fused), or the shape is latent.
    pub fn separate(dtype: DType, shape: Shape, order: Order) -> Result<Self> {
        let [keys, values] = dense_halves(&shape, order)?;
        Ok(Self {
            surplus: Surplus::of_rows(&shape, order),
            ..Self::separate_strided(dtype, shape, keys, values)?
        })
    }

    /// One buffer with any strides that nest: padded pages, or one of the layers inside each block.
    ///
    /// A latent shape ignores `values`.
    ///
    /// # Errors
    ///
    /// As for [`fused`](Self::fused), or two elements share an address, or the axes do not nest.
    pub fn strided(dtype: DType, shape: Shape, keys: Strides, values: Strides) -> Result<Self> {
        Self::new(dtype, shape, 1, [keys, if shape.is_latent() { keys } else { values }])
    }

    /// Two buffers, keys and values, with any strides that nest.
    ///
    /// # Errors
    ///
    /// As for [`strided`](Self::strided), or the shape is latent.
    pub fn separate_strided(dtype: DType, shape: Shape, keys: Strides, values: Strides) -> Result<Self> {
        refuse_latent(&shape)?;
        Self::new(dtype, shape, 2, [keys, values])
    }

    /// The same memory in another layout.
    ///
    /// A packed tile takes the bytes of the plain one: a fused tile holds the key panels and then the value
    /// panels, and other keys and values are packed where they lie. A token-major block becomes head-major.
    ///
    /// # Errors
    ///
    /// The layout cannot hold the element type or the shape, or there are gaps where a packed tile would lie.
    pub fn with_layout(self, layout: Layout) -> Result<Self> {
        if layout == Layout::Plain {
            return Ok(Self { layout, strides: self.plain, ..self });
        }
        layout.check_holds(self.dtype, &self.shape)?;
        let mut strides = [self.packed_strides(Half::Keys)?, self.packed_strides(Half::Values)?];
        if self.is_fused() {
            strides[1].offset = strides[0].offset + self.shape.block_size * self.shape.key_dim;
        }
        Ok(Self { layout, strides, ..self })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The sizes.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The order inside a tile.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// How many elements a buffer needs; of two buffers, the longer.
    ///
    /// A longer buffer is refused where a longer cache would have its elements elsewhere: in a [`split`](Self::split)
    /// format, and in one of a single block unless that is plain rows in token order. Stated strides take any buffer.
    pub fn elements(&self) -> usize {
        self.ends[0].max(self.ends[1])
    }

    /// Where one head's keys or values start in one block, in elements from the start of the buffer that holds them.
    ///
    /// In a packed layout they fill the next `block_size * dim` elements, where `dim` is their number of channels.
    ///
    /// # Errors
    ///
    /// The format has no such block, head or half.
    #[inline]
    pub fn tile_offset(&self, half: Half, block: usize, head: usize) -> Result<usize> {
        self.element_offset(half, block, head, 0, 0)
    }

    /// Where one element lies, counted likewise. `token` counts within the block.
    ///
    /// ```
    /// # use kvpack::*;
    /// let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    /// let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
    /// let tile = format.tile_offset(Half::Keys, 3, 1)?;
    /// assert_eq!(format.element_offset(Half::Keys, 3, 1, 5, 1)?, tile + 5 * 2 + 1);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The format has no such block, head, token or channel.
    #[inline]
    pub fn element_offset(
        &self,
        half: Half,
        block: usize,
        head: usize,
        token: usize,
        channel: usize,
    ) -> Result<usize> {
        let Shape { blocks, heads, block_size, .. } = self.shape;
        let channels = (["key channel", "value channel"][half], channel, self.shape.channels(half));
        for (axis, index, len) in
            [("block", block, blocks), ("head", head, heads), ("token", token, block_size), channels]
        {
            if index >= len {
                return Err(Error::IndexOutOfRange { axis, index, len });
            }
        }
        Ok(self.tile_start(half, block, head) + self.offset_in_tile(half, token, channel))
    }

    fn new(dtype: DType, shape: Shape, buffers: usize, mut plain: [Strides; 2]) -> Result<Self> {
        shape.validate()?;
        // An axis of length 1 has no meaningful stride. Zeroing it makes equal formats compare equal.
        for strides in &mut plain {
            strides.block *= usize::from(shape.blocks > 1);
            strides.head *= usize::from(shape.heads > 1);
            strides.token *= usize::from(shape.block_size > 1);
        }
        let keys = region(&shape, plain[0], shape.key_dim)?;
        let values = if shape.is_latent() { keys } else { region(&shape, plain[1], shape.value_dim)? };
        if buffers == 1 && !shape.is_latent() && keys.overlaps(&values)? {
            return Err(Error::OverlappingHalves {
                key_offset: plain[0].offset,
                value_offset: plain[1].offset,
            });
        }
        let ends = [keys.end(), values.end()];
        let format = Self {
            dtype,
            shape,
            layout: Layout::Plain,
            buffers,
            plain,
            strides: plain,
            ends,
            surplus: Surplus::Allowed,
        };
        if format.elements() > isize::MAX as usize / dtype.size() {
            return Err(Error::Overflow { what: "the size of the cache" });
        }
        Ok(format)
    }

    fn packed_strides(&self, half: Half) -> Result<Strides> {
        let Shape { heads, block_size, .. } = self.shape;
        let (plain, channels) = (self.plain[half], self.shape.channels(half));
        let row = if self.is_fused() { self.shape.row() } else { channels };
        let head = if block_size == 1 || plain.token == row {
            plain.head
        } else if plain.head == row && plain.token == heads * row {
            block_size * row
        } else {
            return Err(Error::TileNotDense { row, token_stride: plain.token, head_stride: plain.head });
        };
        Ok(Strides { head, token: channels, ..plain })
    }

    /// Whether each token's value follows its key in the plain form.
    pub(crate) fn is_fused(&self) -> bool {
        let [keys, values] = self.plain;
        self.buffers == 1 && values == Strides { offset: keys.offset + self.shape.key_dim, ..keys }
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.layout != Layout::Plain
    }

    /// Whether each element has the same offset in both, which must have one shape.
    pub(crate) fn same_places(&self, other: &Self) -> bool {
        (self.layout, self.strides) == (other.layout, other.strides)
    }

    pub(crate) fn buffers(&self) -> usize {
        self.buffers
    }

    pub(crate) fn strides(&self, half: Half) -> Strides {
        self.strides[half]
    }

    /// The length that the buffer which holds `half` needs.
    pub(crate) fn buffer_len(&self, half: Half) -> usize {
        if self.buffers == 2 { self.ends[half] } else { self.elements() }
    }

    pub(crate) fn takes_a_longer_buffer(&self) -> bool {
        self.surplus == Surplus::Allowed || (self.surplus == Surplus::AllowedWhilePlain && !self.is_packed())
    }

    /// The elements of the cache, with the half whose buffer holds them. Every layout has the same.
    pub(crate) fn regions(&self) -> [Option<Region>; 2] {
        let region =
            |half, run| region(&self.shape, self.plain[half], run).expect("checked when it was made");
        if self.is_fused() || self.shape.is_latent() {
            [Some(region(Half::Keys, self.shape.row())), None]
        } else {
            Half::BOTH.map(|half| Some(region(half, self.shape.channels(half))))
        }
    }

    /// [`tile_offset`](Self::tile_offset), unchecked.
    #[inline]
    pub(crate) fn tile_start(&self, half: Half, block: usize, head: usize) -> usize {
        let strides = &self.strides[half];
        strides.offset + block * strides.block + head * strides.head
    }

    /// From [`tile_offset`](Self::tile_offset) to one past the last of those keys or values.
    pub(crate) fn tile_span(&self, half: Half) -> usize {
        (self.shape.block_size - 1) * self.strides[half].token + self.shape.channels(half)
    }

    /// Where an element lies, counted from [`tile_offset`](Self::tile_offset).
    #[inline]
    pub(crate) fn offset_in_tile(&self, half: Half, token: usize, channel: usize) -> usize {
        let (pattern, stride) = self.pattern(half);
        let (strides, elements) = pattern.locate(token, channel);
        strides * stride + elements
    }

    /// How a tile's keys or values are arranged, and that pattern's stride in elements.
    #[inline]
    pub(crate) fn pattern(&self, half: Half) -> (Pattern, usize) {
        let pattern = Pattern::of(self.layout.row(), self.dtype.size())[half];
        let dense = pattern.stride(self.shape.block_size, self.shape.channels(half));
        (pattern, if self.is_packed() { dense } else { self.strides[half].token })
    }
}

fn refuse_latent(shape: &Shape) -> Result<()> {
    if shape.is_latent() { Err(Error::LatentCache { action: "split" }) } else { Ok(()) }
}

fn dense_halves(shape: &Shape, order: Order) -> Result<[Strides; 2]> {
    shape.validate()?;
    refuse_latent(shape)?;
    Ok(Half::BOTH.map(|half| Strides::dense(shape, order, shape.channels(half))))
}

fn region(shape: &Shape, strides: Strides, run: usize) -> Result<Region> {
    let axes = [
        Axis { name: "token", count: shape.block_size, stride: strides.token },
        Axis { name: "head", count: shape.heads, stride: strides.head },
        Axis { name: "block", count: shape.blocks, stride: strides.block },
    ];
    Region::new(strides.offset, run, axes)
}

//! Where each element of a cache lies, from the documented formulas.

use kvpack::{DType, Format, Layout, Order, Shape, Strides};

use crate::{Guarded, Placement};

pub(crate) const KEYS: usize = 0;
pub(crate) const VALUES: usize = 1;

/// A constructor of [`Format`], with its arguments.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is named after its constructor")]
pub enum Form {
    Fused(Order),
    Split(Order),
    Paired(Order),
    Separate(Order),
    Strided([Strides; 2]),
    SeparateStrided([Strides; 2]),
}

/// The description of a cache, which need not be valid.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are those of a format")]
pub struct Cache {
    pub dtype: DType,
    pub shape: Shape,
    pub form: Form,
    pub layout: Layout,
}

impl Cache {
    /// A plain, fused, head-major cache.
    pub fn fused(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape, form: Form::Fused(Order::HeadMajor), layout: Layout::Plain }
    }

    /// The same memory in another layout.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// What kvpack makes of this description.
    pub fn format(&self) -> kvpack::Result<Format> {
        let Self { dtype, shape, form, layout } = *self;
        let plain = match form {
            Form::Fused(order) => Format::fused(dtype, shape, order),
            Form::Split(order) => Format::split(dtype, shape, order),
            Form::Paired(order) => Format::paired(dtype, shape, order),
            Form::Separate(order) => Format::separate(dtype, shape, order),
            Form::Strided([keys, values]) => Format::strided(dtype, shape, keys, values),
            Form::SeparateStrided([keys, values]) => Format::separate_strided(dtype, shape, keys, values),
        };
        plain?.with_layout(layout)
    }

    /// Zeroed buffers of exactly the lengths that it needs.
    pub fn allocate(&self) -> Vec<Guarded> {
        let size = size(self.dtype);
        self.buffer_lens().into_iter().map(|len| Guarded::new(len * size, size, Placement::AtEnd)).collect()
    }

    /// Whether the layout takes this element size, and its panels divide this shape.
    pub fn layout_fits(&self) -> bool {
        let sizes: &[usize] = match self.layout {
            Layout::Plain => return true,
            Layout::Amx => &[1, 2],
            Layout::AmxFp8 => &[1],
            Layout::Bfmmla => &[2],
            _ => &[1, 2, 4],
        };
        let divides = |half| {
            let (width, group) = self.panels(half);
            let (n, k) = match half {
                KEYS => (self.shape.block_size, self.shape.key_dim),
                _ => (self.shape.value_dim, self.shape.block_size),
            };
            n.is_multiple_of(width) && k.is_multiple_of(group)
        };
        self.shape.value_dim > 0 && sizes.contains(&size(self.dtype)) && divides(KEYS) && divides(VALUES)
    }

    pub(crate) fn halves(&self) -> &'static [usize] {
        if self.shape.value_dim == 0 { &[KEYS] } else { &[KEYS, VALUES] }
    }

    pub(crate) fn channels(&self, half: usize) -> usize {
        [self.shape.key_dim, self.shape.value_dim][half]
    }

    /// The index of the buffer that holds `half`.
    pub(crate) fn buffer(&self, half: usize) -> usize {
        if matches!(self.form, Form::Separate(_) | Form::SeparateStrided(_)) { half } else { 0 }
    }

    /// The elements that each buffer needs.
    pub(crate) fn buffer_lens(&self) -> Vec<usize> {
        let Shape { blocks, heads, block_size, .. } = self.shape;
        let mut lens = vec![0; self.buffer(VALUES) + 1];
        for &half in self.halves() {
            let Strides { offset, block, head, token } = self.plain_strides()[half];
            let last_row = offset + (blocks - 1) * block + (heads - 1) * head + (block_size - 1) * token;
            lens[self.buffer(half)] = lens[self.buffer(half)].max(last_row + self.channels(half));
        }
        lens
    }

    pub(crate) fn plain_strides(&self) -> [Strides; 2] {
        let Shape { blocks, heads, block_size, key_dim, value_dim } = self.shape;
        let rows = heads * block_size;
        let array = |order, row, offset, block| match order {
            Order::HeadMajor => Strides { offset, block, head: block_size * row, token: row },
            _ => Strides { offset, block, head: row, token: heads * row },
        };
        let row = key_dim + value_dim;
        match self.form {
            Form::Fused(order) => [0, key_dim].map(|offset| array(order, row, offset, rows * row)),
            Form::Split(order) => [
                array(order, key_dim, 0, rows * key_dim),
                array(order, value_dim, blocks * rows * key_dim, rows * value_dim),
            ],
            Form::Paired(order) => {
                [array(order, key_dim, 0, rows * row), array(order, value_dim, rows * key_dim, rows * row)]
            }
            Form::Separate(order) => [key_dim, value_dim].map(|dim| array(order, dim, 0, rows * dim)),
            Form::Strided(strides) | Form::SeparateStrided(strides) => strides,
        }
    }

    /// `W` and `I` of the packing formula.
    fn panels(&self, half: usize) -> (usize, usize) {
        match self.layout {
            Layout::Vec => ([self.shape.block_size, self.shape.value_dim][half], 1),
            Layout::Amx => (16, 2),
            Layout::AmxFp8 => (16, 4),
            Layout::Bfmmla => (8, 4),
            Layout::Rocm if half == VALUES => (1, 1),
            Layout::Rocm | Layout::Aiter => {
                ([self.shape.block_size, self.shape.value_dim][half], 16 / size(self.dtype))
            }
            other => panic!("the model has no panels for {other}"),
        }
    }

    /// Whether every token's value lies right after its key in the plain form.
    pub(crate) fn is_fused(&self) -> bool {
        let (shape, [keys, values]) = (self.shape, self.plain_strides());
        self.buffer(VALUES) == 0
            && values.offset == keys.offset + shape.key_dim
            && (shape.blocks == 1 || keys.block == values.block)
            && (shape.heads == 1 || keys.head == values.head)
            && (shape.block_size == 1 || keys.token == values.token)
    }

    pub(crate) fn addresses(&self, half: usize) -> Addresses {
        let (tokens, channels) = (self.shape.block_size, self.channels(half));
        let plain = self.plain_strides()[half];
        let elements = (0..tokens).flat_map(|t| (0..channels).map(move |d| (t, d)));
        if self.layout == Layout::Plain {
            let in_tile = elements.map(|(t, d)| t * plain.token + d).collect();
            return Addresses { tiles: plain, channels, in_tile };
        }

        let (row, offset) = match self.shape {
            Shape { key_dim, value_dim, .. } if self.is_fused() => {
                (key_dim + value_dim, self.plain_strides()[KEYS].offset + half * tokens * key_dim)
            }
            _ => (channels, plain.offset),
        };
        let token_major = tokens > 1 && plain.token != row;
        let head = if token_major { tokens * row } else { plain.head };
        let (w, i) = self.panels(half);
        let formula = |n, k, depth| (n / w) * w * depth + (k / i) * w * i + (n % w) * i + k % i;
        let in_tile = elements
            .map(|(t, d)| if half == KEYS { formula(t, d, channels) } else { formula(d, t, tokens) })
            .collect();
        Addresses { tiles: Strides { offset, head, ..plain }, channels, in_tile }
    }
}

/// The element offsets of a cache's keys, or of its values.
pub(crate) struct Addresses {
    tiles: Strides,
    channels: usize,
    in_tile: Vec<usize>,
}

impl Addresses {
    /// The offset of each channel of one head of one token.
    pub fn row(&self, slot: usize, head: usize) -> impl Iterator<Item = usize> {
        let block_size = self.in_tile.len() / self.channels;
        let tile = self.tiles.offset + slot / block_size * self.tiles.block + head * self.tiles.head;
        self.in_tile[slot % block_size * self.channels..][..self.channels].iter().map(move |at| tile + at)
    }
}

pub(crate) fn size(dtype: DType) -> usize {
    match dtype {
        DType::F8E4M3 | DType::F8E5M2 | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz | DType::I8 | DType::Bits8 => 1,
        DType::F16 | DType::Bf16 | DType::Bits16 => 2,
        DType::F32 | DType::Bits32 => 4,
        other => panic!("the model has no size for {other}"),
    }
}

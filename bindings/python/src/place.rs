//! Where a format's elements lie, as strides. They are read off the library's offsets, so no layout is spelled here.

use kvpack::Format;
use kvpack::Half;
use kvpack::Layout;

/// An index of tokens or channels, which adds `index / run * outer + index % run * inner` elements to an address.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub run: usize,
    pub outer: usize,
    pub inner: usize,
}

/// Where the keys or the values lie in their buffer, in elements.
#[derive(Clone, Copy)]
pub struct Place {
    pub offset: usize,
    pub block: usize,
    pub head: usize,
    pub tokens: Axis,
    pub channels: Axis,
}

impl Axis {
    /// `offset` is `None` past the end. A run that is not the whole axis is a power of two long.
    fn new(len: usize, offset: impl Fn(usize) -> Option<usize>) -> Self {
        let inner = offset(1).unwrap_or(1);
        let mut indices = (1..usize::BITS).map_while(|bit| Some((1usize << bit, offset(1 << bit)?)));
        let (run, outer) =
            indices.find(|&(index, offset)| offset != index * inner).unwrap_or((len, len * inner));
        Self { len, run, outer, inner }
    }
}

impl Place {
    /// The keys' and, unless the cache is latent, the values'.
    pub fn all(format: &Format) -> Vec<Self> {
        [Half::Keys, Half::Values].into_iter().filter_map(|half| Self::of(format, half)).collect()
    }

    fn of(format: &Format, half: Half) -> Option<Self> {
        let (shape, offset) = (format.shape(), format.tile_offset(half, 0, 0).ok()?);
        let at = |block, head, token, channel| {
            Some(format.element_offset(half, block, head, token, channel).ok()? - offset)
        };
        let [block, head, token] =
            [at(1, 0, 0, 0), at(0, 1, 0, 0), at(0, 0, 1, 0)].map(Option::unwrap_or_default);
        let tokens = match format.layout() {
            // The GPU's kernel is compiled for `run` and `inner`, and these do not vary with a prompt.
            Layout::Plain => Axis { len: shape.block_size, run: 1, outer: token, inner: 0 },
            _ => Axis::new(shape.block_size, |token| at(0, 0, token, 0)),
        };
        let channels = Axis::new([shape.key_dim, shape.value_dim][half], |channel| at(0, 0, 0, channel));
        Some(Self { offset, block, head, tokens, channels })
    }
}

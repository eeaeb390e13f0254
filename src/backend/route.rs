//! What a backend needs to know of a plan, with its kernels already chosen.

use super::kernel::{Direction, Grid, Kernels, Pattern, RowsKernel, Shuffle};
use super::pipeline::Parts;
use super::task::Mode;
use crate::format::{Half, Panels};
use crate::{Backend, Format, Layout, Result};

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub backend: Backend,
    pub from: Format,
    pub to: Format,
    /// What keys and values are multiplied by before they are quantised.
    pub factors: [f32; 2],
    /// `None` for the reference.
    pub(super) vectorised: Option<Vectorised>,
}

#[derive(Clone, Debug)]
pub(super) struct Vectorised {
    pub kernels: &'static Kernels,
    /// Copies rows, or casts them if the types differ.
    pub convert: RowsKernel,
    pub source: [Side; 2],
    pub destination: [Side; 2],
}

/// The keys or the values of a source or destination tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Side {
    pub pattern: Pattern,
    pub direction: Direction,
    /// Of an element, in bytes.
    pub size: usize,
    stride: usize,
    /// The best kernel whose patches fit, if any.
    pub shuffle: Option<&'static Shuffle>,
    /// The one whose patches have the fewest tokens, for those that the best leaves over.
    pub narrow_shuffle: Option<&'static Shuffle>,
}

impl Route {
    pub fn new(backend: Backend, from: Format, to: Format, factors: [f32; 2]) -> Result<Self> {
        backend.enable()?;
        let vectorised = backend.kernels()?.map(|kernels| Vectorised {
            kernels,
            convert: if from.dtype() == to.dtype() {
                kernels.copy
            } else {
                (kernels.cast)(from.dtype(), to.dtype())
            },
            source: Half::BOTH.map(|half| Side::new(kernels, &from, half, Direction::Unpack)),
            destination: Half::BOTH.map(|half| Side::new(kernels, &to, half, Direction::Pack)),
        });
        Ok(Self { backend, from, to, factors, vectorised })
    }

    /// In place, block ids name blocks of this size.
    pub fn larger_block_size(&self) -> usize {
        self.from.shape().block_size.max(self.to.shape().block_size)
    }

    /// The scratch of a task of so many tokens.
    pub fn tile_scratch_bytes(&self, tokens: usize, mode: Mode) -> usize {
        match self.vectorised {
            Some(_) => Parts::new(self, tokens, mode).bytes(),
            None => tokens * self.to.shape().row() * self.to.dtype().size(),
        }
    }

    /// The scratch that holds one block of the larger size.
    pub fn block_scratch_bytes(&self) -> usize {
        self.larger_block_size() * self.to.shape().heads * self.to.shape().row() * self.to.dtype().size()
    }

    pub(super) fn casts(&self) -> bool {
        self.from.dtype() != self.to.dtype()
    }
}

impl Side {
    fn new(kernels: &Kernels, format: &Format, half: Half, direction: Direction) -> Self {
        let (tokens, channels, size) =
            (format.shape().block_size, format.shape().channels(half), format.dtype().size());
        let (pattern, stride) = match (format.layout().panels(), half) {
            (Some(Panels { width, group }), Half::Keys) => {
                (Pattern::KeyPanels { width, group }, width * channels)
            }
            (Some(Panels { width, group }), Half::Values) => {
                (Pattern::ValuePanels { width, group }, width * tokens)
            }
            (None, Half::Keys) if format.layout() == Layout::Vec => (Pattern::Columns, tokens),
            (None, _) => (Pattern::Rows, format.strides(half).token),
        };
        let fits = |shuffle: &&Shuffle| {
            (shuffle.pattern, shuffle.direction, shuffle.size) == (pattern, direction, size)
                && tokens.is_multiple_of(shuffle.tokens)
                && channels.is_multiple_of(shuffle.channels)
        };
        let fitting = || kernels.shuffles.iter().copied().flatten().filter(fits);
        let (shuffle, narrow_shuffle) = (fitting().next(), fitting().min_by_key(|shuffle| shuffle.tokens));
        Self { pattern, direction, size, stride: stride * size, shuffle, narrow_shuffle }
    }

    pub fn is_rows(&self) -> bool {
        self.pattern == Pattern::Rows
    }

    pub fn grid(&self, start: *mut u8) -> Grid {
        Grid { start, stride: self.stride }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Order, Shape};

    #[test]
    fn vllms_shapes_have_vector_kernels() {
        let tuned = [Backend::Amx, Backend::Avx512, Backend::Avx2, Backend::Neon];
        let kernels: Vec<_> = tuned.iter().filter_map(|backend| backend.kernels().ok()?).collect();
        for block_size in [32, 64, 128, 256] {
            for dim in [32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512] {
                for dtype in [DType::Bits8, DType::Bits16, DType::Bits32] {
                    let plain =
                        Format::fused(dtype, Shape::unpaged(block_size, 1, dim), Order::HeadMajor).unwrap();
                    for format in Layout::ALL.iter().filter_map(|&layout| plain.with_layout(layout).ok()) {
                        kernels.iter().for_each(|kernels| assert_vectorised(kernels, &format));
                    }
                }
            }
        }
    }

    fn assert_vectorised(kernels: &Kernels, format: &Format) {
        for half in Half::BOTH {
            for direction in [Direction::Pack, Direction::Unpack] {
                let side = Side::new(kernels, format, half, direction);
                assert!(side.is_rows() || side.shuffle.is_some(), "{half:?} {direction:?} {format:?}");
            }
        }
    }
}

//! The keys or the values of a source or destination tile, with their kernels.

use std::ops::Range;

use crate::arch::{Arrangement, Grid, Kernels, Runs, Shuffle};
use crate::format::{Format, Half};
use crate::pattern::{Axis, Direction, Pattern};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Side {
    pub arrangement: Arrangement,
    pub channels: usize,
    /// The pattern's, in bytes.
    pub stride: usize,
    /// The best kernel whose patches fit, if any.
    pub shuffle: Option<&'static Shuffle>,
    /// The one whose patches have the fewest tokens, for those that the best leaves over.
    pub narrow_shuffle: Option<&'static Shuffle>,
}

impl Side {
    pub fn new(kernels: &Kernels, format: &Format, half: Half, direction: Direction) -> Self {
        let (tokens, channels, size) =
            (format.shape().block_size, format.shape().channels(half), format.dtype().size());
        let (pattern, stride) = format.pattern(half);
        let arrangement = Arrangement { pattern, direction, size };
        let fits = |shuffle: &&Shuffle| {
            shuffle.arrangement == arrangement
                && tokens.is_multiple_of(shuffle.tokens)
                && channels.is_multiple_of(shuffle.channels)
        };
        // Rows need no shuffle, and most plans have three sides of them.
        let tables = if pattern == Pattern::ROWS { &[] } else { kernels.shuffles };
        let fitting = || tables.iter().copied().flatten().filter(fits);
        let (shuffle, narrow_shuffle) = (fitting().next(), fitting().min_by_key(|shuffle| shuffle.tokens));
        Self { arrangement, channels, stride: stride * size, shuffle, narrow_shuffle }
    }

    pub fn is_rows(&self) -> bool {
        self.arrangement.pattern == Pattern::ROWS
    }

    /// The length of a token's row, were it plain.
    pub fn row_bytes(&self) -> usize {
        self.channels * self.arrangement.size
    }

    pub fn patch_tokens(&self) -> usize {
        self.shuffle.map_or(1, |shuffle| shuffle.tokens)
    }

    pub fn grid(&self, tile: *mut u8) -> Grid {
        Grid { start: tile, stride: self.stride }
    }

    /// Where a token's first element lies in a tile.
    #[inline(always)]
    pub fn token(&self, tile: *mut u8, token: usize) -> *mut u8 {
        self.grid(tile).starting_at(self.arrangement.pattern, self.arrangement.size, token, 0).start
    }

    /// Where some tokens and channels lie in a tile, rounded out to whole panels and groups.
    pub fn runs(&self, tile: *mut u8, tokens: Range<usize>, channels: Range<usize>) -> Runs {
        let Arrangement { pattern, size, .. } = self.arrangement;
        let (width, group) = (pattern.width.unwrap_or(1), pattern.group);
        let round = |range: Range<usize>, step: usize| {
            range.start & !(step - 1)..(range.end + step - 1) & !(step - 1)
        };
        let (columns, rows) =
            if pattern.columns == Axis::Tokens { (tokens, channels) } else { (channels, tokens) };
        let (columns, rows) = (round(columns, width), round(rows, group));
        let (token, channel) = if pattern.columns == Axis::Tokens {
            (columns.start, rows.start)
        } else {
            (rows.start, columns.start)
        };
        let grid = self.grid(tile).starting_at(pattern, size, token, channel);
        match pattern.width {
            Some(_) => Runs::new(grid, rows.len() * width * size, columns.len() >> width.ilog2()),
            None => Runs::new(grid, columns.len() * group * size, rows.len() >> group.ilog2()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{DType, Layout, Order, Shape};
    use crate::select::Backend;

    /// One tile, in each layout that holds it.
    fn tiles(block_size: usize, dim: usize) -> impl Iterator<Item = Format> {
        [DType::Bits8, DType::Bits16, DType::Bits32].into_iter().flat_map(move |dtype| {
            let plain = Format::fused(dtype, Shape::unpaged(block_size, 1, dim), Order::HeadMajor).unwrap();
            Layout::ALL.iter().filter_map(move |&layout| plain.with_layout(layout).ok())
        })
    }

    #[test]
    fn vllms_shapes_have_vector_kernels() {
        let tuned = [Backend::Amx, Backend::Avx512, Backend::Avx2, Backend::Neon];
        for kernels in tuned.iter().filter_map(|backend| backend.kernels().ok()) {
            for dim in [32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512] {
                for format in [32, 64, 128, 256].into_iter().flat_map(|block_size| tiles(block_size, dim)) {
                    for direction in [Direction::Pack, Direction::Unpack] {
                        let sides = Half::BOTH.map(|half| Side::new(kernels, &format, half, direction));
                        assert!(
                            sides.iter().all(|side| side.is_rows() || side.shuffle.is_some()),
                            "{format:?}"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn the_runs_of_some_tokens_are_their_elements_and_no_others() {
        for (format, half) in tiles(64, 32).flat_map(|format| Half::BOTH.map(|half| (format, half))) {
            let side = Side::new(&crate::arch::portable::KERNELS, &format, half, Direction::Pack);
            let (Runs { start, len, count, stride }, size) =
                (side.runs(std::ptr::null_mut(), 16..48, 0..32), format.dtype().size());
            let found = (0..count).flat_map(|run| (0..len).step_by(size).map(move |at| run * stride + at));
            let offset = |index: usize| format.offset_in_tile(half, 16 + index / 32, index % 32) * size;
            let mut expected = Vec::from_iter((0..32 * 32).map(offset));
            expected.sort_unstable();
            assert!(found.map(|at| start.addr() + at).eq(expected), "{half:?} of {format:?}");
        }
    }
}

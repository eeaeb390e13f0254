//! All that depends only on the plan: its kernels, how its tiles are cut, and the way that each is moved.

use std::ops::Range;
use std::sync::Arc;

use super::cast::{Caster, Transform};
use super::general::{Output, WriteBack};
use super::schedule::{Geometry, Schedule};
use crate::Result;
use crate::arch::{Arrangement, Grid, Kernels, LINE, Runs, Scatter, Shuffle};
use crate::format::{Format, Half};
use crate::pattern::{Axis, Direction, Pattern};
use crate::tuning::{CHUNK_TOKENS, WHOLE_TILE_TOKENS};

#[derive(Clone, Debug)]
pub struct Route {
    pub from: Format,
    pub to: Format,
    pub transform: Transform,
    pub in_place: Chunking,
    pub out_of_place: Chunking,
    /// Whether to prefetch, if a test has decided that in the probe's place.
    pub forced_prefetching: Option<bool>,
    /// Whether the reference moves the tiles, and no kernel does.
    pub is_reference: bool,
    pub(super) kernels: &'static Kernels,
    pub(super) caster: Option<Caster>,
    /// Whether gathering each half would only copy the source's rows.
    pub(super) only_copies: [bool; 2],
    pub(super) source: [Side; 2],
    pub(super) destination: [Side; 2],
    /// Whether a whole block keeps its bytes, and its heads lie one after another without gaps.
    pub(super) copies_blocks: bool,
    /// Whether in place only a tail changes.
    pub(super) is_identity: bool,
    pub(super) waits_for_the_core: bool,
    pub(super) write_backs: [WriteBack; 2],
    pub(super) outputs: [Output; 2],
}

/// How a destination block is cut into chunks of tokens, and the scratch that one chunk of one head needs.
#[derive(Clone, Debug)]
pub struct Chunking {
    pub tokens: usize,
    /// Where each [`Stage`] starts, in bytes, and then where the last one ends.
    stages: [usize; 5],
    /// For a whole tile, if its geometry allows.
    pub(super) schedule: Option<Arc<Schedule>>,
}

/// A stretch of the scratch, which holds a chunk's tokens as gapless rows.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// In place, the keys that wait to be written. Out of place, the finished keys while they are drained.
    Keys,
    Values,
    /// Out of place, either half before it is emitted.
    Gathered,
    /// Either half, unshuffled, before a cast to another size.
    Uncast,
}

impl Route {
    /// The CPU must have the features of `kernels`, as it does for any table that is handed out.
    pub fn new(
        kernels: &'static Kernels,
        is_reference: bool,
        from: Format,
        to: Format,
        transform: Transform,
    ) -> Result<Self> {
        let mut source = Half::BOTH.map(|half| Side::new(kernels, &from, half, Direction::Unpack));
        let mut destination = Half::BOTH.map(|half| Side::new(kernels, &to, half, Direction::Pack));
        // A value that follows its key on both sides is copied as more of that key.
        if transform.only_moves() && [from, to].iter().all(|format| format.is_fused() && !format.is_packed())
        {
            for [keys, values] in [&mut source, &mut destination] {
                keys.channels += std::mem::take(&mut values.channels);
            }
        }
        let block_size = to.shape().block_size;
        let is_chunked = !to.is_packed() || block_size > WHOLE_TILE_TOKENS;
        // Only rows that stay where they are can be cut up in place.
        let [in_place, out_of_place] = [!to.is_packed() && from.same_places(&to), is_chunked]
            .map(|divisible| if divisible { block_size.min(CHUNK_TOKENS) } else { block_size });
        let [keys, values] = destination.map(|side| side.row_bytes());
        let gathered = if to.is_packed() { keys.max(values) } else { 0 };
        let resizes = from.is_packed() && from.dtype().size() != to.dtype().size();
        let uncast = if resizes { source[0].row_bytes().max(source[1].row_bytes()) } else { 0 };
        let only_copies = Half::BOTH.map(|half| source[half].is_rows() && !transform.changes(half));
        let outputs = Half::BOTH
            .map(|half| Output::choose(kernels, &from, &source[half], &destination[half], only_copies[half]));
        let goes_straight = out_of_place == block_size && outputs.iter().all(|output| output.reads_source);
        let keeps_its_order = from.layout() == to.layout()
            && from.shape().block_size == block_size
            && transform.only_moves()
            && !is_reference;
        let is_gapless = |format: &Format| {
            let (keys, row) = (format.strides(Half::Keys), format.shape().row());
            let has_whole_rows = format.is_fused() || format.shape().is_latent();
            has_whole_rows
                && (format.is_packed() || block_size == 1 || keys.token == row)
                && (format.shape().heads == 1 || keys.head == block_size * row)
        };
        let schedule = |in_place: bool| {
            if keeps_its_order && to.is_packed() && !in_place {
                return Some(Schedule::copying(block_size, &destination));
            }
            let geometry = Geometry::new(&from, &to, source, destination, in_place);
            geometry.filter(|_| !is_reference && transform.only_moves()).map(Schedule::of)
        };
        let moves_singly =
            source.iter().chain(&destination).any(|side| !side.is_rows() && side.shuffle.is_none());
        Ok(Self {
            in_place: Chunking::new(in_place, [keys, values, 0, 0], schedule(true)),
            out_of_place: Chunking::new(
                out_of_place,
                [keys, values, gathered, uncast],
                if goes_straight { schedule(false) } else { None },
            ),
            caster: Caster::new(kernels, from.dtype(), to.dtype(), &transform)?,
            copies_blocks: keeps_its_order && is_gapless(&from) && is_gapless(&to),
            is_identity: from.shape() == to.shape() && from.same_places(&to) && transform.only_moves(),
            waits_for_the_core: moves_singly || (to.dtype().size() == 1 && transform.casts()),
            write_backs: Half::BOTH.map(|half| {
                WriteBack::choose(&from, &to, half, source[half].is_rows() && destination[half].is_rows())
            }),
            outputs,
            forced_prefetching: None,
            from,
            to,
            is_reference,
            kernels,
            transform,
            only_copies,
            source,
            destination,
        })
    }

    /// In place, block ids name blocks of this size.
    pub fn larger_block_size(&self) -> usize {
        self.from.shape().block_size.max(self.to.shape().block_size)
    }

    /// The size of a token of one head in the destination.
    pub fn token_bytes(&self) -> usize {
        self.to.shape().row() * self.to.dtype().size()
    }

    /// The size of one block of the larger size, which is the scratch that regrouping needs without swaps.
    pub fn block_bytes(&self) -> usize {
        self.larger_block_size() * self.to.shape().heads * self.token_bytes()
    }

    pub(super) fn halves(&self) -> &'static [Half] {
        &Half::BOTH[..1 + usize::from(self.destination[Half::Values].channels > 0)]
    }
}

impl Chunking {
    /// `rows` are the bytes of one token in each stage. A format needs no memory, so its sizes may be vast.
    fn new(tokens: usize, rows: [usize; 4], schedule: Option<Arc<Schedule>>) -> Self {
        let mut stages = [0usize; 5];
        for (index, row) in rows.into_iter().enumerate() {
            stages[index + 1] =
                stages[index].saturating_add(tokens.saturating_mul(row).div_ceil(LINE).saturating_mul(LINE));
        }
        Self { tokens, stages, schedule }
    }

    pub fn scratch_bytes(&self) -> usize {
        let [.., end] = self.stages;
        end
    }

    pub(super) fn stage(&self, stage: Stage) -> Range<usize> {
        self.stages[stage as usize]..self.stages[stage as usize + 1]
    }
}

impl From<Half> for Stage {
    fn from(half: Half) -> Self {
        [Self::Keys, Self::Values][half]
    }
}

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

    /// Gapless rows of as many channels.
    pub fn as_rows(&self) -> Self {
        let arrangement = Arrangement { pattern: Pattern::ROWS, ..self.arrangement };
        Self { arrangement, stride: self.row_bytes(), shuffle: None, narrow_shuffle: None, ..*self }
    }

    /// How a token's bits go to another side, if they need no stage between.
    #[inline]
    pub fn scatter_to(&self, other: &Self) -> Option<Scatter> {
        let sides = [(self.arrangement.pattern, self.stride), (other.arrangement.pattern, other.stride)];
        Scatter::new(sides, other.arrangement.size, other.channels)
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

//! What a request means: which tokens go where. Everything that moves a token learns it here.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::list::List;
use super::repeats;
use super::tokens::{Listing, Tokens};
use crate::{Error, Result};

/// A request that has been checked against a plan, from [`DryRun::add`](crate::offload::DryRun::add).
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let plan = Plan::pack(Format::fused(DType::F16, shape, Order::HeadMajor)?, Layout::Vec)?;
/// let mut dry_run = offload::DryRun::new(Request::mapped(&[1], &[2]).with_tokens(50));
/// let moves = dry_run.add(&plan, Some(&[0..1 << 20]), &[1 << 20..2 << 20])?.expect("a new layer").to_vec()?;
/// let moves = Vec::from_iter(moves.iter().map(|run| (run.source, run.destination, run.len)));
/// assert_eq!(moves, [(Some(64), 128, 50), (None, 178, 14)]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Moves<'a> {
    from: List<'a>,
    to: List<'a>,
    /// Later positions of the destination's blocks are zeroed.
    live: usize,
    /// Unless it is all of them, the positions in the destination's block list that are written.
    written: Option<Arc<Vec<usize>>>,
    pub(crate) overlap: Overlap,
}

/// How the tokens that are written lie to those that are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Overlap {
    /// They are in other memory, or in other blocks.
    Apart,
    /// Each is written over itself.
    Itself,
    /// One may be written over another, so all are read first. There are so many.
    Others { slots: usize },
}

/// Neighbouring slots of one block, and what they are filled with.
///
/// In place between block sizes, the blocks are those of the larger size, as the request's ids are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// The first of as many slots in one block of the source, or `None` for zeros.
    pub source: Option<usize>,
    /// The first slot that is written.
    pub destination: usize,
    /// How many slots there are.
    pub len: usize,
}

/// Neighbouring `tokens` of one destination block. They take `live` of the request's tokens from `first` on, each of
/// which has a place in the source, and then zeros.
#[derive(Clone, Debug)]
pub(crate) struct Fill {
    /// Its first token's, among the slots that are listed, or those of the blocks that are written.
    pub position: usize,
    pub block: usize,
    pub tokens: Range<usize>,
    pub first: usize,
    pub live: usize,
}

impl<'a> Moves<'a> {
    /// Both lists must have places for `live` tokens.
    pub(super) fn new(from: List<'a>, to: List<'a>, live: usize, overlap: Overlap) -> Result<Self> {
        let written = to.blocks().map(|ids| repeats::written_positions(&from, &to, ids, live)).transpose()?;
        Ok(Self { from, to, live, written: written.flatten().map(Arc::new), overlap })
    }

    /// The same moves within one cache, whose blocks have the same bytes on both sides.
    pub(super) fn within_one_cache(self) -> Result<Self> {
        let written = self.fills(usize::MAX).map(|fill| fill.block);
        let read = self.fills(usize::MAX).flat_map(|fill| self.sources(fill.first, fill.live));
        if repeats::are_disjoint(written, read.map(|(block, _)| block))? {
            return Ok(self);
        }
        let slots = self.fills(usize::MAX).map(|fill| fill.tokens.len()).sum();
        Ok(Self { overlap: Overlap::Others { slots }, ..self })
    }

    /// Every slot that is written, once, in the request's order.
    ///
    /// # Errors
    ///
    /// The list cannot be allocated.
    pub fn to_vec(&self) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for Fill { block, tokens, first, live, .. } in self.fills(usize::MAX) {
            let sources = self.sources(first, live);
            let sources = sources
                .map(|(block, tokens)| (Some(block * self.from.block_size + tokens.start), tokens.len()));
            let mut destination = block * self.to.block_size + tokens.start;
            for (source, len) in sources.chain([(None, tokens.len() - live)]).filter(|&(_, len)| len > 0) {
                push(&mut moves, Move { source, destination, len })?;
                destination += len;
            }
        }
        if self.blocks().is_some() { Ok(moves) } else { last_writes(&moves) }
    }

    /// Whether it is in place, and every token stays in its slot.
    pub fn stays_in_place(&self) -> bool {
        self.overlap == Overlap::Itself
    }

    /// Whether a slot that is written may also be read, so that the moves cannot all be made at once.
    pub fn may_overwrite_its_source(&self) -> bool {
        self.overlap != Overlap::Apart
    }

    pub(crate) fn source(&self) -> &Tokens<'a> {
        &self.from.tokens
    }

    pub(crate) fn destination(&self) -> &Tokens<'a> {
        &self.to.tokens
    }

    /// How many different blocks are written, and their size. `None` if the destination is by slots, which may repeat.
    pub(crate) fn blocks(&self) -> Option<(usize, usize)> {
        let count = self.written.as_ref().map_or(self.to.blocks()?.len(), |written| written.len());
        Some((count, self.to.block_size))
    }

    /// No more slots than this are written.
    pub(crate) fn most_slots(&self) -> usize {
        self.blocks().map_or(self.live, |(count, size)| count * size)
    }

    /// Every fill, in order. None crosses a multiple of `chunk` in its block.
    pub(crate) fn fills(&self, chunk: usize) -> impl Iterator<Item = Fill> {
        self.fills_in(0..self.most_slots(), chunk)
    }

    /// Those at some [positions](Fill::position).
    #[inline]
    pub(crate) fn fills_in(&self, positions: Range<usize>, chunk: usize) -> impl Iterator<Item = Fill> {
        let size = self.blocks().map_or(usize::MAX, |(_, size)| size);
        in_blocks(positions, size).flat_map(move |(index, tokens)| self.fills_of(index, tokens, chunk))
    }

    /// The same, but as fills of at most `most` tokens from 0 on, whose destinations need not be neighbours.
    #[inline]
    pub(crate) fn batches_in(&self, positions: Range<usize>, most: usize) -> impl Iterator<Item = Fill> {
        // Where every block is written, a batch may take several.
        let size = if self.written.is_some() { self.to.block_size } else { usize::MAX };
        let stretch = move |first, left: usize| (0, 0..self.to.stretch(first..first + left.min(most)).1);
        let fills =
            in_blocks(positions, size).flat_map(move |(index, tokens)| self.cut(index, tokens, stretch));
        fills.map(|fill| Fill { tokens: 0..fill.tokens.len(), ..fill })
    }

    /// Whether its source's runs have fewer than so many tokens, on average.
    pub(crate) fn has_short_sources(&self, fill: &Fill, few: usize) -> bool {
        self.sources(fill.first, fill.live).nth(fill.live / few + 1).is_some()
    }

    /// A guess at the first position from which `len` tokens are neighbours in the destination, and if so asked in the
    /// source too.
    pub(crate) fn next_run(&self, mut positions: Range<usize>, len: usize, in_both: bool) -> Option<usize> {
        let is_run = |list: &List, at| list.tokens.seems_a_run(at, len, list.block_size);
        positions.find(|&at| is_run(&self.to, at) && (!in_both || is_run(&self.from, at)))
    }

    /// Those of some `tokens` of one of the [`blocks`](Self::blocks). Slots count as one such block.
    #[inline]
    pub(crate) fn fills_of(
        &self,
        index: usize,
        tokens: Range<usize>,
        chunk: usize,
    ) -> impl Iterator<Item = Fill> {
        self.cut(index, tokens, move |first, left| self.to.tokens.run(first, left, self.to.block_size, chunk))
    }

    /// The same, where `run` says which block and places a token and those after it take, of so many that are left.
    #[inline]
    fn cut(
        &self,
        index: usize,
        tokens: Range<usize>,
        run: impl Fn(usize, usize) -> (usize, Range<usize>),
    ) -> impl Iterator<Item = Fill> {
        let size = self.to.block_size;
        let before = self.written.as_ref().map_or(index, |written| written[index]) * size;
        let (mut next, end) = (before + tokens.start, before + tokens.end);
        // A block is written whole, unless slots say to skip some of it.
        let zeroes_gaps =
            matches!((self.from.tokens.0, self.to.tokens.0), (Listing::Blocks(_), Listing::Blocks(_)));
        // What is left of a run of the destination's slots, after a gap in its source.
        let (mut block, mut rest) = (0, 0..0);
        std::iter::from_fn(move || {
            while next < end {
                let first = next;
                if rest.is_empty() {
                    if !self.to.stretch(first..first + 1).0 {
                        next += 1;
                        continue;
                    }
                    (block, rest) = run(first, end - first);
                }
                let tokens = rest.clone();
                let wanted = self.live.saturating_sub(first).min(tokens.len());
                let (has_source, alike) = self.from.stretch(first..first + wanted);
                let len = if has_source && alike == wanted { tokens.len() } else { alike };
                (next, rest.start) = (next + len, rest.start + len);
                if has_source || zeroes_gaps {
                    let live = if has_source { alike } else { 0 };
                    let (position, tokens) =
                        (first - before + index * size, tokens.start..tokens.start + len);
                    return Some(Fill { position, block, tokens, first, live });
                }
            }
            None
        })
    }

    fn sources(&self, first: usize, live: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.from.tokens.runs(first..first + live, self.from.block_size)
    }
}

/// Each block of `size` that has some of the positions, and which of its own those are.
#[inline]
fn in_blocks(Range { start, end }: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let own = move |index: usize| start.saturating_sub(index * size)..size.min(end - index * size);
    (start / size..end.div_ceil(size)).map(move |index| (index, own(index)))
}

fn no_memory<T>(len: usize) -> Error {
    Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()), purpose: "listing a request's moves" }
}

/// There may be a move for each of the request's tokens, and a failed allocation would abort the process.
fn push(moves: &mut Vec<Move>, new: Move) -> Result<()> {
    moves.try_reserve(1).map_err(|_| no_memory::<Move>(moves.len() + 1))?;
    moves.push(new);
    Ok(())
}

/// What is left of moves by slots, where the last write to a slot wins.
fn last_writes(moves: &[Move]) -> Result<Vec<Move>> {
    let (mut kept, mut later) = (Vec::<Move>::new(), HashSet::new());
    let slots: usize = moves.iter().map(|run| run.len).sum();
    later.try_reserve(slots).map_err(|_| no_memory::<usize>(slots))?;
    for run in moves.iter().rev() {
        let mut end = run.len;
        while end > 0 {
            let len = (0..end).rev().take_while(|at| later.insert(run.destination + at)).count();
            let start = end - len;
            if len > 0 {
                let source = run.source.map(|slot| slot + start);
                push(&mut kept, Move { source, destination: run.destination + start, len })?;
            }
            // The slot before these is written again later.
            end = start.saturating_sub(1);
        }
    }
    kept.reverse();
    Ok(kept)
}

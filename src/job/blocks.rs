//! Checking lists of block ids, and finding the entries that are written.

use std::ops::Range;
use std::sync::Arc;

use super::repeats;
use crate::format::Shape;
use crate::{Error, Result};

/// One side's ids. Each is a block of its cache, is null, or is padding that holds no live token.
#[derive(Clone, Copy, Debug)]
pub(super) struct List<'a> {
    pub ids: &'a [usize],
    pub block_size: usize,
    /// Only if it is listed.
    null: Option<usize>,
}

impl<'a> List<'a> {
    /// Checks the ids, and that their blocks hold `tokens`.
    pub fn new(
        ids: &'a [usize],
        side: &'static str,
        &Shape { blocks, block_size, .. }: &Shape,
        tokens: Option<usize>,
        null: Option<usize>,
    ) -> Result<Self> {
        let live = tokens.map_or(ids.len(), |tokens| tokens.div_ceil(block_size));
        let is_valid =
            |at: usize, id: usize| id < blocks || Some(id) == null || (is_negative(id) && at >= live);
        if let Some((_, &block)) = ids.iter().enumerate().find(|&(at, &id)| !is_valid(at, id)) {
            return Err(Error::BlockOutOfRange { side, block, blocks });
        }
        let capacity = ids.len().checked_mul(block_size);
        let capacity = capacity.ok_or(Error::Overflow { what: "the size of the listed blocks" })?;
        match tokens {
            Some(tokens) if tokens > capacity => Err(Error::TooManyTokens { side, tokens, capacity }),
            _ => Ok(Self { ids, block_size, null: null.filter(|null| ids.contains(null)) }),
        }
    }

    /// The slot of a listed token, unless it is in a null block.
    pub fn slot(&self, token: usize) -> Option<usize> {
        let id = self.ids[token / self.block_size];
        (Some(id) != self.null).then(|| id * self.block_size + token % self.block_size)
    }

    /// Whether any of these tokens is in a null block.
    pub fn lacks_any(&self, tokens: Range<usize>) -> bool {
        self.null.is_some_and(|null| self.holding(tokens).contains(&null))
    }

    /// Whether there are some, and all are in null blocks.
    fn lacks_all(&self, tokens: Range<usize>) -> bool {
        self.null.is_some_and(|null| !tokens.is_empty() && self.holding(tokens).iter().all(|&id| id == null))
    }

    fn holding(&self, tokens: Range<usize>) -> &[usize] {
        if tokens.is_empty() {
            &[]
        } else {
            &self.ids[tokens.start / self.block_size..tokens.end.div_ceil(self.block_size)]
        }
    }
}

fn is_negative(id: usize) -> bool {
    id.cast_signed() < 0
}

/// A source's list and a destination's, known to suit each other.
#[derive(Clone, Debug)]
pub(super) struct Blocks<'a> {
    pub from: List<'a>,
    pub to: &'a [usize],
    /// Positions from here on are zeroed.
    pub tokens: usize,
    /// Unless it is all of them, the positions in `to` that are written: no padding, null block or repeat.
    written: Option<Arc<Vec<usize>>>,
}

impl<'a> Blocks<'a> {
    pub fn new(from: List<'a>, to: List<'a>, tokens: Option<usize>) -> Result<Self> {
        let (sources, destinations, size) = (from.ids.len(), to.ids.len(), to.block_size);
        let live = tokens.unwrap_or(sources * from.block_size);
        if tokens.is_none() && destinations != live.div_ceil(size) {
            return Err(Error::BlockCountMismatch { sources, destinations, expected: live.div_ceil(size) });
        }
        let is_skipped = |at: usize| {
            let id = to.ids[at];
            is_negative(id) || Some(id) == to.null || from.lacks_all(at * size..live.min((at + 1) * size))
        };
        let mut blocks = Self { from, to: to.ids, tokens: live, written: None };
        let Some(mut firsts) = repeats::first_mentions(to.ids, is_skipped)? else { return Ok(blocks) };

        // A destination that is listed again must have the same source, which takes blocks of the same size.
        let mut repeats = (0..destinations).filter(|&at| firsts[at] < at);
        let has_two_sources =
            |&at: &usize| from.block_size != size || from.ids.get(at) != from.ids.get(firsts[at]);
        if let Some(at) = repeats.clone().find(has_two_sources) {
            return Err(Error::DuplicateDestination { block: to.ids[at] });
        }
        // Which of that block's tokens are live would depend on whether the repeat counts as a position.
        if let (Some(repeat), Some(last_new)) =
            (repeats.next(), (0..destinations).rfind(|&at| firsts[at] == at))
            && repeat < last_new
            && live < (last_new + 1) * size
        {
            return Err(Error::AmbiguousTokens {
                tokens: live,
                repeated: to.ids[repeat],
                block: to.ids[last_new],
            });
        }
        let mut positions = 0..;
        firsts.retain(|&first| positions.next() == Some(first));
        firsts.shrink_to_fit();
        blocks.written = Some(Arc::new(firsts));
        Ok(blocks)
    }

    /// How many different blocks are written.
    pub fn count(&self) -> usize {
        self.written.as_ref().map_or(self.to.len(), |written| written.len())
    }

    /// Where one of those is listed.
    pub fn position(&self, index: usize) -> usize {
        self.written.as_ref().map_or(index, |written| written[index])
    }
}

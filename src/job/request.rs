//! Which tokens to move, and checking that against a plan.

use std::sync::Arc;

use super::repeats;
use crate::format::Shape;
use crate::plan::Plan;
use crate::{Error, Result};

/// Which tokens to move. A slice of block ids converts to [`Request::blocks`].
///
/// ```
/// # use kvpack::*;
/// // 100 tokens from blocks 0 and 1 into blocks 7 and 3, with the rest of block 3 zeroed.
/// let request = Request::mapped(&[0, 1], &[7, 3]).with_tokens(100);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    target: Target<'a>,
    tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Target<'a> {
    Same(&'a [usize]),
    Mapped { from: &'a [usize], to: &'a [usize] },
    Slots(&'a [i64]),
}

/// A request that has been checked against a plan.
#[derive(Clone, Debug)]
pub(super) enum Checked<'a> {
    Blocks(Blocks<'a>),
    Slots(&'a [i64]),
}

#[derive(Clone, Debug)]
pub(super) struct Blocks<'a> {
    pub from: &'a [usize],
    pub to: &'a [usize],
    /// Positions from here on are zeroed.
    pub tokens: usize,
    /// If `to` lists a block twice, the positions at which it first lists each.
    firsts: Option<Arc<Vec<usize>>>,
}

impl Blocks<'_> {
    /// How many different blocks are written.
    pub fn count(&self) -> usize {
        self.firsts.as_ref().map_or(self.to.len(), |firsts| firsts.len())
    }

    /// Where one of those is listed.
    pub fn position(&self, index: usize) -> usize {
        self.firsts.as_ref().map_or(index, |firsts| firsts[index])
    }
}

impl<'a> Request<'a> {
    /// These blocks, in the request's token order, with the same ids in source and destination.
    ///
    /// A block listed twice is moved once, as at its first position. In place between block sizes, the ids
    /// are those of the larger blocks; out of place, that takes [`mapped`](Self::mapped).
    pub fn blocks(ids: &'a [usize]) -> Self {
        Self { target: Target::Same(ids), tokens: None }
    }

    /// The tokens of the `source` blocks, in order, into the `destination` blocks.
    ///
    /// The block sizes may differ. What the source does not fill of the last block becomes zero.
    pub fn mapped(source: &'a [usize], destination: &'a [usize]) -> Self {
        Self { target: Target::Mapped { from: source, to: destination }, tokens: None }
    }

    /// The source's token `i` into the destination's slot `slots[i]`, which is `block * block_size + token`.
    ///
    /// Negative slots are skipped, and the last write to a slot wins. All other slots keep their contents.
    pub fn slots(slots: &'a [i64]) -> Self {
        Self { target: Target::Slots(slots), tokens: None }
    }

    /// Only the first `tokens` tokens are live: every later slot of the destination blocks becomes zero.
    ///
    /// It is an error if that would zero part of a block that is listed after a repeat.
    #[must_use]
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    pub(super) fn check(&self, plan: &Plan, in_place: bool) -> Result<Checked<'a>> {
        let (source, destination) = (plan.source().shape(), plan.destination().shape());
        let moves = || Err(Error::NotInPlace { rule: "the request moves tokens to other blocks or slots" });
        let (from, to) = match (self.target, self.tokens) {
            (Target::Slots(_), _) if in_place => return moves(),
            (Target::Slots(_), Some(tokens)) => return Err(Error::TokensWithSlots { tokens }),
            (Target::Slots(slots), None) => return check_slots(slots, &source, &destination),
            (Target::Same(_), _) if !in_place && source.block_size != destination.block_size => {
                return Err(Error::UnmappedBlocks { from: source.block_size, to: destination.block_size });
            }
            (Target::Same(ids), _) => (ids, ids),
            (Target::Mapped { from, to }, _) => (from, to),
        };
        if !in_place {
            return check_map(from, to, self.tokens, &source, &destination);
        }
        if from != to {
            return moves();
        }
        let larger = if source.block_size == plan.route.larger_block_size() { source } else { destination };
        let capacity = capacity(to, &larger, "cache", self.tokens)?;
        check_repeats(from, to, self.tokens.unwrap_or(capacity), larger.block_size, true)
    }
}

/// Checks the ids, and that their blocks hold `tokens`. Gives the number that they can hold.
fn capacity(ids: &[usize], shape: &Shape, side: &'static str, tokens: Option<usize>) -> Result<usize> {
    if let Some(&block) = ids.iter().find(|&&id| id >= shape.blocks) {
        return Err(Error::BlockOutOfRange { side, block, blocks: shape.blocks });
    }
    let capacity = ids.len().checked_mul(shape.block_size);
    let capacity = capacity.ok_or(Error::Overflow { what: "the size of the listed blocks" })?;
    match tokens {
        Some(tokens) if tokens > capacity => Err(Error::TooManyTokens { side, tokens, capacity }),
        _ => Ok(capacity),
    }
}

fn check_map<'a>(
    from: &'a [usize],
    to: &'a [usize],
    tokens: Option<usize>,
    source: &Shape,
    destination: &Shape,
) -> Result<Checked<'a>> {
    let available = capacity(from, source, "source", tokens)?;
    capacity(to, destination, "destination", tokens)?;
    let expected = available.div_ceil(destination.block_size);
    if tokens.is_none() && to.len() != expected {
        return Err(Error::BlockCountMismatch { sources: from.len(), destinations: to.len(), expected });
    }
    let same_size = source.block_size == destination.block_size;
    check_repeats(from, to, tokens.unwrap_or(available), destination.block_size, same_size)
}

/// Checks that a destination which is listed again has the same source, which takes blocks of the `same_size`.
fn check_repeats<'a>(
    from: &'a [usize],
    to: &'a [usize],
    tokens: usize,
    block_size: usize,
    same_size: bool,
) -> Result<Checked<'a>> {
    let Some(mut firsts) = repeats::first_mentions(to)? else {
        return Ok(Checked::Blocks(Blocks { from, to, tokens, firsts: None }));
    };
    let mut repeats = (0..to.len()).filter(|&at| firsts[at] != at);
    if let Some(at) = repeats.clone().find(|&at| !same_size || from.get(at) != from.get(firsts[at])) {
        return Err(Error::DuplicateDestination { block: to[at] });
    }
    // Which of that block's tokens are live would depend on whether the repeat counts as a position.
    if let (Some(repeat), Some(&last_new)) = (repeats.next(), firsts.iter().max())
        && repeat < last_new
        && tokens < (last_new + 1) * block_size
    {
        return Err(Error::AmbiguousTokens { tokens, repeated: to[repeat], block: to[last_new] });
    }
    let mut positions = 0..;
    firsts.retain(|&first| positions.next() == Some(first));
    firsts.shrink_to_fit();
    Ok(Checked::Blocks(Blocks { from, to, tokens, firsts: Some(Arc::new(firsts)) }))
}

fn check_slots<'a>(slots: &'a [i64], source: &Shape, destination: &Shape) -> Result<Checked<'a>> {
    let capacity = source.blocks * source.block_size;
    if slots.len() > capacity {
        return Err(Error::TooManyTokens { side: "source", tokens: slots.len(), capacity });
    }
    let end = destination.blocks * destination.block_size;
    match slots.iter().position(|&slot| slot >= end as i64) {
        Some(token) => Err(Error::SlotOutOfRange { token, slot: slots[token], slots: end }),
        None => Ok(Checked::Slots(slots)),
    }
}

impl<'a, Ids: AsRef<[usize]> + ?Sized> From<&'a Ids> for Request<'a> {
    fn from(ids: &'a Ids) -> Self {
        Self::blocks(ids.as_ref())
    }
}

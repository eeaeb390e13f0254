//! Which tokens to move, and checking that against a plan.

use super::blocks::{Blocks, List};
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
    /// The source's and the destination's.
    null_blocks: [Option<usize>; 2],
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

impl<'a> Request<'a> {
    /// These blocks, in the request's token order, with the same ids in source and destination.
    ///
    /// A block listed twice is moved once, as at its first position. In place between block sizes, the ids
    /// are those of the larger blocks; out of place, that takes [`mapped`](Self::mapped).
    pub fn blocks(ids: &'a [usize]) -> Self {
        Self::of(Target::Same(ids))
    }

    /// The tokens of the `source` blocks, in order, into the `destination` blocks.
    ///
    /// The block sizes may differ. What the source does not fill of the last block becomes zero.
    pub fn mapped(source: &'a [usize], destination: &'a [usize]) -> Self {
        Self::of(Target::Mapped { from: source, to: destination })
    }

    /// The source's token `i` into the destination's slot `slots[i]`, which is `block * block_size + token`.
    ///
    /// Negative slots are skipped, and the last write to a slot wins. All other slots keep their contents.
    pub fn slots(slots: &'a [i64]) -> Self {
        Self::of(Target::Slots(slots))
    }

    /// Only the first `tokens` tokens are live: every later slot of the destination blocks becomes zero.
    ///
    /// Past the last token, a negative id (one above `isize::MAX`, as `as usize` makes it) is padding, and is skipped.
    /// It is an error if the count would zero part of a block that is listed after a repeat.
    #[must_use]
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// An entry equal to `id` keeps its place in the count of tokens, and is neither read nor written.
    ///
    /// A destination block whose live tokens all come from null blocks is left alone. Where only some do, they become
    /// zero.
    ///
    /// ```
    /// # use kvpack::*;
    /// // A sliding window has left the first 128 of these tokens behind.
    /// let request = Request::blocks(&[0, 0, 7]).with_tokens(130).with_null_block(0);
    /// ```
    #[must_use]
    pub fn with_null_block(self, id: usize) -> Self {
        self.with_null_blocks(Some(id), Some(id))
    }

    /// The same for each cache by itself. An unpaged cache or a staging buffer has none, and uses its block 0.
    #[must_use]
    pub fn with_null_blocks(self, source: Option<usize>, destination: Option<usize>) -> Self {
        Self { null_blocks: [source, destination], ..self }
    }

    fn of(target: Target<'a>) -> Self {
        Self { target, tokens: None, null_blocks: [None; 2] }
    }

    pub(super) fn check(&self, plan: &Plan, in_place: bool) -> Result<Checked<'a>> {
        let (source, destination) = (plan.source().shape(), plan.destination().shape());
        let moves = || Err(Error::NotInPlace { rule: "the request moves tokens to other blocks or slots" });
        let (from, to) = match (self.target, self.tokens) {
            (Target::Slots(_), _) if in_place => return moves(),
            (Target::Slots(_), Some(tokens)) => return Err(Error::TokensWithSlots { tokens }),
            (Target::Slots(_), _) if self.null_blocks != [None; 2] => {
                return Err(Error::NullBlockWithSlots {});
            }
            (Target::Slots(slots), None) => return check_slots(slots, &source, &destination),
            (Target::Same(_), _) if !in_place && source.block_size != destination.block_size => {
                return Err(Error::UnmappedBlocks { from: source.block_size, to: destination.block_size });
            }
            (Target::Same(ids), _) => (ids, ids),
            (Target::Mapped { from, to }, _) => (from, to),
        };
        let [source_null, null] = self.null_blocks;
        let (from, to) = if !in_place {
            let from = List::new(from, "source", &source, self.tokens, source_null)?;
            (from, List::new(to, "destination", &destination, self.tokens, null)?)
        } else if (from, source_null) == (to, null) {
            let larger =
                if source.block_size == plan.route.larger_block_size() { source } else { destination };
            List::new(to, "cache", &larger, self.tokens, null).map(|list| (list, list))?
        } else {
            return moves();
        };
        // The one block of a whole sequence is 0, and so is the commonest null block.
        for (side, one, other) in [("source", from, to), ("destination", to, from)] {
            if let [block] = *one.ids
                && self.null_blocks == [Some(block); 2]
                && one.block_size != other.block_size
                && other.ids.iter().any(|&id| id != block)
            {
                return Err(Error::AmbiguousNullBlock { side, block });
            }
        }
        Blocks::new(from, to, self.tokens).map(Checked::Blocks)
    }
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

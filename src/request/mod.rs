//! Which tokens to move, and checking that against two shapes.

mod ids;
mod list;
mod moves;
mod repeats;
mod tokens;

pub use ids::Id;
pub(crate) use ids::Ids;
pub(crate) use moves::{Fill, Overlap};
pub use moves::{Move, Moves};
pub use tokens::Tokens;

use crate::format::Shape;
use crate::{Error, Result};
use list::List;
use tokens::Listing;

/// Which tokens to move. A slice of block ids converts to [`Request::blocks`], and every list takes any [`Id`].
///
/// ```
/// # use kvpack::*;
/// // 100 tokens from blocks 0 and 1 into blocks 7 and 3, with the rest of block 3 zeroed.
/// let request = Request::mapped(&[0, 1], &[7, 3]).with_tokens(100);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// `None` for the same as the destination's.
    source: Option<Tokens<'a>>,
    destination: Tokens<'a>,
    tokens: Option<usize>,
    /// The source's and the destination's.
    null_blocks: [Option<usize>; 2],
}

/// How much of one cache has the same bytes in two formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preserved {
    /// Each block of the larger size.
    Blocks,
    Tiles,
    /// Each element keeps its place and its bits.
    Elements,
}

impl<'a> Request<'a> {
    /// These blocks, in the request's token order, with the same ids in source and destination.
    ///
    /// A block listed twice is moved once, as at its first position. In place between block sizes, the ids
    /// are those of the larger blocks; out of place, that takes [`mapped`](Self::mapped).
    pub fn blocks(ids: &'a [impl Id]) -> Self {
        Tokens::blocks(ids).into()
    }

    /// The tokens of the `source` blocks, in order, into the `destination` blocks.
    ///
    /// The block sizes may differ. What the source does not fill of the last block becomes zero.
    pub fn mapped(source: &'a [impl Id], destination: &'a [impl Id]) -> Self {
        Self::between(Tokens::blocks(source), Tokens::blocks(destination))
    }

    /// The source's token `i` into the destination's slot `slots[i]`, which is `block * block_size + token`.
    ///
    /// Negative slots are skipped, and the last write to a slot wins. All other slots keep their contents.
    pub fn slots(slots: &'a [impl Id]) -> Self {
        Self::between(Tokens::IN_ORDER, Tokens::slots(slots))
    }

    /// The general request, with either side by blocks or by slots.
    ///
    /// Destination blocks are filled as by [`mapped`](Self::mapped), and destination slots as by
    /// [`slots`](Self::slots). A token with a negative slot on either side is skipped, and its destination keeps its
    /// contents. In place, tokens move within the cache, and every token is read before any is written.
    ///
    /// ```
    /// # use kvpack::*;
    /// let format = Format::fused(DType::Bits8, Shape::latent(2, 4, 1), Order::HeadMajor)?;
    /// let mut cache = [10u8, 11, 12, 13, 14, 15, 16, 17];
    /// let request = Request::between(Tokens::slots(&[1, 4, 6]), Tokens::slots(&[0, 1, 2]));
    /// Plan::builder(format, format).build()?.run_in_place(&mut cache, request)?;
    /// assert_eq!(cache, [11, 14, 16, 13, 14, 15, 16, 17]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn between(source: Tokens<'a>, destination: Tokens<'a>) -> Self {
        Self { source: Some(source), ..destination.into() }
    }

    /// Only the first `tokens` tokens are live: every later slot of the destination blocks becomes zero.
    ///
    /// Past the last token, a negative id (one above `isize::MAX`, as `as usize` makes it) is padding, and is skipped.
    /// It is an error if the count would zero part of a block that is listed after a repeat, or would drop tokens from
    /// source slots that skip some.
    #[must_use]
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// An entry equal to `id` keeps its place in the count of tokens, and is neither read nor written.
    ///
    /// A destination block whose live tokens all come from null blocks is left alone. Where only some do, they become
    /// zero. A cache of one block is unpaged, so this does not make its block 0 null. It is an error if one of
    /// the destination's slots is in that block.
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

    /// The same for each cache by itself. A staging buffer has none, and uses its block 0.
    ///
    /// Two equal ids mean what one does. Otherwise each holds in any cache, and only a list of blocks takes one.
    #[must_use]
    pub fn with_null_blocks(self, source: Option<usize>, destination: Option<usize>) -> Self {
        Self { null_blocks: [source, destination], ..self }
    }

    /// Checks it against two caches, or against one whose two formats have this much in common.
    pub(crate) fn resolve(&self, shapes: [Shape; 2], in_place: Option<Preserved>) -> Result<Moves<'a>> {
        let [source, destination] = shapes;
        if in_place.is_some() && self.stays() {
            let larger = if source.block_size > destination.block_size { source } else { destination };
            let list =
                List::new(self.destination, "cache", &larger, self.tokens, self.null_block(1, &larger))?;
            return Moves::new(list, list, self.tokens.unwrap_or(list.capacity), Overlap::Itself);
        }
        if let Some(rule) = in_place.and_then(|preserved| self.obstacle_in_place(preserved)) {
            return Err(Error::NotInPlace { rule });
        }
        let stated = self.stated_count(shapes)?;
        let from = List::new(self.sides()[0], "source", &source, stated, self.null_block(0, &source))?;
        let to = List::new(
            self.destination,
            "destination",
            &destination,
            stated,
            self.null_block(1, &destination),
        )?;
        self.check_shared_null_block(&from, &to, shapes)?;
        self.check_counts(&from, &to)?;
        let moves = Moves::new(from, to, stated.unwrap_or(from.capacity), Overlap::Apart)?;
        if in_place.is_some() { moves.within_one_cache() } else { Ok(moves) }
    }

    fn sides(&self) -> [Tokens<'a>; 2] {
        [self.source.unwrap_or(self.destination), self.destination]
    }

    fn shared_null_block(&self) -> Option<usize> {
        self.null_blocks[0].filter(|_| self.null_blocks[0] == self.null_blocks[1])
    }

    /// The one block of an unpaged cache is 0, and so is the commonest null block, so a shared 0 is the other cache's.
    fn null_block(&self, side: usize, shape: &Shape) -> Option<usize> {
        self.null_blocks[side].filter(|_| shape.blocks > 1 || self.shared_null_block() != Some(0))
    }

    /// Whether it names the same blocks on both sides.
    fn stays(&self) -> bool {
        let Listing::Blocks(to) = self.destination.0 else { return false };
        let is_same = |from: Tokens| matches!(from.0, Listing::Blocks(from) if from == to);
        self.source.is_none_or(is_same) && self.null_blocks[0] == self.null_blocks[1]
    }

    /// Why it cannot move tokens within one cache.
    fn obstacle_in_place(&self, preserved: Preserved) -> Option<&'static str> {
        match (preserved, self.sides()[0].0, self.destination.0) {
            (_, Listing::InOrder, _) => {
                Some("a move to slots within one cache must list its source's slots or blocks too")
            }
            (Preserved::Blocks, ..) => Some(
                "tokens move to other blocks or slots only if each tile has the same bytes in both formats",
            ),
            (Preserved::Elements, ..) | (_, Listing::Blocks(_), Listing::Blocks(_)) => None,
            _ => Some(
                "tokens move by slots only with no change of layout, element type, scale or rotary order, or a block would be left in two orders or two types: convert whole blocks",
            ),
        }
    }

    /// The count of tokens, unless the source's list gives it. What does not go with the kinds of list is refused.
    fn stated_count(&self, [from, to]: [Shape; 2]) -> Result<Option<usize>> {
        let listings = self.sides().map(|side| side.0);
        let lists_blocks = listings.map(|listing| matches!(listing, Listing::Blocks(_)));
        let serves_the_other = self.shared_null_block().is_some() && lists_blocks.contains(&true);
        let has_stray_null = |&side: &usize| self.null_blocks[side].is_some() && !lists_blocks[side];
        if let Some(side) = (0..2).rfind(has_stray_null).filter(|_| !serves_the_other) {
            return Err(Error::NullBlockWithSlots { side: ["source", "destination"][side] });
        }
        match (listings, self.tokens) {
            ([_, Listing::Slots(_)], Some(tokens)) => Err(Error::TokensWithSlots { tokens }),
            ([Listing::Slots(from), Listing::Slots(to)], _) if from.len() != to.len() => {
                Err(Error::SlotCountMismatch { sources: from.len(), destinations: to.len() })
            }
            ([_, Listing::Slots(slots)], _) => Ok(Some(slots.len())),
            _ if self.source.is_none() && from.block_size != to.block_size => {
                Err(Error::UnmappedBlocks { from: from.block_size, to: to.block_size })
            }
            (_, tokens) => Ok(tokens),
        }
    }

    /// Refuses one null block for both caches, where one of them seems to use that block for tokens.
    fn check_shared_null_block(&self, from: &List, to: &List, shapes: [Shape; 2]) -> Result<()> {
        let Some(block) = self.shared_null_block() else { return Ok(()) };
        let is_in_it = |slot: i64| usize::try_from(slot).is_ok_and(|slot| slot / to.block_size == block);
        if self.null_block(1, &shapes[1]).is_some() && to.slots().is_some_and(|slots| slots.any(is_in_it)) {
            return Err(Error::AmbiguousNullBlock { side: "destination", what: "a slot of", block });
        }
        // A staging buffer that holds a whole sequence in its block 0 looks like this.
        let may_be_staged = shapes.iter().all(|shape| shape.blocks > 1) && from.block_size != to.block_size;
        for (side, list, other) in [("source", from, to), ("destination", to, from)] {
            if let (Some(null), Some(ids), Some(others)) = (list.null, list.blocks(), other.blocks())
                && may_be_staged
                && ids.len() == 1
                && others.any(|id| id != null)
            {
                return Err(Error::AmbiguousNullBlock { side, what: "only", block });
            }
        }
        Ok(())
    }

    /// Refuses a source that does not plainly say how much of the destination's blocks it fills.
    fn check_counts(&self, from: &List, to: &List) -> Result<()> {
        let Some(destinations) = to.blocks() else { return Ok(()) };
        if let (Some(slots), Some(tokens)) = (from.slots(), self.tokens) {
            // Negative slots after the last real one are padding, which a count may drop.
            let end = (0..slots.len()).rfind(|&at| slots.at(at) >= 0).map_or(slots.len(), |last| last + 1);
            if tokens < end && slots.find(0..end, |_, slot| slot < 0).is_some() {
                return Err(Error::TokensWithSkippedSlots { tokens, slots: slots.len() });
            }
        }
        let expected = from.capacity.div_ceil(to.block_size);
        if self.tokens.is_none() && destinations.len() != expected {
            let (sources, unit) = from.blocks().map_or((from.capacity, "slots"), |ids| (ids.len(), "blocks"));
            return Err(Error::BlockCountMismatch {
                sources,
                unit,
                destinations: destinations.len(),
                expected,
            });
        }
        Ok(())
    }
}

/// The same blocks, or the same slots, in the source and the destination.
impl<'a> From<Tokens<'a>> for Request<'a> {
    fn from(both: Tokens<'a>) -> Self {
        Self { source: None, destination: both, tokens: None, null_blocks: [None; 2] }
    }
}

macro_rules! from_block_ids {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<'a, T: Id, $($generics)*> From<&'a $list> for Request<'a> {
            fn from(ids: &'a $list) -> Self {
                Self::blocks(&ids[..])
            }
        }
    )*};
}
from_block_ids!([] [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

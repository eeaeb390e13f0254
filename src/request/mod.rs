//! Which tokens to move, and checking that against two shapes.

mod ids;
mod list;
mod moves;
mod repeats;
mod tokens;
mod written;

pub use ids::Id;
pub(crate) use moves::{Fill, Overlap};
pub use moves::{Move, Moves};
pub use tokens::Tokens;

use crate::format::Shape;
use crate::{Error, Result};
use list::List;
use tokens::Listing;

/// Which tokens to move. A slice of block ids converts to [`Request::blocks`].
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
pub(crate) enum Shared {
    /// Each block of the larger size.
    Blocks,
    Tiles,
    Elements,
}

impl<'a> Request<'a> {
    /// These blocks, in the request's token order, with the same ids in source and destination.
    ///
    /// A block listed twice is moved once, as at its first position. In place between block sizes, the ids
    /// are those of the larger blocks; out of place, that takes [`mapped`](Self::mapped).
    pub fn blocks(ids: &'a [usize]) -> Self {
        Tokens::blocks(ids).into()
    }

    /// The tokens of the `source` blocks, in order, into the `destination` blocks.
    ///
    /// The block sizes may differ. What the source does not fill of the last block becomes zero.
    pub fn mapped(source: &'a [usize], destination: &'a [usize]) -> Self {
        Self::between(Tokens::blocks(source), Tokens::blocks(destination))
    }

    /// The source's token `i` into the destination's slot `slots[i]`, which is `block * block_size + token`.
    ///
    /// Negative slots are skipped, and the last write to a slot wins. All other slots keep their contents.
    pub fn slots(slots: &'a [i64]) -> Self {
        Self::between(Tokens::IN_ORDER, Tokens::slots(slots))
    }

    /// The general request, with either side by blocks or by slots, and ids of any [`Id`] type.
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
    /// It is an error if the count would zero part of a block that is listed after a repeat.
    #[must_use]
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// An entry equal to `id` keeps its place in the count of tokens, and is neither read nor written.
    ///
    /// A destination block whose live tokens all come from null blocks is left alone. Where only some do, they become
    /// zero. A cache of one block is unpaged, so its block 0 is never null.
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
    #[must_use]
    pub fn with_null_blocks(self, source: Option<usize>, destination: Option<usize>) -> Self {
        Self { null_blocks: [source, destination], ..self }
    }

    /// Checks it against two caches, or against one whose two formats have this much in common.
    pub(crate) fn resolve(&self, shapes: [Shape; 2], in_place: Option<Shared>) -> Result<Moves<'a>> {
        let ([source, destination], [source_null, null]) = (shapes, self.null_blocks);
        if in_place.is_some() && self.stays() {
            let larger = if source.block_size > destination.block_size { source } else { destination };
            let list = List::new(self.destination, "cache", &larger, self.tokens, null)?;
            return Moves::new(list, list, self.tokens.unwrap_or(list.capacity), Overlap::Itself);
        }
        if let Some(rule) = in_place.and_then(|shared| self.obstacle_in_place(shared)) {
            return Err(Error::NotInPlace { rule });
        }
        let stated = self.stated_count(shapes)?;
        let from =
            List::new(self.source.unwrap_or(self.destination), "source", &source, stated, source_null)?;
        let to = List::new(self.destination, "destination", &destination, stated, null)?;
        self.check_lists(&from, &to, source.blocks.min(destination.blocks) > 1)?;
        let moves = Moves::new(from, to, stated.unwrap_or(from.capacity), Overlap::Apart)?;
        if in_place.is_some() { moves.within_one_cache() } else { Ok(moves) }
    }

    /// Whether it names the same blocks on both sides.
    fn stays(&self) -> bool {
        let Listing::Blocks(to) = self.destination.0 else { return false };
        let is_same = |from: Tokens| matches!(from.0, Listing::Blocks(from) if from == to);
        self.source.is_none_or(is_same) && self.null_blocks[0] == self.null_blocks[1]
    }

    /// Why it cannot move tokens within one cache.
    fn obstacle_in_place(&self, shared: Shared) -> Option<&'static str> {
        match (shared, self.source.unwrap_or(self.destination).0, self.destination.0) {
            (_, Listing::InOrder, _) => {
                Some("a move to slots within one cache must list its source's slots or blocks too")
            }
            (Shared::Blocks, ..) => Some(
                "tokens move to other blocks or slots only if each tile has the same bytes in both formats",
            ),
            (Shared::Elements, ..) | (_, Listing::Blocks(_), Listing::Blocks(_)) => None,
            _ => Some(
                "tokens move by slots only if both formats order a tile alike, or a block would be left in two orders",
            ),
        }
    }

    /// The count of tokens, unless the source's list gives it. What does not go with the kinds of list is refused.
    fn stated_count(&self, [from, to]: [Shape; 2]) -> Result<Option<usize>> {
        let sides = [self.source.unwrap_or(self.destination), self.destination];
        let has_null =
            |side: usize| self.null_blocks[side].is_some() && matches!(sides[side].0, Listing::Blocks(_));
        match (sides.map(|side| side.0), self.tokens) {
            ([_, Listing::Slots(_)], Some(tokens)) => Err(Error::TokensWithSlots { tokens }),
            _ if self.null_blocks != [None; 2] && !has_null(0) && !has_null(1) => {
                Err(Error::NullBlockWithSlots {})
            }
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

    /// Refuses lists that are each in order, but may well not mean together what their caller does.
    fn check_lists(&self, from: &List, to: &List, are_paged: bool) -> Result<()> {
        let Some(destinations) = to.blocks() else { return Ok(()) };
        let shared_null = self.null_blocks[0].filter(|_| self.null_blocks[0] == self.null_blocks[1]);
        // A staging buffer that holds a whole sequence in its block 0 looks like this.
        if let (Some(sources), Some(block)) =
            (from.blocks(), shared_null.filter(|_| are_paged && from.block_size != to.block_size))
        {
            for (side, null, one, other) in [
                ("source", from.null, sources, destinations),
                ("destination", to.null, destinations, sources),
            ] {
                if null.is_some()
                    && one.len() == 1
                    && other.find(0..other.len(), |_, id| Some(id) != null).is_some()
                {
                    return Err(Error::AmbiguousNullBlock { side, block });
                }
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

impl<'a, Ids: AsRef<[usize]> + ?Sized> From<&'a Ids> for Request<'a> {
    fn from(ids: &'a Ids) -> Self {
        Self::blocks(ids.as_ref())
    }
}

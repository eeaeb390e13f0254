//! One side of a request, checked against its cache.

use std::ops::Range;

use super::ids::Ids;
use super::tokens::{Listing, Tokens};
use crate::format::Shape;
use crate::{Error, Result};

/// Each entry is in the cache, is null, is a skipped slot, or is padding that holds no live token.
#[derive(Clone, Copy, Debug)]
pub(super) struct List<'a> {
    pub tokens: Tokens<'a>,
    pub block_size: usize,
    /// The tokens that it has places for.
    pub capacity: usize,
    /// Only if it is listed.
    pub null: Option<i64>,
}

impl<'a> List<'a> {
    /// Checks the entries, and that they have places for `live` tokens.
    pub fn new(
        tokens: Tokens<'a>,
        side: &'static str,
        &Shape { blocks, block_size, .. }: &Shape,
        live: Option<usize>,
        null: Option<usize>,
    ) -> Result<Self> {
        let mut list = Self { tokens, block_size, capacity: blocks * block_size, null: None };
        match tokens.0 {
            Listing::InOrder => {}
            Listing::Slots(ids) => {
                let slots = std::mem::replace(&mut list.capacity, ids.len());
                if let Some(token) = ids.find(0..ids.len(), |_, slot| slot >= slots as i64) {
                    return Err(Error::SlotOutOfRange { side, token, slot: ids.at(token), slots });
                }
            }
            Listing::Blocks(ids) => {
                let null = null.map(|null| null.cast_signed() as i64);
                let used = live.map_or(ids.len(), |live| live.div_ceil(block_size));
                let is_stray =
                    |at, id| Some(id) != null && if id < 0 { at < used } else { id >= blocks as i64 };
                if let Some(at) = ids.find(0..ids.len(), is_stray) {
                    return Err(Error::BlockOutOfRange { side, block: ids.at(at) as usize, blocks });
                }
                let capacity = ids.len().checked_mul(block_size);
                list.capacity = capacity.ok_or(Error::Overflow { what: "the size of the listed blocks" })?;
                list.null = null.filter(|&null| ids.any(|id| id == null));
            }
        }
        let unit = if matches!(tokens.0, Listing::Slots(_)) { "listed slots" } else { "blocks" };
        match live {
            Some(tokens) if tokens > list.capacity => {
                Err(Error::TooManyTokens { side, unit, tokens, capacity: list.capacity })
            }
            _ => Ok(list),
        }
    }

    pub fn blocks(&self) -> Option<Ids<'a>> {
        if let Listing::Blocks(ids) = self.tokens.0 { Some(ids) } else { None }
    }

    pub fn slots(&self) -> Option<Ids<'a>> {
        if let Listing::Slots(ids) = self.tokens.0 { Some(ids) } else { None }
    }

    /// Whether the first of these live tokens has a place, and how many in a row are like it in that.
    #[inline]
    pub fn stretch(&self, Range { start, end }: Range<usize>) -> (bool, usize) {
        match (self.tokens.0, self.null) {
            _ if start == end => (true, 0),
            (Listing::Slots(slots), _) => {
                let has_place = slots.at(start) >= 0;
                (
                    has_place,
                    slots.find(start + 1..end, |_, slot| (slot >= 0) != has_place).unwrap_or(end) - start,
                )
            }
            (Listing::Blocks(ids), Some(null)) => {
                let entries = start / self.block_size..end.div_ceil(self.block_size);
                let has_place = ids.at(entries.start) != null;
                let unlike = ids.find(entries, |_, id| (id != null) != has_place);
                (has_place, unlike.map_or(end, |at| at * self.block_size) - start)
            }
            _ => (true, end - start),
        }
    }
}

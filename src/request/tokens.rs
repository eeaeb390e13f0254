//! One side of a request, and where each of its tokens lies.

use std::ops::Range;

use super::ids::{Id, Ids};

/// Where a request's tokens lie in one cache, in order. It is an argument for [`Request::between`](crate::Request::between).
///
/// ```
/// # use kvpack::*;
/// let (block_table, slot_mapping) = (vec![7i32, 3, -1], vec![37i64, 38, 39]);
/// let (by_blocks, by_slots) = (Tokens::blocks(&block_table), Tokens::slots(&slot_mapping));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a>(pub(super) Listing<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Listing<'a> {
    /// Token `i` is in slot `i`.
    InOrder,
    Blocks(Ids<'a>),
    Slots(Ids<'a>),
}

impl<'a> Tokens<'a> {
    pub(crate) const IN_ORDER: Self = Self(Listing::InOrder);

    /// The tokens fill these blocks, one after another.
    pub fn blocks(ids: &'a [impl Id]) -> Self {
        Self(Listing::Blocks(Ids::new(ids)))
    }

    /// Token `i` is in slot `slots[i]`, which is `block * block_size + token`. A negative slot skips its token.
    pub fn slots(slots: &'a [impl Id]) -> Self {
        Self(Listing::Slots(Ids::new(slots)))
    }

    /// The blocks of tokens that all have one, each with the neighbouring places in it that they take.
    #[inline]
    pub(crate) fn runs(
        &self,
        mut tokens: Range<usize>,
        block_size: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let run =
                (!tokens.is_empty()).then(|| self.run(tokens.start, tokens.len(), block_size, usize::MAX))?;
            tokens.start += run.1.len();
            Some(run)
        })
    }

    /// The block of a token that has one, and its place in that.
    #[inline]
    pub(crate) fn place(&self, token: usize, block_size: usize) -> (usize, usize) {
        let slot = if let Listing::Slots(slots) = self.0 { slots.at(token) as usize } else { token };
        let (block, place) = (slot / block_size, slot % block_size);
        (if let Listing::Blocks(ids) = self.0 { ids.at(block) as usize } else { block }, place)
    }

    /// Whether so many tokens from this one on seem to be neighbours, as far as the first and the last show.
    #[inline]
    pub(super) fn seems_a_run(&self, token: usize, len: usize, block_size: usize) -> bool {
        let is_run = |slots: Ids| {
            token + len <= slots.len()
                && slots.at(token + len - 1).wrapping_sub(slots.at(token)) == len as i64 - 1
        };
        len <= block_size && if let Listing::Slots(slots) = self.0 { is_run(slots) } else { true }
    }

    /// The block of a token that has one, and the place in it of that token and of its neighbours: at most `most` in
    /// all, and none past a multiple of `chunk`.
    #[inline]
    pub(super) fn run(
        &self,
        token: usize,
        most: usize,
        block_size: usize,
        chunk: usize,
    ) -> (usize, Range<usize>) {
        let (block, start) = self.place(token, block_size);
        let end =
            if chunk < block_size { block_size.min((start + 1).next_multiple_of(chunk)) } else { block_size };
        let room = most.min(end - start);
        let Listing::Slots(slots) = self.0 else { return (block, start..start + room) };
        let slot = block * block_size + start;
        let stray = slots.find(token + 1..token + room, |at, next| next != (slot + (at - token)) as i64);
        (block, start..start + stray.map_or(room, |at| at - token))
    }
}

//! Finding block ids that repeat, or that two lists share, in time that grows only with the list.

use std::collections::{HashMap, HashSet};

use super::ids::Ids;
use super::list::List;
use crate::{Error, Result};

/// Up to this many ids, comparing them all is cheaper than clearing a bitmap.
const SHORT_LIST: usize = 24;
const BITS: usize = 1 << 15;

/// A set of blocks that needs no heap. It keeps their remainders by [`BITS`], which tells apart those of most caches.
struct Remainders([u64; BITS / 64]);

impl Default for Remainders {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Remainders {
    /// Gives whether it is certainly new.
    fn insert(&mut self, block: usize) -> bool {
        let is_new = !self.may_hold(block);
        self.0[block % BITS / 64] |= 1 << (block % 64);
        is_new
    }

    fn may_hold(&self, block: usize) -> bool {
        self.0[block % BITS / 64] >> (block % 64) & 1 == 1
    }
}

/// Whether no block is in both. Only blocks past the first [`BITS`] take heap memory.
pub(super) fn are_disjoint(
    some: impl Iterator<Item = usize>,
    mut others: impl Iterator<Item = usize>,
) -> Result<bool> {
    let (mut low, mut high) = (Remainders::default(), HashSet::new());
    for block in some {
        if block < BITS {
            low.insert(block);
        } else {
            let bytes = (high.len() + 1) * size_of::<usize>();
            high.try_reserve(1).map_err(|_| Error::OutOfMemory { bytes, purpose: "comparing block ids" })?;
            high.insert(block);
        }
    }
    Ok(!others.any(|block| if block < BITS { low.may_hold(block) } else { high.contains(&block) }))
}

/// For each position in `ids`, where its id is first listed, or `usize::MAX` for one that is skipped. `None` if
/// none is skipped and no id is listed twice.
fn first_mentions(ids: Ids, is_skipped: impl Fn(usize, i64) -> bool) -> Result<Option<Vec<usize>>> {
    let len = ids.len();
    if ids.find(0..len, &is_skipped).is_none() && are_plainly_distinct(ids) {
        return Ok(None);
    }
    let bytes = len.saturating_mul(size_of::<usize>());
    let no_memory = |_| Error::OutOfMemory { bytes, purpose: "finding repeated block ids" };
    let (mut seen, mut firsts) = (HashMap::new(), Vec::new());
    firsts.try_reserve_exact(len).map_err(no_memory)?;
    for (at, id) in (0..len).map(|at| (at, ids.at(at))) {
        seen.try_reserve(1).map_err(no_memory)?;
        firsts.push(if is_skipped(at, id) { usize::MAX } else { *seen.entry(id).or_insert(at) });
    }
    Ok((seen.len() < len).then_some(firsts))
}

/// Settles the usual list without allocating.
fn are_plainly_distinct(ids: Ids) -> bool {
    let all = 0..ids.len();
    if all.len() <= SHORT_LIST {
        return ids.find(all, |at, id| ids.find(0..at, |_, earlier| earlier == id).is_some()).is_none();
    }
    let mut seen = Remainders::default();
    ids.find(all, |_, id| !seen.insert(id as usize)).is_none()
}

/// The positions in `ids`, which are those of `to`, that are no padding, null block or repeat. `None` for all of them.
pub(super) fn written_positions(from: &List, to: &List, ids: Ids, live: usize) -> Result<Option<Vec<usize>>> {
    let (count, size) = (ids.len(), to.block_size);
    let has_only_null_sources = |at: usize| {
        let tokens = live.min(at * size)..live.min((at + 1) * size);
        from.null.is_some() && from.stretch(tokens.clone()) == (false, tokens.len())
    };
    let is_skipped = |at: usize, id: i64| id < 0 || Some(id) == to.null || has_only_null_sources(at);
    let Some(mut firsts) = first_mentions(ids, is_skipped)? else { return Ok(None) };

    // A destination that is listed again must have the same source, which takes blocks of the same size.
    let mut repeats = (0..count).filter(|&at| firsts[at] < at);
    let has_one_source = |at: usize| {
        let source = |sources: Ids, at: usize| (at < sources.len()).then(|| sources.at(at));
        from.block_size == size && from.blocks().is_some_and(|ids| source(ids, at) == source(ids, firsts[at]))
    };
    if let Some(at) = repeats.clone().find(|&at| !has_one_source(at)) {
        return Err(Error::DuplicateDestination { block: ids.at(at) as usize });
    }
    // Which of that block's tokens are live would depend on whether the repeat counts as a position.
    if let (Some(repeat), Some(last_new)) = (repeats.next(), (0..count).rfind(|&at| firsts[at] == at))
        && repeat < last_new
        && live < (last_new + 1) * size
    {
        let [repeated, block] = [repeat, last_new].map(|at| ids.at(at) as usize);
        return Err(Error::AmbiguousTokens { tokens: live, repeated, block });
    }
    let mut positions = 0..;
    firsts.retain(|&first| positions.next() == Some(first));
    firsts.shrink_to_fit();
    Ok(Some(firsts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_with_the_same_remainder_are_disjoint() {
        let disjoint = |others: [usize; 2]| are_disjoint([1, BITS + 2].into_iter(), others.into_iter());
        assert_eq!(disjoint([2, BITS + 1]), Ok(true));
        assert_eq!([[0, 1], [0, BITS + 2]].map(disjoint), [Ok(false), Ok(false)]);
    }

    #[test]
    fn agrees_with_searching_the_list() {
        for len in [0, SHORT_LIST, 30, 200] {
            for spread in [1, BITS / 3, BITS, usize::MAX / 61] {
                let ids: Vec<usize> = (0..len).map(|n| n * n % 61 * spread).collect();
                let firsts = Vec::from_iter(ids.iter().map(|id| ids.iter().position(|x| x == id).unwrap()));
                // The squares below 31 all differ.
                assert_eq!(
                    first_mentions(Ids::new(&ids), |_, _| false),
                    Ok((len > 31).then_some(firsts)),
                    "{len} spread by {spread}"
                );
            }
        }
        assert_eq!(first_mentions(Ids::new(&[5, 2, 5]), |_, _| false), Ok(Some(vec![0, 1, 0])));
        assert_eq!(first_mentions(Ids::new(&[5, 2, 5]), |at, _| at == 0), Ok(Some(vec![usize::MAX, 1, 2])));
    }
}

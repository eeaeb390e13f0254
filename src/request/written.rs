//! Which entries of a destination's block list are written.

use super::ids::Ids;
use super::list::List;
use super::repeats;
use crate::{Error, Result};

/// The positions in `ids`, which are those of `to`, that are no padding, null block or repeat. `None` for all of them.
pub(super) fn positions(from: &List, to: &List, ids: Ids, live: usize) -> Result<Option<Vec<usize>>> {
    let (count, size) = (ids.len(), to.block_size);
    let has_only_null_sources = |at: usize| {
        let tokens = live.min(at * size)..live.min((at + 1) * size);
        from.null.is_some() && from.stretch(tokens.clone()) == (false, tokens.len())
    };
    let is_skipped = |at: usize, id: i64| id < 0 || Some(id) == to.null || has_only_null_sources(at);
    let Some(mut firsts) = repeats::first_mentions(ids, is_skipped)? else { return Ok(None) };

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

//! Which heads a plan moves, and which heads a tensor-parallel rank holds.

use std::ops::Range;

use crate::{Error, Result};

/// The KV heads that `rank` holds when a model's `heads` are shared out over `ranks` tensor-parallel ranks.
///
/// With more ranks than heads, neighbouring ranks hold the same head, as in vLLM. SGLang's CPU backend pads with
/// heads of zeros instead.
///
/// ```
/// assert_eq!(kvpack::heads_of_rank(8, 2, 1)?, 4..8);
/// assert_eq!(kvpack::heads_of_rank(2, 4, 1)?, 0..1);
/// # Ok::<(), kvpack::Error>(())
/// ```
///
/// # Errors
///
/// There are no heads, the rank is not one of the ranks, or neither count divides the other.
pub fn heads_of_rank(heads: usize, ranks: usize, rank: usize) -> Result<Range<usize>> {
    let rule = if heads == 0 {
        "there must be at least one head"
    } else if rank >= ranks {
        "the rank must be less than the number of ranks"
    } else if heads.is_multiple_of(ranks) {
        let each = heads / ranks;
        return Ok(rank * each..(rank + 1) * each);
    } else if ranks.is_multiple_of(heads) {
        let head = rank / (ranks / heads);
        return Ok(head..head + 1);
    } else {
        "one of the two counts must divide the other"
    };
    Err(Error::InvalidRank { heads, ranks, rank, rule })
}

/// `count` heads, starting at `from` in the source and at `to` in the destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub from: usize,
    pub to: usize,
    pub count: usize,
}

impl Heads {
    pub(super) fn new(
        chosen: Option<(Range<usize>, usize)>,
        source: usize,
        destination: usize,
    ) -> Result<Self> {
        let Some((range, to)) = chosen else {
            if source != destination {
                return Err(Error::HeadCountMismatch { from: source, to: destination });
            }
            return Ok(Self { from: 0, to: 0, count: source });
        };
        let target = to..to.saturating_add(range.len());
        for (side, &Range { start, end }, heads) in
            [("source", &range, source), ("destination", &target, destination)]
        {
            if start >= end || end > heads {
                return Err(Error::HeadsOutOfRange { side, start, end, heads });
            }
        }
        Ok(Self { from: range.start, to, count: range.len() })
    }
}

//! Finding repeated block ids, in time that grows only with the list.

use std::collections::HashMap;

use crate::{Error, Result};

/// Up to this many ids, comparing them all is cheaper than clearing a bitmap.
const SHORT_LIST: usize = 24;
/// The bitmap has a bit for each remainder by this, which tells apart all the blocks of most caches.
const BITS: usize = 1 << 15;

/// For each position in `ids`, where its id is first listed, or `usize::MAX` for one that is skipped. `None` if
/// none is skipped and no id is listed twice.
pub(super) fn first_mentions(
    ids: &[usize],
    is_skipped: impl Fn(usize) -> bool,
) -> Result<Option<Vec<usize>>> {
    if !(0..ids.len()).any(&is_skipped) && are_plainly_distinct(ids) {
        return Ok(None);
    }
    let no_memory = |_| Error::OutOfMemory { bytes: size_of_val(ids), purpose: "finding repeated block ids" };
    let (mut seen, mut firsts) = (HashMap::new(), Vec::new());
    firsts.try_reserve_exact(ids.len()).map_err(no_memory)?;
    for (position, &id) in ids.iter().enumerate() {
        seen.try_reserve(1).map_err(no_memory)?;
        firsts.push(if is_skipped(position) { usize::MAX } else { *seen.entry(id).or_insert(position) });
    }
    Ok((seen.len() < ids.len()).then_some(firsts))
}

/// Settles the usual list without allocating.
fn are_plainly_distinct(ids: &[usize]) -> bool {
    if ids.len() <= SHORT_LIST {
        return (0..ids.len()).all(|position| !ids[..position].contains(&ids[position]));
    }
    let mut seen = [0u64; BITS / 64];
    ids.iter().all(|id| {
        let (word, bit) = (&mut seen[id % BITS / 64], 1 << (id % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_searching_the_list() {
        for len in [0, SHORT_LIST, 30, 200] {
            for spread in [1, BITS / 3, BITS, usize::MAX / 61] {
                let ids: Vec<usize> = (0..len).map(|n| n * n % 61 * spread).collect();
                let firsts = Vec::from_iter(ids.iter().map(|id| ids.iter().position(|x| x == id).unwrap()));
                // The squares below 31 all differ.
                assert_eq!(
                    first_mentions(&ids, |_| false),
                    Ok((len > 31).then_some(firsts)),
                    "{len} spread by {spread}"
                );
            }
        }
        assert_eq!(first_mentions(&[5, 2, 5], |_| false), Ok(Some(vec![0, 1, 0])));
        assert_eq!(first_mentions(&[5, 2, 5], |at| at == 0), Ok(Some(vec![usize::MAX, 1, 2])));
    }
}

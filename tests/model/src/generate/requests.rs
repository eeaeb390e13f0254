//! Valid block lists, token counts and slot mappings.

use kvpack::Shape;

use crate::choices::Choices;
use crate::{Case, List, Target};

/// The blocks of an in-place call, some of them twice.
pub(super) fn listed(choices: &mut Choices, shape: Shape) -> (Target, Option<usize>) {
    let count = count(choices, shape.blocks);
    let mut ids = choices.distinct(count, shape.blocks);
    while count > 0 && ids.len() < 2 * count + 2 && choices.one_in(4) {
        let repeated = choices.pick(&ids);
        ids.insert(choices.within(0..=ids.len()), repeated);
    }
    // A count may not cut into a block that comes after a repeat.
    let needed = (0..ids.len()).rfind(|&at| !ids[..at].contains(&ids[at])).map_or(0, |last| last + 1);
    let least = if needed > count { needed * shape.block_size } else { 0 };
    let tokens = choices.one_in(2).then(|| live_tokens(choices, ids.len() * shape.block_size).max(least));
    (Target::Blocks(ids), tokens)
}

pub(super) fn mapped(choices: &mut Choices, from: Shape, to: Shape) -> (Target, Option<usize>) {
    if from.block_size == to.block_size && choices.one_in(3) {
        return listed(choices, Shape { blocks: from.blocks.min(to.blocks), ..from });
    }
    // A source block may be read any number of times.
    let count = count(choices, to.blocks * to.block_size / from.block_size);
    let mut sources: Vec<_> = (0..count).map(|_| choices.within(0..=from.blocks - 1)).collect();
    let available = count * from.block_size;
    let tokens = choices.one_in(2).then(|| live_tokens(choices, available));
    let needed = tokens.unwrap_or(available).div_ceil(to.block_size);
    let spare = if tokens.is_some() { choices.within(0..=1) } else { 0 };
    let mut targets = choices.distinct((needed + spare).min(to.blocks), to.blocks);
    if from.block_size == to.block_size && count > 0 && targets.len() == count && choices.one_in(6) {
        let repeated = choices.within(0..=count - 1);
        sources.push(sources[repeated]);
        targets.push(targets[repeated]);
    }
    (Target::Mapped(sources, targets), tokens)
}

/// Makes some entries null, as a sliding window does, and pads the lists.
pub(super) fn leave_gaps(choices: &mut Choices, case: &mut Case) {
    let has_repeats = |ids: &[usize]| (0..ids.len()).any(|at| ids[..at].contains(&ids[at]));
    let is_unpaged = case.source.shape.blocks.min(case.destination.shape.blocks) == 1;
    let is_shared = matches!(case.target, Target::Blocks(_));
    let mut lists = match &mut case.target {
        Target::Blocks(ids) => vec![(0, ids)],
        // Null blocks could give one destination two sources.
        Target::Mapped(_, to) if has_repeats(to) => return,
        Target::Mapped(from, to) => vec![(0, from), (1, to)],
        Target::Between(List::Blocks(from), _) => vec![(0, from)],
        Target::Between(_, List::Blocks(to)) => vec![(1, to)],
        Target::Slots(_) | Target::Between(..) => return,
    };
    if !(is_shared && has_repeats(lists[0].1)) && choices.one_in(4) {
        let id = choices.pick(&[usize::from(is_unpaged), 1, usize::MAX]);
        // A whole sequence in one block has no null block.
        for &mut (side, ref mut ids) in lists.iter_mut().filter(|(_, ids)| is_shared || ids.len() > 1) {
            case.null_blocks[if is_shared { 0..2 } else { side..side + 1 }].fill(Some(id));
            let (behind, scattered) = (choices.within(0..=ids.len()) / 2, choices.one_in(2));
            (0..ids.len())
                .filter(|&at| at < behind || (scattered && choices.one_in(3)))
                .for_each(|at| ids[at] = id);
        }
    }
    if case.tokens.is_some() && choices.one_in(4) {
        for (_, ids) in lists {
            ids.extend((0..choices.within(0..=3)).map(|_| choices.pick(&[-1isize, -1, isize::MIN]) as usize));
        }
    }
}

pub(super) fn slots(choices: &mut Choices, from: Shape, to: Shape) -> Target {
    let tokens = count(choices, from.blocks * from.block_size);
    Target::Slots(runs(choices, tokens, to))
}

/// Slots on one side or on both.
pub(super) fn between(choices: &mut Choices, from: Shape, to: Shape) -> (Target, Option<usize>) {
    let listed = count(choices, to.blocks * to.block_size);
    let source = if choices.one_in(3) {
        let count = listed.div_ceil(from.block_size) + choices.within(0..=1);
        List::Blocks((0..count).map(|_| choices.within(0..=from.blocks - 1)).collect())
    } else {
        List::Slots(runs(choices, listed, from))
    };
    if matches!(source, List::Blocks(_)) || choices.one_in(2) {
        return (Target::Between(source, List::Slots(runs(choices, listed, to))), None);
    }
    // A count may drop tokens only if none is skipped.
    let skips = matches!(&source, List::Slots(slots) if slots.iter().any(|&slot| slot < 0));
    let tokens = choices.one_in(3).then(|| if skips { listed } else { live_tokens(choices, listed) });
    let spare = if tokens.is_some() { choices.within(0..=1) } else { 0 };
    let needed = tokens.unwrap_or(listed).div_ceil(to.block_size);
    (
        Target::Between(source, List::Blocks(choices.distinct((needed + spare).min(to.blocks), to.blocks))),
        tokens,
    )
}

/// Runs of consecutive slots, which may cross blocks and repeat, among skipped tokens.
fn runs(choices: &mut Choices, tokens: usize, to: Shape) -> Vec<i64> {
    let end = to.blocks * to.block_size;
    let mut slots = Vec::new();
    while slots.len() < tokens {
        let start = match choices.within(0..=4) {
            0 | 1 => to.block_size * choices.within(0..=to.blocks - 1),
            2 | 3 => choices.within(0..=end - 1),
            _ => {
                slots.push(choices.pick(&[-1, -2, i64::MIN]));
                continue;
            }
        };
        let ragged = choices.within(1..=70);
        let len = choices.pick(&[tokens, to.block_size, ragged, ragged, 1, 2]);
        slots.extend((start as i64..end as i64).take(len));
    }
    slots.truncate(tokens);
    slots
}

/// Often `most`, and seldom zero.
fn count(choices: &mut Choices, most: usize) -> usize {
    match choices.within(0..=31) {
        0..=15 => most,
        16..=30 => choices.within(most.min(1)..=most),
        _ => 0,
    }
}

/// Any count, and often one that ends in the last few slots.
fn live_tokens(choices: &mut Choices, capacity: usize) -> usize {
    let stale = choices.pick(&[capacity, capacity, 3, 40]);
    capacity - choices.within(0..=stale.min(capacity))
}

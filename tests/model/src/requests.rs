//! Which token a request puts into each slot, or why it has no meaning.

use std::collections::HashMap;

use kvpack::{Cast, DType, Shape};

use crate::oracle::{Broken, require};
use crate::{Case, List, Target};

/// A destination slot, and the source slot that fills it, or `None` for zeros.
pub(crate) type Move = (usize, Option<usize>);

/// In order. Each reads what the source held before the call.
pub(crate) fn moves(case: &Case) -> Result<Vec<Move>, Broken> {
    let (from, to) = (case.source.shape, case.destination.shape);
    let blocks = |ids: &Vec<usize>| List::Blocks(ids.clone());
    let (source, destination) = match &case.target {
        Target::Blocks(ids) => {
            require(case.in_place || from.block_size == to.block_size, "an id means different tokens")?;
            (blocks(ids), blocks(ids))
        }
        Target::Mapped(source, destination) => (blocks(source), blocks(destination)),
        Target::Slots(slots) => {
            require(!case.in_place, "slots take a source")?;
            (List::Slots((0..slots.len() as i64).collect()), List::Slots(slots.clone()))
        }
        Target::Between(source, destination) => (source.clone(), destination.clone()),
    };
    let lists_blocks = [&source, &destination].map(|list| matches!(list, List::Blocks(_)));
    let is_shared = case.null_blocks[0] == case.null_blocks[1];
    let has_a_use = |side: usize| lists_blocks[side] || (is_shared && lists_blocks[1 - side]);
    require(
        (0..2).all(|side| case.null_blocks[side].is_none() || has_a_use(side)),
        "slots take no null block",
    )?;
    let keeps_blocks_whole = !case.in_place || lists_blocks == [true; 2];
    let is_retyped = case.source.dtype != case.destination.dtype
        && ![case.source.dtype, case.destination.dtype].contains(&DType::Bits8);
    let casts = if case.head_casts.is_empty() { case.cast.as_slice() } else { &case.head_casts };
    let keeps_scales = casts
        .iter()
        .all(|cast| matches!(cast, Cast::Round | Cast::Rescale { key_scale: 1.0, value_scale: 1.0 }));
    let keeps_elements = !is_retyped && keeps_scales && case.rotary.is_none();
    require(keeps_blocks_whole || keeps_elements, "a block would be left mixed")?;

    // Where tokens stay, the ids are those of the larger blocks.
    let stays = matches!((&source, &destination), (List::Blocks(a), List::Blocks(b)) if a == b);
    let larger = if from.block_size > to.block_size { from } else { to };
    let shapes = if case.in_place && stays { [larger; 2] } else { [from, to] };
    let [source, destination] = [(source, 0), (destination, 1)].map(|(list, side)| Side {
        list,
        shape: shapes[side],
        null: case.null_blocks[side].filter(|&null| null > 0 || shapes[side].blocks > 1 || !is_shared),
    });
    let moves = match &destination.list {
        List::Blocks(_) => into_blocks(&source, &destination, case.tokens)?,
        List::Slots(slots) => {
            require(case.tokens.is_none(), "slots take no token count")?;
            require(lists_blocks[0] || source.capacity() == slots.len(), "a token lacks one of its slots")?;
            let (reads, writes) = (source.slots(slots.len())?, destination.slots(slots.len())?);
            let is_null = |slot: &usize| Some(slot / to.block_size) == destination.null;
            require(!writes.iter().flatten().any(is_null), "a slot is in the null block")?;
            writes.into_iter().zip(reads).filter_map(|(slot, read)| Some((slot?, Some(read?)))).collect()
        }
    };
    let inside = |&(slot, source): &Move| {
        slot < to.blocks * to.block_size && source.is_none_or(|slot| slot < from.blocks * from.block_size)
    };
    require(moves.iter().all(inside), "a token is out of range")?;
    Ok(moves)
}

struct Side {
    list: List,
    shape: Shape,
    null: Option<usize>,
}

impl Side {
    fn capacity(&self) -> usize {
        match &self.list {
            List::Blocks(ids) => ids.len() * self.shape.block_size,
            List::Slots(slots) => slots.len(),
        }
    }

    fn block(&self, position: usize) -> Option<usize> {
        if let List::Blocks(ids) = &self.list { ids.get(position).copied() } else { None }
    }

    /// The slot of every listed place, or `None` if it is skipped, null or padding.
    fn slots(&self, live: usize) -> Result<Vec<Option<usize>>, Broken> {
        require(live <= self.capacity(), "the tokens do not fit")?;
        let Shape { blocks, block_size, .. } = self.shape;
        let slot = |token: usize| match &self.list {
            List::Slots(slots) => Ok(usize::try_from(slots[token]).ok()),
            List::Blocks(ids) => match ids[token / block_size] {
                id if Some(id) == self.null => Ok(None),
                id if id.cast_signed() < 0 => require(token >= live, "padding holds a token").map(|()| None),
                id => require(id < blocks, "a block is out of range")
                    .map(|()| Some(id * block_size + token % block_size)),
            },
        };
        (0..self.capacity()).map(slot).collect()
    }
}

fn into_blocks(from: &Side, to: &Side, tokens: Option<usize>) -> Result<Vec<Move>, Broken> {
    let (live, size) = (tokens.unwrap_or(from.capacity()), to.shape.block_size);
    let (reads, writes) = (from.slots(live)?, to.slots(live)?);
    require(tokens.is_some() || to.capacity() - live < size, "a destination block has no source")?;
    let by_slots = matches!(from.list, List::Slots(_));
    let drops_a_token = reads[live..].iter().any(Option::is_some);
    require(
        !(by_slots && drops_a_token && reads[..live].contains(&None)),
        "skipped slots make the count ambiguous",
    )?;
    let source = |token: usize| if token < live { reads[token] } else { None };

    let (mut first_positions, mut after_a_repeat, mut moves) = (HashMap::new(), false, Vec::new());
    for (position, slots) in writes.chunks(size).enumerate() {
        let tokens = position * size..(position + 1) * size;
        let is_all_null =
            !by_slots && tokens.start < live && tokens.clone().all(|token| source(token).is_none());
        let Some(start) = slots[0].filter(|_| !is_all_null) else { continue };
        let first = *first_positions.entry(start).or_insert(position);
        if first != position {
            let same_source =
                !by_slots && from.shape.block_size == size && from.block(first) == from.block(position);
            require(same_source, "a destination block has two sources")?;
            after_a_repeat = true;
            continue;
        }
        require(!after_a_repeat || live >= tokens.end, "a repeat makes the count ambiguous")?;
        let is_written = |&token: &usize| !by_slots || token >= live || source(token).is_some();
        moves.extend(tokens.filter(is_written).map(|token| (start + token % size, source(token))));
    }
    Ok(moves)
}

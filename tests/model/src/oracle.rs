//! What a call must write, element by element, or why it has no meaning.

use std::collections::HashMap;
use std::ops::Range;

use kvpack::{Cast, Layout, Rotary};

use crate::cache::{KEYS, size};
use crate::numbers::{FP8, WIDE, convert, read, write};
use crate::{Cache, Case, Target};

/// The rule that a call breaks.
type Broken = &'static str;

/// The contents of one cache's buffers.
pub(crate) type Contents = Vec<Vec<u8>>;

fn require(holds: bool, rule: Broken) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err(rule) }
}

/// A call that has a meaning.
pub(crate) struct Oracle<'a> {
    case: &'a Case,
    /// In order: a destination slot, and the source slot that fills it, or `None` for zeros.
    moves: Vec<(usize, Option<usize>)>,
    heads: (Range<usize>, usize),
    /// For each of the source's heads.
    scales: Vec<[f32; 2]>,
    /// For each channel of a destination's key, the source's.
    key_order: Vec<usize>,
}

impl<'a> Oracle<'a> {
    /// Both caches must be small enough to list their elements.
    pub fn new(case: &'a Case) -> Result<Self, Broken> {
        let (from, to) = (case.source.shape, case.destination.shape);
        require((from.key_dim, from.value_dim) == (to.key_dim, to.value_dim), "the head sizes differ")?;
        require(case.shortfalls == [0; 2], "a buffer is short")?;
        check_cache(&case.source)?;
        check_cache(&case.destination)?;
        let oracle = Self {
            case,
            moves: moves(case)?,
            heads: heads(case)?,
            scales: scales(case)?,
            key_order: key_order(case)?,
        };
        if case.in_place {
            oracle.check_in_place()?;
        }
        Ok(oracle)
    }

    /// Turns the destination's contents into those that it must have after the call.
    pub fn apply(&self, source: &Contents, destination: &mut Contents) {
        let (from, to) = (&self.case.source, &self.case.destination);
        let (from_size, to_size) = (size(from.dtype), size(to.dtype));
        for &half in to.halves() {
            let (reads, writes) = (from.addresses(half), to.addresses(half));
            let (source, destination) = (&source[from.buffer(half)], &mut destination[to.buffer(half)]);
            for &(slot, source_slot) in &self.moves {
                for (source_head, head) in self.heads.0.clone().zip(self.heads.1..) {
                    let Some(source_slot) = source_slot else {
                        writes.row(slot, head).for_each(|at| write(destination, to_size, at, 0));
                        continue;
                    };
                    let row = Vec::from_iter(reads.row(source_slot, source_head));
                    for (channel, at) in writes.row(slot, head).enumerate() {
                        let channel = if half == KEYS { self.key_order[channel] } else { channel };
                        let bits = read(source, from_size, row[channel]);
                        write(
                            destination,
                            to_size,
                            at,
                            convert(bits, from.dtype, to.dtype, self.scales[source_head][half]),
                        );
                    }
                }
            }
        }
    }

    /// The moved tokens must take the same memory before and after, or they would overwrite others.
    fn check_in_place(&self) -> Result<(), Broken> {
        let (from, to) = (&self.case.source, &self.case.destination);
        require(size(from.dtype) == size(to.dtype), "in place, the element sizes differ")?;
        require(from.buffer_lens() == to.buffer_lens(), "in place, the buffers differ")?;
        let slots = || self.moves.iter().map(|&(slot, _)| slot);
        let (heads, first) = self.heads.clone();
        let same =
            footprint(from, slots(), heads.clone())? == footprint(to, slots(), first..first + heads.len())?;
        require(same, "in place, the tokens would move to the memory of others")
    }
}

/// Marks the elements of these slots and heads in each buffer.
fn footprint(
    cache: &Cache,
    slots: impl Iterator<Item = usize> + Clone,
    heads: Range<usize>,
) -> Result<Vec<Vec<bool>>, Broken> {
    let mut taken: Vec<_> = cache.buffer_lens().into_iter().map(|len| vec![false; len]).collect();
    for &half in cache.halves() {
        let (addresses, taken) = (cache.addresses(half), &mut taken[cache.buffer(half)]);
        for (slot, head) in slots.clone().flat_map(|slot| heads.clone().map(move |head| (slot, head))) {
            for at in addresses.row(slot, head) {
                let taken = taken.get_mut(at).ok_or("an element lies outside its buffer")?;
                require(!std::mem::replace(taken, true), "two elements share an address")?;
            }
        }
    }
    Ok(taken)
}

fn check_cache(cache: &Cache) -> Result<(), Broken> {
    require(cache.layout_fits(), "the layout cannot hold the cache")?;
    let whole = |layout| {
        let shape = cache.shape;
        footprint(&cache.with_layout(layout), 0..shape.blocks * shape.block_size, 0..shape.heads)
    };
    let plain = whole(Layout::Plain)?;
    let same = cache.layout == Layout::Plain || whole(cache.layout)? == plain;
    require(same, "the packed tiles do not take the memory of the plain ones")
}

fn heads(case: &Case) -> Result<(Range<usize>, usize), Broken> {
    let (from, to) = (case.source.shape.heads, case.destination.shape.heads);
    require(case.heads.is_some() || from == to, "the head counts differ")?;
    let (heads, first) = case.heads.clone().unwrap_or((0..from, 0));
    let inside = heads.end <= from && first.saturating_add(heads.len()) <= to;
    require(!heads.is_empty() && inside, "the heads are out of range")?;
    Ok((heads, first))
}

fn scales(case: &Case) -> Result<Vec<[f32; 2]>, Broken> {
    let (from, to, heads) = (case.source.dtype, case.destination.dtype, case.source.shape.heads);
    require([0, heads].contains(&case.head_casts.len()), "some head has no cast")?;
    let quantises = WIDE.contains(&from) && FP8.contains(&to);
    let floats = [from, to].iter().all(|dtype| WIDE.contains(dtype) || FP8.contains(dtype));
    let of_head = |head: usize| {
        let (suits, scales) = match case.head_casts.get(head).copied().or(case.cast) {
            Some(Cast::Quantize { key_scale, value_scale }) => (quantises, [key_scale, value_scale]),
            Some(Cast::Dequantize { key_scale, value_scale }) => {
                (FP8.contains(&from) && WIDE.contains(&to), [key_scale, value_scale])
            }
            cast => (from == to || (cast.is_some() && floats && !quantises), [1.0; 2]),
        };
        require(suits, "the cast does not suit the types")?;
        let usable = |scale: &f32| *scale > 0.0 && scale.is_finite() && scale.recip().is_finite();
        require(scales.iter().all(usable), "a scale is unusable").map(|()| scales)
    };
    (0..heads).map(of_head).collect()
}

fn key_order(case: &Case) -> Result<Vec<usize>, Broken> {
    let mut order = Vec::from_iter(0..case.source.shape.key_dim);
    let Some((rotary, stated)) = case.rotary else { return Ok(order) };
    require(
        stated == Some(order.len()) || case.source.shape.value_dim > 0,
        "a latent row does not all rotate",
    )?;
    let channels = stated.unwrap_or(order.len());
    require(channels.is_multiple_of(2) && (2..=order.len()).contains(&channels), "the rotary size is wrong")?;
    for (pair, half) in (0..channels / 2).flat_map(|pair| [(pair, 0), (pair, 1)]) {
        let (interleaved, in_halves) = (2 * pair + half, half * channels / 2 + pair);
        match rotary {
            Rotary::ToInterleaved => order[interleaved] = in_halves,
            _ => order[in_halves] = interleaved,
        }
    }
    Ok(order)
}

fn moves(case: &Case) -> Result<Vec<(usize, Option<usize>)>, Broken> {
    let (from, to) = (case.source.shape, case.destination.shape);
    let moves = match &case.target {
        Target::Blocks(ids) => {
            require(case.in_place || from.block_size == to.block_size, "an id means different tokens")?;
            block_moves(case, ids, ids)?
        }
        Target::Mapped(source, destination) => block_moves(case, source, destination)?,
        Target::Slots(slots) => {
            require(case.tokens.is_none() && !case.in_place, "slots take no token count, and a source")?;
            require(case.null_blocks == [None; 2], "slots take no null block")?;
            let written = slots.iter().enumerate().filter(|&(_, &slot)| slot >= 0);
            written.map(|(token, &slot)| (slot as usize, Some(token))).collect()
        }
    };
    let inside = |&(slot, source): &(usize, Option<usize>)| {
        slot < to.blocks * to.block_size && source.is_none_or(|slot| slot < from.blocks * from.block_size)
    };
    require(moves.iter().all(inside), "a token is out of range")?;
    Ok(moves)
}

fn block_moves(
    case: &Case,
    sources: &[usize],
    targets: &[usize],
) -> Result<Vec<(usize, Option<usize>)>, Broken> {
    let (from, to) = (case.source.shape, case.destination.shape);
    let (mut from_size, mut to_size) = (from.block_size, to.block_size);
    if case.in_place {
        require(sources == targets, "in place, the block lists differ")?;
        (from_size, to_size) = (from_size.max(to_size), from_size.max(to_size));
    }
    let (available, room) = (sources.len() * from_size, targets.len() * to_size);
    let live = case.tokens.unwrap_or(available);
    require(live <= available.min(room), "the tokens do not fit")?;
    require(case.tokens.is_some() || room - live < to_size, "a destination block has no source")?;

    // Each entry's block, or `None` for a null block or padding.
    let entries = |ids: &[usize], size: usize, blocks: usize, null: Option<usize>| {
        let entry = |(position, &id): (usize, &usize)| match id {
            _ if Some(id) == null => Ok(None),
            _ if id > isize::MAX as usize => {
                require(position * size >= live, "padding holds a token").map(|()| None)
            }
            _ => require(id < blocks, "a block is out of range").map(|()| Some(id)),
        };
        ids.iter().enumerate().map(entry).collect::<Result<Vec<_>, _>>()
    };
    let reads = entries(sources, from_size, from.blocks, case.null_blocks[0])?;
    let writes = entries(targets, to_size, to.blocks, case.null_blocks[1])?;

    let (mut first_positions, mut after_a_repeat, mut moves) = (HashMap::new(), false, Vec::new());
    for (position, block) in writes.into_iter().enumerate() {
        let tokens = position * to_size..(position + 1) * to_size;
        let source = |token: usize| {
            let block = if token < live { reads[token / from_size] } else { None };
            block.map(|block| block * from_size + token % from_size)
        };
        let is_all_null = tokens.start < live && tokens.clone().all(|token| source(token).is_none());
        let Some(block) = block.filter(|_| !is_all_null) else { continue };
        let first = *first_positions.entry(block).or_insert(position);
        if first != position {
            let same_source = from_size == to_size && sources.get(first) == sources.get(position);
            require(same_source, "a destination block has two sources")?;
            after_a_repeat = true;
            continue;
        }
        require(!after_a_repeat || live >= tokens.end, "a repeat makes the count ambiguous")?;
        moves.extend(tokens.map(|token| (block * to_size + token % to_size, source(token))));
    }
    Ok(moves)
}

//! What a call must write, element by element, or why it has no meaning.

use std::collections::BTreeSet;
use std::ops::Range;

use kvpack::{Cast, DType, Layout, Rotary};

use crate::cache::{KEYS, size};
use crate::numbers::{NARROW, WIDE, convert, read, write};
use crate::requests::{Move, moves};
use crate::{Cache, Case};

/// The rule that a call breaks.
pub(crate) type Broken = &'static str;

/// The contents of one cache's buffers.
pub(crate) type Contents = Vec<Vec<u8>>;

pub(crate) fn require(holds: bool, rule: Broken) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err(rule) }
}

/// A call that has a meaning.
pub(crate) struct Oracle<'a> {
    case: &'a Case,
    moves: Vec<Move>,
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
        let slots = BTreeSet::from_iter(self.moves.iter().map(|&(slot, _)| slot));
        let slots = || slots.iter().copied();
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
    let [is_wide, is_narrow] =
        [&WIDE[..], &NARROW].map(|group| [from, to].map(|dtype| group.contains(&dtype)));
    let quantises = is_wide[0] && is_narrow[1];
    let are_numbers = (is_wide[0] || is_narrow[0]) && (is_wide[1] || is_narrow[1]);
    let are_alike = from == to || [from, to].iter().all(|dtype| [DType::I8, DType::Bits8].contains(dtype));
    let of_head = |head: usize| {
        let (suits, scales) = match case.head_casts.get(head).copied().or(case.cast) {
            Some(Cast::Quantize { key_scale, value_scale }) => (quantises, [key_scale, value_scale]),
            Some(Cast::Dequantize { key_scale, value_scale }) => {
                (is_narrow[0] && is_wide[1], [key_scale, value_scale])
            }
            Some(Cast::Rescale { key_scale, value_scale }) => {
                (is_narrow == [true; 2], [key_scale, value_scale])
            }
            cast => (are_alike || (cast.is_some() && are_numbers && !quantises), [1.0; 2]),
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

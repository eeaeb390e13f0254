//! Finding a short sequence of shuffle rounds, in terms of index bits.

use std::collections::{HashSet, VecDeque};

use super::{Axis, Isa, Pattern, Spec};

/// The index bits that select a byte within a 16-byte lane.
const LANE_BITS: usize = 4;

/// The index bits that select a byte within a cache line.
const LINE_BITS: usize = 6;

/// Smaller patches are repeated up to this many vectors, to spread the cost of the loop around them.
const MIN_VECTORS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bit {
    /// Of the byte within an element.
    Byte(usize),
    Token(usize),
    Channel(usize),
}

/// One shuffle of every pair of vectors that differ in the bit `enters`, after which they differ in `leaves`.
#[derive(Clone, Debug)]
pub struct Round {
    pub enters: Bit,
    pub leaves: Bit,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    /// The bit enters at this position of the lane, and pushes the top one out.
    Zip(usize),
    /// The bits that select a lane change from the first list to the second.
    Pick(Vec<Bit>, Vec<Bit>),
}

pub struct Network {
    /// The patch is `2^token_bits` by `2^channel_bits`.
    pub token_bits: usize,
    pub channel_bits: usize,
    /// The bits that select a byte in a vector as it is loaded, lowest first.
    pub loaded: Vec<Bit>,
    /// How many of them are consecutive in the source.
    pub consecutive: usize,
    pub rounds: Vec<Round>,
    /// The bits that select a byte in a stored line, if it can stream.
    pub line: Vec<Bit>,
}

pub fn network(spec: Spec, isa: &Isa) -> Network {
    let vector_bits = LANE_BITS + isa.lanes.ilog2() as usize;
    let [source, stored] = spec.sides().map(|pattern| address_bits(spec, pattern, vector_bits));
    let ((source_low, source_high), (stored_low, stored_high)) =
        (source.split_at(LANE_BITS), stored.split_at(LANE_BITS));

    // Loads can put whole lanes anywhere. Only a bit that starts inside a lane needs a pick to end above it.
    let loaded_high = if stored_high.iter().any(|bit| source_low.contains(bit)) {
        let unneeded_in_lane = source_high.iter().chain(stored_high).filter(|bit| !stored_low.contains(bit));
        let mut bits = Vec::new();
        for &bit in unneeded_in_lane.filter(|bit| !source_low.contains(bit)) {
            if bits.len() < stored_high.len() && !bits.contains(&bit) {
                bits.push(bit);
            }
        }
        // Any bit will do to fill the vector, since a pick takes it out again.
        let spare = (0..).map(Bit::Token).filter(|bit| !source.contains(bit) && !stored.contains(bit));
        bits.into_iter().chain(spare).take(stored_high.len()).collect()
    } else {
        stored_high.to_vec()
    };
    let loaded = [source_low, &loaded_high].concat();
    let consecutive = loaded.iter().zip(&source).take_while(|(a, b)| a == b).count();
    let rounds = [zips(source_low, stored_low), picks(loaded_high, stored_high)].concat();

    let line =
        if spec.stream(isa).is_some() { address_bits(spec, spec.sides()[1], LINE_BITS) } else { stored };
    let used = [&loaded[..], &line].concat();
    let count =
        |axis: fn(usize) -> Bit| (0..8).filter(|&n| used.contains(&axis(n))).max().map_or(0, |n| n + 1);
    let panel_channels = spec.pattern.width.filter(|_| spec.pattern.columns == Axis::Channels).unwrap_or(1);
    let (mut token_bits, mut channel_bits) =
        (count(Bit::Token), count(Bit::Channel).max(panel_channels.ilog2() as usize));
    while token_bits < 4 && spec.size << (token_bits + channel_bits) < MIN_VECTORS << vector_bits {
        token_bits += 1;
    }
    // Sixteen channels divide every head size that engines use, and narrower vectors take the others.
    // A transpose stays narrow, so that it soon comes back for the line beside each one that it wrote.
    let vectors = if spec.sides()[1] == Pattern::TRANSPOSED { MIN_VECTORS } else { 2 * MIN_VECTORS };
    while isa.lanes > 1
        && channel_bits < 4
        && spec.size << (token_bits + channel_bits) < vectors << vector_bits
    {
        channel_bits += 1;
    }
    Network { token_bits, channel_bits, loaded, consecutive, rounds, line }
}

/// The lowest `count` bits of an address in `pattern`.
fn address_bits(spec: Spec, pattern: Pattern, count: usize) -> Vec<Bit> {
    let find = |position: usize| {
        let weight = (0, 1 << position);
        let token = (0..count).find(|n| spec.address(pattern, 1 << n, 0) == weight).map(Bit::Token);
        let channel = (0..count).find(|n| spec.address(pattern, 0, 1 << n) == weight).map(Bit::Channel);
        token.or(channel).unwrap_or(Bit::Byte(position))
    };
    (0..count).map(find).collect()
}

/// The fewest zips that turn one order of the bits within a lane into another.
fn zips(from: &[Bit], to: &[Bit]) -> Vec<Round> {
    let mut seen = HashSet::new();
    let mut queue = VecDeque::from([(from.to_vec(), Vec::new())]);
    while let Some((lane, rounds)) = queue.pop_front() {
        if lane == to {
            return rounds;
        }
        for &enters in to.iter().filter(|bit| !lane.contains(bit)) {
            for position in 0..LANE_BITS {
                let mut next = lane.clone();
                next.insert(position, enters);
                let round = Round { enters, leaves: next.remove(LANE_BITS), kind: Kind::Zip(position) };
                if seen.insert(next.clone()) {
                    queue.push_back((next, [&rounds[..], &[round]].concat()));
                }
            }
        }
    }
    panic!("no zips lead from {from:?} to {to:?}")
}

/// One pick for each missing bit above the lane; the last also puts them in order.
fn picks(mut high: Vec<Bit>, to: &[Bit]) -> Vec<Round> {
    let mut rounds = Vec::new();
    while let Some(&enters) = to.iter().find(|bit| !high.contains(bit)) {
        let before = high.clone();
        let position = high.iter().position(|bit| !to.contains(bit)).expect("the lists are equally long");
        let leaves = std::mem::replace(&mut high[position], enters);
        if high.iter().all(|bit| to.contains(bit)) {
            high = to.to_vec();
        }
        rounds.push(Round { enters, leaves, kind: Kind::Pick(before, high.clone()) });
    }
    rounds
}

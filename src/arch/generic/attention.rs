//! Decode attention, over any width of vector.
//!
//! A *part* is a band of up to eight queries that share a KV head, over one segment of a request's tokens:
//!
//! ```text
//! for each query: peak = lowest, total = 0, sums = 0
//! for each tile of the segment, while the next is prefetched:
//!     scores = scale * queries x keys
//!     for each query:
//!         cap its scores, and hide the tokens that it may not see
//!         if one is far above its peak: raise the peak, and shrink total and sums to match
//!         weights = 2 ^ (scores - peak)
//!         total += weights
//!     sums += weights x values
//! ```
//!
//! Once all of a band's parts have run, each query's are merged in order:
//!
//! ```text
//! peak = the highest of the segments' peaks, and of the sink
//! share = 2 ^ (a segment's peak - peak)
//! output = sum of (share * sums) / (sum of (share * total) + 2 ^ (sink - peak))
//! ```
//!
//! Scores are in base 2 and peaks are whole numbers, so shrinking is exact. Weights and sums are f32.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::align_frame;
use super::floats::Floats;
use super::lookahead::Lookahead;
use super::matrix::Matrix;
use super::product::{BAND, DEPTH, Operands, Product, Row, WIDEST_STRIP};
use crate::arch::Grid;
use crate::format::{DType, Format, Half};
use crate::pattern::Pattern;
use crate::tuning::{CHUNK_TOKENS, WHOLE_TILE_TOKENS};

/// How far a score may lie above the peak. This spares nearly every tile a search for its highest.
const HEADROOM: f32 = 8.0;
/// Adding this rounds to a whole number, and leaves that in the lowest bits with f32's bias.
const ROUNDER: f32 = 12_582_912.0 + 127.0;

const _: () = assert!(WHOLE_TILE_TOKENS <= DEPTH && CHUNK_TOKENS.is_multiple_of(WIDEST_STRIP));

/// The tokens that are taken at a time. A long block is cut into short tiles, so that each is like the next, which it
/// prefetches.
#[inline]
pub fn tile_tokens(block_size: usize) -> usize {
    if block_size <= WHOLE_TILE_TOKENS { block_size } else { CHUNK_TOKENS }
}

/// Finds the product for an element type and a pattern.
pub type Products = fn(DType, Pattern) -> Option<Product>;

/// A backend's attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionKernels {
    /// The caller ensures that it can run, and that the part is valid.
    pub attend: unsafe fn(&Part),
    /// The caller ensures that it can run, and that the merge is valid.
    pub merge: unsafe fn(&Merge),
    /// In order of preference.
    pub products: &'static [Products],
    /// One that multiplies by queries of bf16 as they are.
    pub dot_for: Products,
}

/// Some tokens of one head of a cache.
#[derive(Clone, Debug)]
pub struct Segment<'a> {
    pub format: &'a Format,
    pub buffers: [*mut u8; 2],
    pub head: usize,
    /// The first holds token 0.
    pub blocks: &'a [usize],
    pub tokens: Range<usize>,
}

/// The keys and values of up to [`tile_tokens`] slots, which start at token `base`.
#[derive(Clone, Debug)]
pub struct Tile {
    pub halves: [Grid; 2],
    base: usize,
    slots: usize,
    /// The slots that hold the segment's tokens.
    live: Range<usize>,
}

impl Iterator for Segment<'_> {
    type Item = Tile;

    #[inline(always)]
    fn next(&mut self) -> Option<Tile> {
        let (Range { start, end }, format) = (self.tokens.clone(), self.format);
        if start >= end {
            return None;
        }
        let (block_size, size) = (format.shape().block_size, format.dtype().size());
        let (block, slot) = (self.blocks[start / block_size], start % block_size);
        let most = tile_tokens(block_size);
        let first = slot - slot % most;
        let (base, slots) = (start - slot % most, (block_size - first).min(most));
        let halves = Half::BOTH.map(|half| {
            let (pattern, stride) = format.pattern(half);
            let start = self.buffers[half].wrapping_add(format.tile_start(half, block, self.head) * size);
            Grid { start, stride: stride * size }.starting_at(pattern, size, first, 0)
        });
        self.tokens.start = end.min(base + slots);
        Some(Tile { halves, base, slots, live: start - base..self.tokens.start - base })
    }
}

/// One query's results over one segment: its sums, and after [`sums_len`](Self::sums_len) of them its peak and total.
#[derive(Clone, Copy)]
pub struct State(pub *mut f32);

impl State {
    /// Whole vectors, and with that room for a staged strip.
    pub const fn sums_len(value_dim: usize) -> usize {
        value_dim.next_multiple_of(16)
    }

    pub const fn bytes(value_dim: usize) -> usize {
        4 * (Self::sums_len(value_dim) + 16)
    }

    fn peak_and_total(self, value_dim: usize) -> *mut [f32; 2] {
        self.0.wrapping_add(Self::sums_len(value_dim)).cast()
    }
}

/// It is *valid* if the segment's blocks are readable, the matrices are its format's, each query's row is filled in
/// the type that the keys take, and a [`State`] for each can be written.
pub struct Part<'a> {
    pub matrices: &'a [Matrix; 2],
    pub segment: Segment<'a>,
    pub queries: *const Row,
    /// For each query, the tokens that it sees. Neither end moves back from one to the next.
    pub visible: &'a [Range<usize>],
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub states: Grid,
    /// What will be read after this part.
    pub then: Segment<'a>,
}

/// # Safety
///
/// As for [`AttentionKernels::attend`], on a CPU that has `V`.
#[inline(always)]
pub unsafe fn attend<V: Floats>(part: &Part) {
    align_frame();
    let Part { matrices: [keys, values], visible, states, .. } = *part;
    let (shape, queries) = (part.segment.format.shape(), visible.len());
    let shared = visible[queries - 1].start..visible[0].end.max(visible[queries - 1].start);
    let mut scores = MaybeUninit::<[Row; BAND]>::uninit();
    let scores = Grid { start: scores.as_mut_ptr().cast(), stride: size_of::<Row>() };
    let state = |query| State(states.at(query, 0).cast());
    // SAFETY: the caller vouches for the CPU and the part. A tile's scores fit their rows, and are
    // zeroed before they are used. Only whole keys within a block are read, and only the values of live tokens.
    unsafe {
        let (mut peaks, mut totals) = ([f32::MIN; BAND], [V::splat(0.0); BAND]);
        states.start.write_bytes(0, queries * State::bytes(shape.value_dim));
        let mut lookahead = Lookahead::new(part);
        for Tile { halves, base, slots, live } in part.segment.clone() {
            let next = lookahead.next(halves, live.len());
            let seen = |tokens: &Range<usize>| {
                let slot = |token: usize| token.saturating_sub(base).clamp(live.start, live.end);
                slot(tokens.start)..slot(tokens.end)
            };
            // Whole strips are quicker than edges, and the other slots' scores are hidden below.
            let covered = live.start - live.start % WIDEST_STRIP..live.end.next_multiple_of(WIDEST_STRIP);
            for query in 0..queries {
                for at in covered.clone().step_by(V::LANES) {
                    V::splat(0.0).store(scores.at(query, 4 * at).cast());
                }
            }
            keys.multiply(&Operands {
                left: part.queries,
                queries,
                matrix: halves[0],
                rows: 0..shape.key_dim,
                columns: covered.start..covered.end.min(slots),
                sums: scores,
                factor: part.scale,
                next: next[0],
            });
            for (query, visible) in visible.iter().enumerate() {
                let row =
                    std::slice::from_raw_parts_mut(scores.at(query, 4 * covered.start).cast(), covered.len());
                if let Some(cap) = part.soft_cap {
                    soften::<V>(row, cap);
                }
                let [start, end] = [seen(visible).start, seen(visible).end].map(|slot| slot - covered.start);
                if end - start < row.len() {
                    row[..start].fill(f32::NEG_INFINITY);
                    row[end..].fill(f32::NEG_INFINITY);
                }
                if let Some(peak) = higher_peak::<V>(row, peaks[query]) {
                    let shrink = V::splat(whole_power(peaks[query] - peak));
                    (peaks[query], totals[query]) = (peak, totals[query].multiply(shrink));
                    for at in (0..shape.value_dim).step_by(V::LANES).map(|at| state(query).0.add(at)) {
                        V::load(at).multiply(shrink).store(at);
                    }
                }
                totals[query] = totals[query].add(weigh(row, peaks[query]));
            }
            let all = Operands {
                left: scores.start.cast(),
                queries,
                matrix: halves[1],
                rows: seen(&shared),
                columns: 0..shape.value_dim,
                sums: states,
                factor: 1.0,
                next: next[1],
            };
            values.multiply(&all);
            // A weight of zero would not hide an infinite value, so each query takes by itself what only some see.
            for (query, own) in visible.iter().map(seen).enumerate().filter(|_| all.rows != live) {
                for rows in [own.start..own.end.min(all.rows.start), own.start.max(all.rows.end)..own.end] {
                    let (left, sums) = (all.left.add(query), states.skip(query));
                    values.multiply(&Operands { left, queries: 1, rows, sums, ..all.clone() });
                }
            }
        }
        for query in 0..queries {
            let total = reduce(totals[query], |a, b| a + b);
            state(query).peak_and_total(shape.value_dim).write([peaks[query], total]);
        }
    }
}

/// It is *valid* if each segment has a state that [`attend`] wrote. The result replaces the first one's sums.
pub struct Merge {
    pub states: Grid,
    pub segments: usize,
    pub value_dim: usize,
    /// Negative infinity for none.
    pub sink: f32,
    pub scale: f32,
}

/// # Safety
///
/// As for [`AttentionKernels::merge`], on a CPU that has `V`.
#[inline(always)]
pub unsafe fn merge<V: Floats>(&Merge { states, segments, value_dim, sink, scale }: &Merge) {
    let all = (0..segments).map(|segment| State(states.at(segment, 0).cast()));
    // SAFETY: the caller vouches for the CPU and the states, whose sums are whole vectors.
    unsafe {
        let read = |state: State| state.peak_and_total(value_dim).read();
        let peak = all.clone().map(|state| read(state)[0]).fold(sink.ceil(), f32::max);
        let share = |state| whole_power(read(state)[0] - peak);
        let of_sink = if sink == f32::NEG_INFINITY { 0.0 } else { (sink - peak).exp2() };
        let total = all.clone().fold(of_sink, |total, state| total + share(state) * read(state)[1]);
        let output = states.start.cast::<f32>();
        for (segment, state) in all.enumerate() {
            let factor = V::splat(share(state) * (scale / total));
            for at in (0..value_dim).step_by(V::LANES) {
                let before = if segment == 0 { V::splat(0.0) } else { V::load(output.add(at)) };
                V::load(state.0.add(at)).multiply_add(factor, before).store(output.add(at));
            }
        }
    }
}

/// The peak that the scores need, if one is too far above the present peak.
///
/// # Safety
///
/// The CPU must have `V`.
#[inline(always)]
unsafe fn higher_peak<V: Floats>(scores: &[f32], peak: f32) -> Option<f32> {
    // SAFETY: the caller vouches for the CPU, and each chunk is a vector.
    unsafe {
        let mut highest = V::splat(peak);
        for scores in scores.chunks_exact(V::LANES) {
            highest = highest.at_least(V::load(scores.as_ptr()));
        }
        if !highest.subtract(V::splat(peak)).exceeds_anywhere(V::splat(HEADROOM)) {
            return None;
        }
        Some(reduce(highest, f32::max).ceil())
    }
}

/// Turns scores into weights, and gives their sum in each lane.
///
/// # Safety
///
/// The CPU must have `V`.
#[inline(always)]
unsafe fn weigh<V: Floats>(scores: &mut [f32], peak: f32) -> V {
    // SAFETY: the caller vouches for the CPU, and each chunk is a vector.
    unsafe {
        let mut total = V::splat(0.0);
        for scores in scores.chunks_exact_mut(V::LANES) {
            let [whole, excess] = power(V::load(scores.as_ptr()).subtract(V::splat(peak)));
            let weights = whole.multiply_add(excess, whole);
            weights.store(scores.as_mut_ptr());
            total = total.add(weights);
        }
        total
    }
}

/// Turns each score into `cap * tanh(score / cap)`.
///
/// # Safety
///
/// The CPU must have `V`.
#[inline(always)]
unsafe fn soften<V: Floats>(scores: &mut [f32], cap: f32) {
    /// From this power of two on, the quotient below is 1.
    const SATURATED: f32 = 64.0;
    // SAFETY: the caller vouches for the CPU, and each chunk is a vector.
    unsafe {
        for scores in scores.chunks_exact_mut(V::LANES) {
            let doubled = V::load(scores.as_ptr()).multiply(V::splat(2.0 * std::f32::consts::LOG2_E / cap));
            let [whole, excess] = power(doubled.at_most(V::splat(SATURATED)));
            // Taking the 1 from the whole power keeps a small score's precision.
            let less_one = whole.multiply_add(excess, whole.subtract(V::splat(1.0)));
            less_one.divide(less_one.add(V::splat(2.0))).multiply(V::splat(cap)).store(scores.as_mut_ptr());
        }
    }
}

/// `2 ^ exponent` as `whole * (1 + excess)`, for an exponent under 127. It is exactly 0 from -127 down.
///
/// # Safety
///
/// The CPU must have `V`.
#[inline(always)]
unsafe fn power<V: Floats>(exponent: V) -> [V; 2] {
    /// Of `(2 ^ x - 1) / x` from -0.5 to 0.5, with the least relative error: 4.3e-7.
    #[allow(clippy::approx_constant, reason = "the last is fitted like the others")]
    const COEFFICIENTS: [f32; 5] = [0.001_333_353_9, 0.009_666_245, 0.055_505_004, 0.240_223_51, 0.693_147_1];
    // SAFETY: the caller vouches for the CPU, and no memory is used.
    unsafe {
        let exponent = exponent.at_least(V::splat(-127.0));
        let rounded = exponent.add(V::splat(ROUNDER));
        let fraction = exponent.subtract(rounded.subtract(V::splat(ROUNDER)));
        let mut quotient = V::splat(COEFFICIENTS[0]);
        for &coefficient in &COEFFICIENTS[1..] {
            quotient = quotient.multiply_add(fraction, V::splat(coefficient));
        }
        [rounded.to_exponent(), quotient.multiply(fraction)]
    }
}

/// `2 ^ exponent`, for a whole exponent of 0 or less.
#[inline(always)]
fn whole_power(exponent: f32) -> f32 {
    f32::from_bits((exponent.max(-127.0) + ROUNDER).to_bits() << 23)
}

/// # Safety
///
/// The CPU must have `V`.
#[inline(always)]
unsafe fn reduce<V: Floats>(vector: V, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; WIDEST_STRIP / 2];
    // SAFETY: the caller vouches for the CPU, and a strip is two vectors.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    for half in (0..V::LANES.ilog2()).rev().map(|level| 1 << level) {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[half + lane]);
        }
    }
    lanes[0]
}

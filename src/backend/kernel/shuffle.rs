//! Moving tokens between rows and a packed pattern, patch by patch.

use std::ops::Range;

use super::{Direction, Grid, Meter, Pattern, Traffic, Vector, align_frame};

/// Straight-line code that rearranges `TOKENS` by `CHANNELS` elements of `SIZE` bytes.
pub trait Patch {
    const PATTERN: Pattern;
    const DIRECTION: Direction;
    const SIZE: usize;
    const TOKENS: usize;
    const CHANNELS: usize;

    /// Both grids start at the patch's first element. It is `unsafe` on the kernels' terms, and with `STREAM`
    /// the destination's start and stride must be whole cache lines.
    unsafe fn apply<const STREAM: bool>(from: Grid, to: Grid);
}

/// Some tokens of a packed tile's keys or values, and their rows.
#[derive(Clone, Debug)]
pub struct Area {
    /// Starts at the tile's token 0.
    pub packed: Grid,
    /// Starts at the first of `tokens`.
    pub rows: Grid,
    pub tokens: Range<usize>,
    pub channels: usize,
}

impl Area {
    /// The part that holds `tokens`.
    pub fn part(&self, tokens: Range<usize>) -> Self {
        Self { rows: self.rows.skip(tokens.start - self.tokens.start), tokens, ..*self }
    }
}

/// A kernel for areas that consist of whole patches.
#[derive(Debug)]
pub struct Shuffle {
    pub pattern: Pattern,
    pub direction: Direction,
    pub size: usize,
    pub tokens: usize,
    pub channels: usize,
    pub run: ShuffleKernel,
    /// The same with streaming stores, for a destination whose start and stride are whole cache lines.
    pub stream: Option<ShuffleKernel>,
}

pub type ShuffleKernel = unsafe fn(&Area, &mut Traffic);

impl Shuffle {
    /// Both are [`patches`] for `P`, compiled with the backend's features.
    pub const fn of<P: Patch>(run: ShuffleKernel, stream: Option<ShuffleKernel>) -> Self {
        Self {
            pattern: P::PATTERN,
            direction: P::DIRECTION,
            size: P::SIZE,
            tokens: P::TOKENS,
            channels: P::CHANNELS,
            run,
            stream,
        }
    }
}

#[inline(always)]
pub unsafe fn patches<V: Vector, P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
    align_frame();
    let Area { packed, rows, tokens: Range { start, end }, channels } = *area;
    let mut meter = Meter::new(traffic);
    let mut token = start;
    while token < end {
        let mut channel = 0;
        while channel < channels {
            let rows = rows.starting_at(Pattern::Rows, P::SIZE, token - start, channel);
            let packed = packed.starting_at(P::PATTERN, P::SIZE, token, channel);
            // SAFETY: the caller vouches for the CPU and the area, and this patch is in it.
            unsafe {
                match P::DIRECTION {
                    Direction::Pack => P::apply::<STREAM>(rows, packed),
                    Direction::Unpack => P::apply::<STREAM>(packed, rows),
                }
                meter.count::<V>(P::TOKENS * P::CHANNELS * P::SIZE);
            }
            channel += P::CHANNELS;
        }
        token += P::TOKENS;
    }
}

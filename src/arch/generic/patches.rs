//! Moving tokens between rows and a packed pattern, patch by patch.

use super::align_frame;
use crate::arch::hint::opaque_address;
use crate::arch::{Area, Arrangement, Grid, Pacer, Shuffle, ShuffleKernel, Traffic};
use crate::pattern::{Direction, Pattern};
use crate::tuning::{MAX_PAIRED_STRIDE, TICK_SHUFFLED};

/// Straight-line code that rearranges `TOKENS` by `CHANNELS` elements of `SIZE` bytes.
pub trait Patch {
    const PATTERN: Pattern;
    const DIRECTION: Direction;
    const SIZE: usize;
    const TOKENS: usize;
    const CHANNELS: usize;

    /// Both grids start at the patch's first element.
    ///
    /// # Safety
    ///
    /// It must be able to run, and the patch must be readable in `from` and writable in `to`, with no overlap. With
    /// `STREAM`, `to` must be aligned.
    unsafe fn apply<const STREAM: bool>(from: Grid, to: Grid);
}

impl Shuffle {
    /// Both are [`patches`] for `P`, compiled with the backend's features.
    pub const fn of<P: Patch>(run: ShuffleKernel, stream: Option<ShuffleKernel>) -> Self {
        Self {
            arrangement: Arrangement { pattern: P::PATTERN, direction: P::DIRECTION, size: P::SIZE },
            tokens: P::TOKENS,
            channels: P::CHANNELS,
            run,
            stream,
        }
    }
}

/// # Safety
///
/// `P` must be able to run. `area` must be valid and consist of whole patches. With
/// `STREAM`, its destination must be aligned.
#[inline(always)]
pub unsafe fn patches<P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
    align_frame();
    let bytes = P::TOKENS * P::CHANNELS * P::SIZE;
    let count = area.tokens.len() / P::TOKENS * (area.channels / P::CHANNELS);
    // A second copy of the loop for every size would double the time that the crate takes to build.
    let steady = if P::SIZE == 2 { traffic.steady(count * bytes.div_ceil(TICK_SHUFFLED)) } else { None };
    // SAFETY: the caller vouches for the CPU and the area.
    unsafe {
        match steady {
            Some(pacer) => each_patch::<P, STREAM>(area, pacer),
            None => each_patch::<P, STREAM>(area, traffic),
        }
    }
}

/// # Safety
///
/// As for [`patches`].
#[inline(always)]
unsafe fn each_patch<P: Patch, const STREAM: bool>(area: &Area, mut pacer: impl Pacer) {
    let Area { packed, rows, tokens: std::ops::Range { start, end }, channels } = *area;
    debug_assert!((end - start).is_multiple_of(P::TOKENS) && channels.is_multiple_of(P::CHANNELS));
    debug_assert!(!STREAM || packed.is_aligned());
    let ticks = (P::TOKENS * P::CHANNELS * P::SIZE).div_ceil(TICK_SHUFFLED);
    // A patch is whole panels or groups wide, so each is as far from the last.
    let (strides, elements) = P::PATTERN.locate(0, P::CHANNELS);
    let step = strides * packed.stride + elements * P::SIZE;
    // A transposing patch writes one line of each channel. Doing the patch below it next streams the neighbouring lines.
    let pairs = STREAM && P::PATTERN == Pattern::TRANSPOSED && rows.stride <= MAX_PAIRED_STRIDE;
    let mut token = start;
    while token < end {
        let height = if pairs { (end - token).min(2 * P::TOKENS) } else { P::TOKENS };
        let (mut rows, mut packed) =
            (rows.skip(token - start), packed.starting_at(P::PATTERN, P::SIZE, token, 0));
        let last = rows.at(0, channels * P::SIZE);
        while rows.start < last {
            for below in (0..height).step_by(P::TOKENS) {
                let (rows, packed) = (rows.skip(below), packed.starting_at(P::PATTERN, P::SIZE, below, 0));
                // SAFETY: the caller vouches for the CPU and the area, and this patch is in it.
                unsafe {
                    match P::DIRECTION {
                        Direction::Pack => P::apply::<STREAM>(rows, packed),
                        Direction::Unpack => P::apply::<STREAM>(packed, rows),
                    }
                }
                pacer.tick(ticks);
            }
            (rows.start, packed.start) =
                (opaque_address(rows.at(0, P::CHANNELS * P::SIZE)), opaque_address(packed.at(0, step)));
        }
        token += height;
    }
}

//! Moving tokens between rows and a packed pattern, patch by patch.

use super::{Vector, align_frame};
use crate::arch::{Area, Arrangement, Grid, Shuffle, ShuffleKernel, Traffic};
use crate::pattern::{Direction, Pattern};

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
/// The CPU must have `V`, and `P` must be able to run. `area` must be valid and consist of whole patches. With
/// `STREAM`, its destination must be aligned.
#[inline(always)]
pub unsafe fn patches<V: Vector, P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
    align_frame();
    let Area { packed, rows, tokens: std::ops::Range { start, end }, channels } = *area;
    debug_assert!((start | end).is_multiple_of(P::TOKENS) && channels.is_multiple_of(P::CHANNELS));
    debug_assert!(!STREAM || packed.is_aligned());
    let (mut token, mut unreported) = (start, 0);
    while token < end {
        let mut channel = 0;
        while channel < channels {
            let rows = rows.starting_at(Pattern::ROWS, P::SIZE, token - start, channel);
            let packed = packed.starting_at(P::PATTERN, P::SIZE, token, channel);
            // SAFETY: the caller vouches for the CPU and the area, and this patch is in it.
            unsafe {
                match P::DIRECTION {
                    Direction::Pack => P::apply::<STREAM>(rows, packed),
                    Direction::Unpack => P::apply::<STREAM>(packed, rows),
                }
                traffic.count::<V>(&mut unreported, P::TOKENS * P::CHANNELS * P::SIZE);
            }
            channel += P::CHANNELS;
        }
        token += P::TOKENS;
    }
    traffic.carry(unreported);
}

//! Moving what no patch covers, a token at a time.

use crate::arch::{Area, Arrangement, Grid, Pulse, Traffic};
use crate::pattern::{Axis, Direction};
use crate::tuning::BEAT_ELEMENTS;

/// # Safety
///
/// `area` must be valid.
pub unsafe fn shuffle(arrangement: Arrangement, area: &Area, mut traffic: &mut Traffic) {
    let Arrangement { pattern, direction, size } = arrangement;
    // A row falls into stretches, each of which has its units evenly spaced in the packed tile.
    let (elements, stretch) = match pattern.columns {
        Axis::Tokens => (pattern.group, area.channels),
        Axis::Channels => (1, pattern.width.unwrap_or(area.channels)),
    };
    let (strides, along) = pattern.locate(0, elements);
    let spacing = strides * area.packed.stride + along * size;
    let kernel: unsafe fn(Grid, Grid, usize) = match elements * size {
        1 => copy_spaced::<u8>,
        2 => copy_spaced::<u16>,
        4 => copy_spaced::<u32>,
        8 => copy_spaced::<u64>,
        16 => copy_spaced::<u128>,
        unit => unreachable!("no layout keeps {unit} bytes of a row together"),
    };
    for (row, token) in area.tokens.clone().enumerate() {
        let mut channel = 0;
        while channel < area.channels {
            let plain = Grid { start: area.rows.at(row, channel * size), stride: elements * size };
            let packed = Grid { stride: spacing, ..area.packed.starting_at(pattern, size, token, channel) };
            let (from, to) = if direction == Direction::Pack { (plain, packed) } else { (packed, plain) };
            // SAFETY: the stretch is in the area.
            unsafe { kernel(from, to, stretch >> elements.trailing_zeros()) };
            channel += stretch;
        }
        traffic.beat(area.channels.div_ceil(BEAT_ELEMENTS));
    }
}

/// # Safety
///
/// `count` units must be readable in `from`, and writable in `to`.
#[inline]
unsafe fn copy_spaced<Unit>(from: Grid, to: Grid, count: usize) {
    for index in 0..count {
        // SAFETY: this is one of those units.
        unsafe {
            to.at(index, 0).cast::<Unit>().write_unaligned(from.at(index, 0).cast::<Unit>().read_unaligned())
        }
    }
}

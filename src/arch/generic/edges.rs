//! Moving what no patch covers, a token at a time.

use crate::arch::{Area, Arrangement, Grid, Pacer, Scatter, Traffic};
use crate::pattern::Direction;
use crate::tuning::TICK_ELEMENTS;

/// # Safety
///
/// `area` must be valid.
pub unsafe fn shuffle(arrangement: Arrangement, area: &Area, mut traffic: &mut Traffic) {
    let Arrangement { pattern, direction, size } = arrangement;
    let Scatter { unit, units, spacing, stretches, step } =
        Scatter::new(arrangement, area.packed.stride, area.channels);
    let kernel: unsafe fn(Grid, Grid, usize) = match unit {
        1 => copy_spaced::<u8>,
        2 => copy_spaced::<u16>,
        4 => copy_spaced::<u32>,
        8 => copy_spaced::<u64>,
        16 => copy_spaced::<u128>,
        unit => unreachable!("no layout keeps {unit} bytes of a row together"),
    };
    for (row, token) in area.tokens.clone().enumerate() {
        let first = area.packed.starting_at(pattern, size, token, 0);
        for stretch in 0..stretches {
            let plain = Grid { start: area.rows.at(row, stretch * units * unit), stride: unit };
            let packed = Grid { start: first.at(0, stretch * step), stride: spacing };
            let (from, to) = if direction == Direction::Pack { (plain, packed) } else { (packed, plain) };
            // SAFETY: the stretch is in the area.
            unsafe { kernel(from, to, units) };
        }
        traffic.tick(area.channels.div_ceil(TICK_ELEMENTS));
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

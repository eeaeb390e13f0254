//! Moving what no patch covers, a token at a time.

use std::array::from_fn;
use std::ptr::null_mut;

use crate::arch::{Area, Arrangement, Grid, Pacer, Places, Scatter, Traffic};
use crate::pattern::{Direction, Pattern};
use crate::tuning::{FEW_TOKENS, TICK_ELEMENTS};

/// # Safety
///
/// `area` must be valid.
pub unsafe fn shuffle(arrangement: Arrangement, area: &Area, mut traffic: &mut Traffic) {
    let Arrangement { pattern, direction, size } = arrangement;
    let (rows, packed) = ((Pattern::ROWS, area.rows.stride), (pattern, area.packed.stride));
    let packs = direction == Direction::Pack;
    let scatter = Scatter::new(if packs { [rows, packed] } else { [packed, rows] }, size, area.channels);
    let scatter = scatter.expect("one side is rows");
    for first in area.tokens.clone().step_by(FEW_TOKENS) {
        let count = FEW_TOKENS.min(area.tokens.end - first);
        let from_the_tile =
            |row| Grid { start: null_mut(), ..area.packed }.starting_at(pattern, size, first + row, 0);
        let in_the_tile: [_; FEW_TOKENS] = from_fn(|row| from_the_tile(row).start.addr());
        let in_the_rows: [_; FEW_TOKENS] = from_fn(|row| row.wrapping_mul(area.rows.stride));
        let rows =
            Places { heads: area.rows.skip(first - area.tokens.start), offsets: &in_the_rows[..count] };
        let packed = Places { heads: area.packed, offsets: &in_the_tile[..count] };
        let (from, to) = if packs { (rows, packed) } else { (packed, rows) };
        // SAFETY: the tokens are in the area.
        unsafe { scatter.copy_all(from, to, 1, 0) };
        traffic.tick(count * area.channels.div_ceil(TICK_ELEMENTS));
    }
}

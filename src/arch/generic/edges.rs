//! Moving what no patch covers, a token at a time.

use crate::arch::{Area, Arrangement, Pacer, Scatter, Traffic};
use crate::pattern::{Direction, Pattern};
use crate::tuning::TICK_ELEMENTS;

/// # Safety
///
/// `area` must be valid.
pub unsafe fn shuffle(arrangement: Arrangement, area: &Area, mut traffic: &mut Traffic) {
    let Arrangement { pattern, direction, size } = arrangement;
    let (rows, packed) = ((Pattern::ROWS, area.rows.stride), (pattern, area.packed.stride));
    let packs = direction == Direction::Pack;
    let scatter = Scatter::new(if packs { [rows, packed] } else { [packed, rows] }, size, area.channels);
    let scatter = scatter.expect("one side is rows");
    for (row, token) in area.tokens.clone().enumerate() {
        let (row, packed) = (area.rows.at(row, 0), area.packed.starting_at(pattern, size, token, 0).start);
        let (from, to) = if packs { (row, packed) } else { (packed, row) };
        // SAFETY: the token is in the area.
        unsafe { scatter.copy_one(from, to) };
        traffic.tick(area.channels.div_ceil(TICK_ELEMENTS));
    }
}

//! The `portable` backend: loops for any CPU and any shape. The other backends use it for ragged edges.

use multiversion::multiversion;

use super::kernel::cast::cast_table;
use super::kernel::element::{Narrow, Widen};
use super::kernel::lanes::intrinsics;
use super::kernel::{self, Area, Direction, Grid, Kernels, Pattern, Rows, Traffic, Vector};

pub const KERNELS: Kernels =
    Kernels { shuffles: &[], copy, stream: None, cast: cast_table!(cast), flush: None, setup: None };

/// Whatever the compiler moves 32 bytes with.
pub type Bytes = [u8; 32];

impl Vector for Bytes {
    const BYTES: usize = 32;

    intrinsics! {
        fn load(from: *const u8) -> Self { from.cast::<Self>().read() }
        fn store(self, to: *mut u8) { to.cast::<Self>().write(self) }
    }
}

#[multiversion(targets("x86_64+avx2", "x86+sse2"))]
unsafe fn copy(rows: &Rows, traffic: &mut Traffic) {
    // SAFETY: the terms are the same.
    unsafe { kernel::rows::copy::<Bytes, false>(rows, traffic) }
}

#[multiversion(targets("x86_64+avx2", "x86_64+sse4.1", "x86+sse2"))]
unsafe fn cast<From: Widen, To: Narrow>(rows: &Rows, traffic: &mut Traffic) {
    // SAFETY: the terms are the same.
    unsafe { kernel::cast::cast::<Bytes, u32, From, To>(rows, traffic) }
}

/// Moves any area, a token at a time. It is `unsafe` on the kernels' terms.
pub unsafe fn shuffle(
    pattern: Pattern,
    direction: Direction,
    size: usize,
    area: &Area,
    traffic: &mut Traffic,
) {
    // A row falls into pieces, each of which has its units evenly spaced in the packed tile.
    let (unit, spacing, piece) = match pattern {
        Pattern::Rows => (size, size, area.channels),
        Pattern::Columns => (size, area.packed.stride, area.channels),
        Pattern::KeyPanels { width, group } => (group * size, width * group * size, area.channels),
        Pattern::ValuePanels { width, group } => (size, group * size, width),
    };
    let (kernel, units): (unsafe fn(Grid, Grid, usize), _) = match unit {
        1 => (copy_spaced::<u8>, piece * size),
        2 => (copy_spaced::<u16>, piece * size / 2),
        4 => (copy_spaced::<u32>, piece * size / 4),
        8 => (copy_spaced::<u64>, piece * size / 8),
        _ => unreachable!("no layout keeps {unit} bytes of a row together"),
    };
    for (row, token) in area.tokens.clone().enumerate() {
        let mut channel = 0;
        while channel < area.channels {
            let plain = Grid { start: area.rows.at(row, channel * size), stride: unit };
            let packed = Grid { stride: spacing, ..area.packed.starting_at(pattern, size, token, channel) };
            let (from, to) = if direction == Direction::Pack { (plain, packed) } else { (packed, plain) };
            // SAFETY: the piece is in the area.
            unsafe { kernel(from, to, units) };
            channel += piece;
        }
        // SAFETY: `Bytes` needs no CPU feature.
        unsafe { traffic.pace::<Bytes>(area.channels * size) };
    }
}

#[inline]
unsafe fn copy_spaced<Unit>(from: Grid, to: Grid, count: usize) {
    for index in 0..count {
        // SAFETY: the caller vouches for `count` units in both grids.
        unsafe {
            to.at(index, 0).cast::<Unit>().write_unaligned(from.at(index, 0).cast::<Unit>().read_unaligned())
        }
    }
}

//! Writing one token into a tile. Nearly every store goes to a line of its own, so the time is that of cache misses.
//!
//! The prefetches are for reading: `prefetchw` is a third slower on Emerald Rapids, and a line that no other core has
//! arrives ready to be written either way.

use crate::arch::hint::prefetch_near;
use crate::arch::{Arrangement, Grid, LINE};
use crate::pattern::Axis;

/// How a token's row is spread over a tile: in `stretches` that are `step` bytes apart, each of `units` evenly spaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scatter {
    /// The bytes that stay together.
    pub(super) unit: usize,
    pub(super) units: usize,
    pub(super) spacing: usize,
    pub(super) stretches: usize,
    pub(super) step: usize,
}

impl Scatter {
    /// For `channels` that are whole panels and groups, in a pattern whose stride is so many bytes.
    pub fn new(Arrangement { pattern, size, .. }: Arrangement, stride: usize, channels: usize) -> Self {
        let (elements, stretch) = match pattern.columns {
            Axis::Tokens => (pattern.group, channels),
            Axis::Channels => (1, pattern.width.unwrap_or(channels)),
        };
        let distance = |channel| {
            Grid { start: std::ptr::null_mut(), stride }.starting_at(pattern, size, 0, channel).start.addr()
        };
        Self {
            unit: elements * size,
            units: stretch >> elements.trailing_zeros(),
            spacing: distance(elements),
            stretches: if stretch == channels { 1 } else { channels >> stretch.trailing_zeros() },
            step: distance(stretch),
        }
    }

    /// Prefetches the token whose first element is at `token`.
    pub fn prefetch(&self, token: *const u8) {
        for stretch in 0..self.stretches {
            let lines = (0..self.units * self.spacing).step_by(self.spacing.max(LINE));
            lines.for_each(|at| prefetch_near(token.wrapping_add(stretch * self.step + at)));
        }
    }

    /// Writes `row` to the token whose first element is at `to`, and prefetches the one at `next`. A token that
    /// `follows` its neighbour leaves out the lines that the two are likely to share.
    ///
    /// # Safety
    ///
    /// The row must be readable, and apart from it the token's elements must be writable.
    #[inline]
    pub unsafe fn write(&self, row: *const u8, to: *mut u8, next: *const u8, follows: bool) {
        // Where each unit has a line of its own, a prefetch beside each store is a tenth faster than all of them first.
        let beside = (self.spacing >= LINE && !follows).then_some(next);
        if self.spacing < LINE {
            self.prefetch(next);
        }
        // SAFETY: the caller vouches for the row and the token, and each arm moves units of their size.
        unsafe {
            match self.unit {
                unit if unit == self.spacing && self.stretches == 1 => {
                    to.copy_from_nonoverlapping(row, self.units * unit)
                }
                1 => self.write_units::<u8>(row.cast(), to, beside),
                2 => self.write_units::<u16>(row.cast(), to, beside),
                4 => self.write_units::<u32>(row.cast(), to, beside),
                8 => self.write_units::<u64>(row.cast(), to, beside),
                16 => self.write_units::<u128>(row.cast(), to, beside),
                unit => unreachable!("no layout keeps {unit} bytes of a row together"),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`write`](Self::write), and `Unit` must have the unit's size.
    #[inline(never)]
    unsafe fn write_units<Unit>(&self, row: *const Unit, to: *mut u8, next: Option<*const u8>) {
        let Self { units, spacing, stretches, step, .. } = *self;
        for stretch in 0..stretches {
            for index in 0..units {
                let at = stretch * step + index * spacing;
                if let Some(next) = next {
                    prefetch_near(next.wrapping_add(at));
                }
                // SAFETY: this unit is in the row and in the token.
                unsafe {
                    to.add(at)
                        .cast::<Unit>()
                        .write_unaligned(row.add(stretch * units + index).read_unaligned())
                };
            }
        }
    }
}

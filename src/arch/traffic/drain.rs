//! Draining: storing a result that waits in a stage of the scratch past the caches, a little at a time.
//!
//! ```text
//! copy the ragged ends, which are not whole lines, with ordinary stores
//! every few ticks (a round):
//!     stream out the next few bursts of whole lines
//! ```

use super::Runs;
use super::cursor::Cursor;
use crate::arch::LINE;
use crate::tuning::{DRAIN_BYTES, DRAIN_TICKS};

/// From, to, and a length in bytes.
type Burst = (*const u8, *mut u8, usize);

#[derive(Debug)]
pub struct Drain {
    cursor: Cursor,
    /// The bursts that it sends in each round; 0 when idle.
    pace: usize,
    /// What is left of the stage.
    unsent: std::ops::Range<*const u8>,
}

impl Drain {
    pub(super) fn new() -> Self {
        Self { cursor: Cursor::new(Runs::NONE), pace: 0, unsent: std::ptr::null()..std::ptr::null() }
    }

    /// Streaming stores write whole lines. One long run can leave its ends to ordinary stores.
    pub fn takes(&self, runs: &Runs) -> bool {
        match runs.count {
            1 => runs.len >= DRAIN_BYTES,
            _ => (runs.start.addr() | runs.len | runs.stride).is_multiple_of(LINE),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.pace == 0
    }

    pub(super) fn pace(&self) -> usize {
        self.pace
    }

    /// Whether any of these bytes are still to be sent.
    pub fn holds(&self, start: *const u8, len: usize) -> bool {
        !self.is_idle() && start < self.unsent.end && self.unsent.start < start.wrapping_add(len)
    }

    /// Takes on the whole lines of `to`, to send in so many rounds if that is known, and gives back its two ragged ends.
    pub(super) fn start(&mut self, stage: *const u8, to: Runs, rounds: usize) -> [Burst; 2] {
        assert!(self.is_idle() && self.takes(&to));
        let head = to.start.addr().wrapping_neg() % LINE;
        let len = (to.len - head) / LINE * LINE;
        let (from, lines) =
            (stage.wrapping_add(head), Runs { start: to.start.wrapping_add(head), len, ..to });
        self.unsent = from..from.wrapping_add(len * to.count);
        let bursts = len.div_ceil(DRAIN_BYTES) * to.count;
        (self.cursor, self.pace) =
            (Cursor::new(lines), if rounds == 0 { DRAIN_TICKS } else { bursts.div_ceil(rounds) });
        [
            (stage, to.start, head),
            (from.wrapping_add(len), lines.start.wrapping_add(len), to.len - head - len),
        ]
    }

    /// The next whole lines, if there are any.
    #[inline(always)]
    pub(super) fn next(&mut self) -> Option<Burst> {
        if self.is_idle() {
            return None;
        }
        let (from, to) = (self.unsent.start, self.cursor.at);
        let len = DRAIN_BYTES.min(self.cursor.end.addr() - to.addr());
        self.unsent.start = from.wrapping_add(len);
        self.cursor.at = to.wrapping_add(len);
        if self.cursor.at == self.cursor.end && !self.cursor.next_run() {
            self.pace = 0;
        }
        Some((from, to, len))
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::{without_provenance, without_provenance_mut};

    use super::*;

    fn bursts(start: usize, len: usize, count: usize, stride: usize) -> Vec<(usize, usize, usize)> {
        let (mut drain, stage) = (Drain::new(), without_provenance(9000));
        let ends = drain.start(stage, Runs { start: without_provenance_mut(start), len, count, stride }, 0);
        assert!(drain.holds(stage, len) && !drain.holds(stage.wrapping_add(len * count), 64));
        let all = ends.into_iter().filter(|end| end.2 > 0).chain(std::iter::from_fn(|| drain.next()));
        let all = Vec::from_iter(all.map(|(from, to, len)| (from.addr() - 9000, to.addr(), len)));
        assert!(drain.is_idle() && !drain.holds(stage, len));
        all
    }

    #[test]
    fn one_run_leaves_its_ragged_ends_to_ordinary_stores() {
        assert_eq!(bursts(60, 330, 1, 0), [(0, 60, 4), (324, 384, 6), (4, 64, 256), (260, 320, 64)]);
    }

    #[test]
    fn rows_are_sent_from_a_stage_without_gaps() {
        assert_eq!(bursts(64, 320, 2, 640), [(0, 64, 256), (256, 320, 64), (320, 704, 256), (576, 960, 64)]);
    }
}

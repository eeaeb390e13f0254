//! Streaming out: which bytes of a finished image to store past the caches, and when.

use super::Runs;
use super::cursor::Cursor;
use crate::arch::LINE;
use crate::tuning::DRAIN_BYTES;

/// From, to, and a length in bytes.
type Burst = (*const u8, *mut u8, usize);

#[derive(Debug)]
pub struct Drain {
    cursor: Cursor,
    /// What is left of the image.
    unsent: std::ops::Range<*const u8>,
}

impl Drain {
    pub(super) fn new() -> Self {
        Self { cursor: Cursor::idle(), unsent: std::ptr::null()..std::ptr::null() }
    }

    /// Streaming stores write whole lines. One long run can leave its ends to ordinary stores.
    pub fn takes(&self, runs: &Runs) -> bool {
        match runs.count {
            1 => runs.len >= DRAIN_BYTES,
            _ => (runs.start.addr() | runs.len | runs.stride).is_multiple_of(LINE),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.cursor.is_idle()
    }

    /// Whether any of these bytes are still to be sent.
    pub fn holds(&self, start: *const u8, len: usize) -> bool {
        !self.is_idle() && start < self.unsent.end && self.unsent.start < start.wrapping_add(len)
    }

    /// Takes on the whole lines of `to`, and gives back its two ragged ends.
    pub(super) fn start(&mut self, image: *const u8, to: Runs, work: usize) -> [Burst; 2] {
        assert!(self.is_idle() && self.takes(&to));
        let head = to.start.addr().wrapping_neg() % LINE;
        let len = (to.len - head) / LINE * LINE;
        let (from, lines) =
            (image.wrapping_add(head), Runs { start: to.start.wrapping_add(head), len, ..to });
        self.unsent = from..from.wrapping_add(len * to.count);
        self.cursor.start(lines, len.div_ceil(DRAIN_BYTES) * to.count, work);
        [
            (image, to.start, head),
            (from.wrapping_add(len), lines.start.wrapping_add(len), to.len - head - len),
        ]
    }

    /// The next whole lines, if they are due by `work`.
    #[inline(always)]
    pub(super) fn next(&mut self, work: usize) -> Option<Burst> {
        if !self.cursor.is_due(work) {
            return None;
        }
        let (from, to) = (self.unsent.start, self.cursor.at);
        let len = DRAIN_BYTES.min(self.cursor.end.addr() - to.addr());
        self.unsent.start = from.wrapping_add(len);
        if !self.cursor.step(len) {
            self.cursor.stop();
        }
        Some((from, to, len))
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::{without_provenance, without_provenance_mut};

    use super::*;

    fn bursts(start: usize, len: usize, count: usize, stride: usize) -> Vec<(usize, usize, usize)> {
        let (mut drain, image) = (Drain::new(), without_provenance(9000));
        let ends = drain.start(image, Runs { start: without_provenance_mut(start), len, count, stride }, 0);
        assert!(drain.holds(image, len) && !drain.holds(image.wrapping_add(len * count), 64));
        let all = ends.into_iter().filter(|end| end.2 > 0).chain(std::iter::from_fn(|| drain.next(1 << 20)));
        let all = Vec::from_iter(all.map(|(from, to, len)| (from.addr() - 9000, to.addr(), len)));
        assert!(drain.is_idle() && !drain.holds(image, len));
        all
    }

    #[test]
    fn one_run_leaves_its_ragged_ends_to_ordinary_stores() {
        assert_eq!(bursts(60, 330, 1, 0), [(0, 60, 4), (324, 384, 6), (4, 64, 256), (260, 320, 64)]);
    }

    #[test]
    fn rows_are_sent_from_an_image_without_gaps() {
        assert_eq!(bursts(64, 320, 2, 640), [(0, 64, 256), (256, 320, 64), (320, 704, 256), (576, 960, 64)]);
    }
}

//! Fetching ahead: which lines to ask for, and when.

use super::Runs;
use super::cursor::Cursor;
use crate::arch::LINE;
use crate::tuning::{FETCH_RUNS, FETCH_STRANDS};

#[derive(Debug)]
pub struct Fetch {
    /// In the first strand.
    cursor: Cursor,
    /// From each strand of the cursor's runs to the next.
    spacing: usize,
    /// The first `waiting` are still to be fetched, last first, each with its spacing.
    queue: [(Runs, usize); FETCH_RUNS],
    waiting: usize,
}

impl Fetch {
    pub(super) fn new() -> Self {
        Self { cursor: Cursor::idle(), spacing: 0, queue: [(Runs::NONE, 0); FETCH_RUNS], waiting: 0 }
    }

    /// Gives up on what has not been fetched yet.
    pub fn stop(&mut self) {
        self.cursor.stop();
        self.waiting = 0;
    }

    /// Adds to what the next start will fetch.
    pub fn want(&mut self, runs: Runs) {
        let (len, count) = (runs.len.div_ceil(FETCH_STRANDS), runs.count.div_ceil(FETCH_STRANDS));
        let strand = match runs.count {
            1 => (Runs { len, ..runs }, len),
            _ => (Runs { count, ..runs }, count * runs.stride),
        };
        if let Some(entry) = self.queue.get_mut(self.waiting) {
            (*entry, self.waiting) = (strand, self.waiting + 1);
        }
    }

    pub(super) fn start(&mut self, work: usize) {
        let wanted = &mut self.queue[..self.waiting];
        wanted.reverse();
        let steps = wanted.iter().map(|(runs, _)| runs.len.div_ceil(LINE) * runs.count).sum();
        if let Some(&(first, spacing)) = wanted.last() {
            (self.waiting, self.spacing) = (self.waiting - 1, spacing);
            self.cursor.start(first, steps, work);
        }
    }

    /// The next line of each strand, if it is due by `work`.
    #[inline(always)]
    pub(super) fn next(&mut self, work: usize) -> Option<[*const u8; FETCH_STRANDS]> {
        if !self.cursor.is_due(work) {
            return None;
        }
        let lines =
            std::array::from_fn(|strand| self.cursor.at.wrapping_add(strand * self.spacing).cast_const());
        if !self.cursor.step(LINE) {
            match self.waiting.checked_sub(1) {
                Some(next) => {
                    let (runs, spacing) = self.queue[next % FETCH_RUNS];
                    self.cursor.enter(runs);
                    (self.waiting, self.spacing) = (next, spacing);
                }
                None => self.cursor.stop(),
            }
        }
        Some(lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In lines.
    fn runs(start: usize, len: usize, count: usize, stride: usize) -> Runs {
        Runs {
            start: std::ptr::without_provenance_mut(start * LINE),
            len: len * LINE,
            count,
            stride: stride * LINE,
        }
    }

    fn lines(fetch: &mut Fetch, work: usize) -> Vec<usize> {
        std::iter::from_fn(|| fetch.next(work)).flatten().map(|line| line.addr() / LINE).collect()
    }

    #[test]
    fn asks_for_each_line_once_in_strands() {
        let mut fetch = Fetch::new();
        fetch.want(runs(100, 6, 1, 0));
        fetch.want(runs(200, 2, 3, 10));
        fetch.start(0);
        assert_eq!(lines(&mut fetch, 1 << 20), [100, 102, 104, 101, 103, 105, 200, 210, 220, 201, 211, 221]);
    }

    #[test]
    fn spreads_over_as_much_work_as_the_last_task_took_until_it_is_stopped() {
        let mut fetch = Fetch::new();
        fetch.want(runs(0, 30, 1, 0));
        fetch.start(1000);
        assert_eq!([1000, 1499, 1899].map(|work| lines(&mut fetch, work).len()), [3, 12, 12]);
        fetch.stop();
        assert_eq!(lines(&mut fetch, 1 << 20), []);
    }
}

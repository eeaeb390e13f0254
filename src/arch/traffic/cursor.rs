//! A position in some runs, and when to move on from it.

use super::Runs;

const IDLE: usize = usize::MAX;

#[derive(Debug)]
pub struct Cursor {
    pub at: *mut u8,
    /// The end of the current run.
    pub end: *mut u8,
    /// Its count includes the current run.
    runs: Runs,
    /// The work done when the next step is due.
    due: usize,
    interval: usize,
    /// The work done when it was last started.
    started: usize,
}

impl Cursor {
    pub const fn idle() -> Self {
        let nowhere = Runs::NONE.start;
        Self { at: nowhere, end: nowhere, runs: Runs::NONE, due: IDLE, interval: 0, started: 0 }
    }

    /// Spreads `steps` over as much work as there was since the last start: tasks resemble their neighbours.
    pub fn start(&mut self, runs: Runs, steps: usize, work: usize) {
        const FIRST_INTERVAL: usize = 256;
        let period = work - std::mem::replace(&mut self.started, work);
        self.interval = if period == 0 { FIRST_INTERVAL } else { period / steps.max(1) };
        self.due = work;
        self.enter(runs);
    }

    #[inline(always)]
    pub fn enter(&mut self, runs: Runs) {
        (self.runs, self.at, self.end) = (runs, runs.start, runs.start.wrapping_add(runs.len));
    }

    #[inline(always)]
    pub fn stop(&mut self) {
        self.due = IDLE;
    }

    pub fn is_idle(&self) -> bool {
        self.due == IDLE
    }

    #[inline(always)]
    pub fn is_due(&self, work: usize) -> bool {
        self.due <= work
    }

    /// Moves on by `bytes`, or to the next run. Gives whether any of the runs is left.
    #[inline(always)]
    pub fn step(&mut self, bytes: usize) -> bool {
        self.at = self.at.wrapping_add(bytes);
        self.due += self.interval;
        if self.at < self.end {
            return true;
        }
        self.runs.count -= 1;
        self.end = self.end.wrapping_add(self.runs.stride);
        self.at = self.end.wrapping_sub(self.runs.len);
        self.runs.count > 0
    }
}

//! A position in some runs.

use super::Runs;

#[derive(Debug)]
pub struct Cursor {
    pub at: *mut u8,
    /// The end of the current run.
    pub end: *mut u8,
    /// Its count includes the current run.
    runs: Runs,
}

impl Cursor {
    #[inline(always)]
    pub fn new(runs: Runs) -> Self {
        Self { at: runs.start, end: runs.start.wrapping_add(runs.len), runs }
    }

    pub fn len(&self) -> usize {
        self.runs.len
    }

    /// Goes to the start of the next run, and gives whether there is one.
    #[inline(always)]
    pub fn next_run(&mut self) -> bool {
        self.runs.count -= 1;
        self.end = self.end.wrapping_add(self.runs.stride);
        self.at = self.end.wrapping_sub(self.runs.len);
        self.runs.count > 0
    }
}

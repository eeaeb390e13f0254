//! Fetching ahead: which lines to ask for, and when.

use super::Runs;
use super::cursor::Cursor;
use crate::arch::LINE;
use crate::arch::hint::{opaque, opaque_address};
use crate::tuning::{FETCH_RUNS, FETCH_STRANDS};

#[derive(Debug)]
pub struct Fetch {
    strands: Strands,
    /// In the first strand.
    cursor: Cursor,
    /// How often each line should be asked for.
    tries: usize,
    /// The first `waiting` are still to be fetched, last first, each with its spacing.
    queue: [(Runs, usize); FETCH_RUNS],
    waiting: usize,
}

/// What to ask for next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Strands {
    at: *mut u8,
    spacing: usize,
    /// At most a line. A shorter one asks for each line several times.
    step: usize,
    /// The turns on each beat; 0 when idle. A constant count is a branch that the CPU predicts.
    pub pace: usize,
}

impl Strands {
    /// Asks for every strand, and steps on.
    #[inline(always)]
    pub fn turn(&mut self, mut ask: impl FnMut(*const u8)) {
        (0..FETCH_STRANDS).for_each(|strand| ask(self.at.wrapping_add(strand * self.spacing)));
        self.at = opaque_address(self.at.wrapping_add(self.step));
    }
}

impl Fetch {
    pub(super) fn new(tries: usize) -> Self {
        let (strands, cursor) =
            (Strands { at: Runs::NONE.start, spacing: 0, step: 0, pace: 0 }, Cursor::new(Runs::NONE));
        Self { strands, cursor, tries, queue: [(Runs::NONE, 0); FETCH_RUNS], waiting: 0 }
    }

    /// Gives up on what has not been fetched yet.
    pub fn stop(&mut self) {
        (self.strands.pace, self.waiting) = (0, 0);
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

    /// Spreads what is wanted over so many beats or, given none, over about as many as it takes to move it.
    pub(super) fn start(&mut self, beats: usize, most_turns: usize) {
        let wanted @ [_, ..] = &mut self.queue[..self.waiting] else { return };
        wanted.reverse();
        let bytes: usize = wanted.iter().map(|(runs, _)| runs.len * runs.count).sum();
        let steps = if beats == 0 { bytes.div_ceil(LINE * 9 / 10).max(1) } else { beats };
        // Every line is asked for, and as nearly `tries` times as whole turns, up to `most_turns`, allow.
        let pace = bytes
            .div_ceil(LINE * steps)
            .max(((bytes * self.tries / LINE + steps / 2) / steps).min(most_turns));
        (self.strands.pace, self.strands.step) = (pace, bytes.div_ceil((pace * steps).max(1)));
        self.next_runs();
    }

    /// Asks for what is due on so many beats.
    #[inline(always)]
    pub(super) fn beat(&mut self, beats: usize, mut ask: impl FnMut(*const u8)) {
        let mut turns = beats * self.strands.pace;
        while turns > 0 {
            self.strands.turn(&mut ask);
            turns = opaque(turns) - 1;
            if self.strands.at >= self.cursor.end && !self.next_run() {
                break;
            }
        }
    }

    /// Leaves so many beats to the caller, if they end within the current run or just after it.
    #[inline(always)]
    pub(super) fn take(&mut self, beats: usize) -> Option<Strands> {
        let strands = self.strands;
        let distance = beats.saturating_mul(strands.pace * strands.step);
        if distance > 0 {
            // A step is rounded up, so the last of a run goes a little too far.
            if distance > self.cursor.end.addr() - strands.at.addr() + self.cursor.len() / 16 {
                return None;
            }
            self.strands.at = strands.at.wrapping_add(distance);
            if self.strands.at >= self.cursor.end {
                self.next_run();
            }
        }
        Some(strands)
    }

    /// Gives whether there is one.
    #[inline(always)]
    fn next_run(&mut self) -> bool {
        // Carrying over what the last turn went too far keeps the pace, and skips no line.
        let beyond = (self.strands.at.addr() - self.cursor.end.addr()).min(LINE.min(self.cursor.len()) - 1);
        if self.cursor.next_run() {
            self.strands.at = self.cursor.at.wrapping_add(beyond)
        } else {
            self.next_runs()
        }
        self.strands.pace > 0
    }

    #[cold]
    #[inline(never)]
    fn next_runs(&mut self) {
        let Some(next) = self.waiting.checked_sub(1) else { return self.stop() };
        let (runs, spacing) = self.queue[next];
        (self.cursor, self.waiting) = (Cursor::new(runs), next);
        (self.strands.at, self.strands.spacing) = (runs.start, spacing);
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

    fn lines(fetch: &mut Fetch, beats: usize) -> Vec<usize> {
        let mut lines = Vec::new();
        fetch.beat(beats, |address| lines.push(address.addr() / LINE));
        lines
    }

    #[test]
    fn beats_that_are_taken_ask_for_the_same_lines_but_never_cross_to_another_run() {
        let [mut taken, mut beaten] = [(); 2].map(|()| {
            let mut fetch = Fetch::new(1);
            fetch.want(runs(0, 25, 1, 0));
            fetch.want(runs(100, 25, 1, 0));
            fetch.start(10, 3);
            fetch
        });
        assert!(taken.take(6).is_none());
        for beats in [2, 3, 5] {
            let (mut strands, mut asked) = (taken.take(beats).unwrap(), Vec::new());
            (0..beats * strands.pace).for_each(|_| strands.turn(|address| asked.push(address.addr() / LINE)));
            assert_eq!(asked, lines(&mut beaten, beats));
        }
        assert_eq!(taken.take(1).unwrap().pace, 0);
    }

    #[test]
    fn asks_for_each_line_in_strands_as_often_as_it_tries() {
        for tries in [1, 2] {
            let mut fetch = Fetch::new(tries);
            fetch.want(runs(100, 10, 1, 0));
            fetch.want(runs(200, 2, 5, 10));
            fetch.start(4, 3);
            let steps = [(100, 2), (101, 2), (200, 10), (201, 10)];
            let strands = |(first, apart): (usize, usize)| {
                [0, 1, 2, 3, 4].map(|strand| first + strand * apart).repeat(tries)
            };
            assert_eq!(lines(&mut fetch, 99), steps.map(strands).concat());
        }
    }

    #[test]
    fn misses_no_line_at_any_pace_and_ends_with_the_beats() {
        for (beats, tries) in (1..200).flat_map(|beats| [1, 2, 3].map(|tries| (beats, tries))) {
            let mut fetch = Fetch::new(tries);
            fetch.want(runs(0, 515, 1, 0));
            fetch.start(beats, 3);
            let mut asked = lines(&mut fetch, beats * 3 / 4);
            assert!(!asked.contains(&514), "it ran ahead over {beats} beats");
            asked.extend(lines(&mut fetch, beats - beats * 3 / 4));
            assert!(
                (0..515).all(|line| asked.contains(&line)) && lines(&mut fetch, 1).is_empty(),
                "{beats} beats"
            );
        }
    }

    #[test]
    fn stopping_drops_what_is_left() {
        let mut fetch = Fetch::new(1);
        fetch.want(runs(0, 25, 1, 0));
        fetch.start(5, 3);
        assert_eq!(lines(&mut fetch, 1), [0, 5, 10, 15, 20]);
        fetch.stop();
        assert_eq!(lines(&mut fetch, 99), []);
    }
}

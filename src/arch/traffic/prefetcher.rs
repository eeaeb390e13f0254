//! Prefetching: which lines to ask for, and when.
//!
//! ```text
//! for each run that is wanted:
//!     cut it into equal sections
//!     for each offset in a section, a step apart (a round):
//!         ask for that offset in every section
//! ```
//!
//! Each tick does the same number of rounds. The step is at most a line, and is chosen so that the last round falls on
//! the last tick. A CPU that prefers one stream is asked for as many places in a row, each a step after the last.

use super::Runs;
use super::cursor::Cursor;
use crate::arch::LINE;
use crate::arch::hint::{opaque, opaque_address};
use crate::tuning::{PREFETCH_RUNS, PREFETCH_SECTIONS, Prefetching};

#[derive(Debug)]
pub struct Prefetcher {
    sections: Sections,
    /// In the first section.
    cursor: Cursor,
    /// That of a round through sections.
    step: usize,
    /// The first `waiting` are still to be prefetched, last first.
    queue: [Runs; PREFETCH_RUNS],
    is_in_order: bool,
    waiting: usize,
}

/// What to ask for next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sections {
    at: *mut u8,
    spacing: usize,
    /// At most a line, or in order a line for each section. A shorter one asks for each line several times.
    step: usize,
    /// The rounds on each tick; 0 when idle. A constant count is a branch that the CPU predicts.
    pub pace: usize,
}

impl Sections {
    /// Asks for every section, and steps on.
    #[inline(always)]
    pub fn round(&mut self, mut ask: impl FnMut(*const u8)) {
        (0..PREFETCH_SECTIONS).for_each(|section| ask(self.at.wrapping_add(section * self.spacing)));
        self.at = opaque_address(self.at.wrapping_add(self.step));
    }
}

impl Prefetcher {
    pub(super) fn new() -> Self {
        let (sections, cursor) =
            (Sections { at: Runs::NONE.start, spacing: 0, step: 0, pace: 0 }, Cursor::new(Runs::NONE));
        Self { sections, cursor, step: 0, queue: [Runs::NONE; PREFETCH_RUNS], is_in_order: false, waiting: 0 }
    }

    /// Gives up on what has not been prefetched yet.
    pub fn stop(&mut self) {
        (self.sections.pace, self.waiting) = (0, 0);
    }

    /// Adds to what the next start will prefetch.
    pub fn want(&mut self, runs: Runs) {
        if let Some(entry) = self.queue.get_mut(self.waiting) {
            (*entry, self.waiting) = (runs, self.waiting + 1);
        }
    }

    /// Spreads what is wanted over so many ticks or, given none, over about as many as it takes to move it.
    pub(super) fn start(
        &mut self,
        ticks: usize,
        Prefetching { tries, most_rounds, is_in_order }: Prefetching,
    ) {
        let wanted @ [_, ..] = &mut self.queue[..self.waiting] else { return };
        wanted.reverse();
        let bytes: usize =
            wanted.iter().map(|&runs| first_section(runs).0).map(|runs| runs.len * runs.count).sum();
        let steps = if ticks == 0 { bytes.div_ceil(LINE * 9 / 10).max(1) } else { ticks };
        // Every line is asked for, and as nearly `tries` times as whole rounds, up to `most_rounds`, allow.
        let pace =
            bytes.div_ceil(LINE * steps).max(((bytes * tries / LINE + steps / 2) / steps).min(most_rounds));
        self.is_in_order = is_in_order;
        (self.sections.pace, self.step) = (pace, bytes.div_ceil((pace * steps).max(1)));
        self.next_runs();
    }

    /// Asks for what is due on so many ticks.
    #[inline(always)]
    pub(super) fn tick(&mut self, ticks: usize, mut ask: impl FnMut(*const u8)) {
        let mut rounds = ticks * self.sections.pace;
        while rounds > 0 {
            self.sections.round(&mut ask);
            rounds = opaque(rounds) - 1;
            if self.sections.at >= self.cursor.end && !self.next_run() {
                break;
            }
        }
    }

    /// Leaves so many ticks to the caller, if they end within the current run or just after it.
    #[inline(always)]
    pub(super) fn take(&mut self, ticks: usize) -> Option<Sections> {
        let sections = self.sections;
        let distance = ticks.saturating_mul(sections.pace * sections.step);
        if distance > 0 {
            // A step is rounded up, so the last of a run goes a little too far.
            if distance > self.cursor.end.addr() - sections.at.addr() + self.cursor.len() / 16 {
                return None;
            }
            self.sections.at = sections.at.wrapping_add(distance);
            if self.sections.at >= self.cursor.end {
                self.next_run();
            }
        }
        Some(sections)
    }

    /// Gives whether there is one.
    #[inline(always)]
    fn next_run(&mut self) -> bool {
        // Carrying over what the last round went too far keeps the pace, and skips no line.
        let beyond = (self.sections.at.addr() - self.cursor.end.addr()).min(LINE.min(self.cursor.len()) - 1);
        if self.cursor.next_run() {
            self.sections.at = self.cursor.at.wrapping_add(beyond)
        } else {
            self.next_runs()
        }
        self.sections.pace > 0
    }

    #[cold]
    #[inline(never)]
    fn next_runs(&mut self) {
        let Some(next) = self.waiting.checked_sub(1) else { return self.stop() };
        let (runs, spacing, step) = match self.queue[next] {
            runs @ Runs { count: 1, .. } if self.is_in_order => {
                (runs, self.step, PREFETCH_SECTIONS * self.step)
            }
            runs => {
                let (section, spacing) = first_section(runs);
                (section, spacing, self.step)
            }
        };
        (self.cursor, self.waiting) = (Cursor::new(runs), next);
        self.sections = Sections { at: runs.start, spacing, step, ..self.sections };
    }
}

/// And the distance to the next.
#[inline]
fn first_section(runs: Runs) -> (Runs, usize) {
    let (len, count) = (runs.len.div_ceil(PREFETCH_SECTIONS), runs.count.div_ceil(PREFETCH_SECTIONS));
    match runs.count {
        1 => (Runs { len, ..runs }, len),
        _ => (Runs { count, ..runs }, count * runs.stride),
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

    fn in_sections(tries: usize) -> Prefetching {
        Prefetching { tries, most_rounds: 3, is_in_order: false }
    }

    fn lines(prefetcher: &mut Prefetcher, ticks: usize) -> Vec<usize> {
        let mut lines = Vec::new();
        prefetcher.tick(ticks, |address| lines.push(address.addr() / LINE));
        lines
    }

    #[test]
    fn ticks_that_are_taken_ask_for_the_same_lines_but_never_cross_to_another_run() {
        let [mut taken, mut ticked] = [(); 2].map(|()| {
            let mut prefetcher = Prefetcher::new();
            prefetcher.want(runs(0, 25, 1, 0));
            prefetcher.want(runs(100, 25, 1, 0));
            prefetcher.start(10, in_sections(1));
            prefetcher
        });
        assert!(taken.take(6).is_none());
        for ticks in [2, 3, 5] {
            let (mut sections, mut asked) = (taken.take(ticks).unwrap(), Vec::new());
            (0..ticks * sections.pace)
                .for_each(|_| sections.round(|address| asked.push(address.addr() / LINE)));
            assert_eq!(asked, lines(&mut ticked, ticks));
        }
        assert_eq!(taken.take(1).unwrap().pace, 0);
    }

    #[test]
    fn asks_for_each_line_in_sections_as_often_as_it_tries() {
        for tries in [1, 2] {
            let mut prefetcher = Prefetcher::new();
            prefetcher.want(runs(100, 10, 1, 0));
            prefetcher.want(runs(200, 2, 5, 10));
            prefetcher.start(4, in_sections(tries));
            let steps = [(100, 2), (101, 2), (200, 10), (201, 10)];
            let sections = |(first, apart): (usize, usize)| {
                [0, 1, 2, 3, 4].map(|section| first + section * apart).repeat(tries)
            };
            assert_eq!(lines(&mut prefetcher, 99), steps.map(sections).concat());
        }
    }

    #[test]
    fn misses_no_line_at_any_pace_and_ends_with_the_ticks() {
        let ways = [(1, false), (2, false), (3, false), (1, true), (9, true)];
        for (ticks, (tries, is_in_order)) in (1..200).flat_map(|ticks| ways.map(|way| (ticks, way))) {
            let mut prefetcher = Prefetcher::new();
            prefetcher.want(runs(0, 515, 1, 0));
            prefetcher.start(ticks, Prefetching { is_in_order, ..in_sections(tries) });
            let mut asked = lines(&mut prefetcher, ticks * 3 / 4);
            assert!(!asked.contains(&514), "it ran ahead over {ticks} ticks");
            asked.extend(lines(&mut prefetcher, ticks - ticks * 3 / 4));
            assert!(
                (0..515).all(|line| asked.contains(&line)) && lines(&mut prefetcher, 1).is_empty(),
                "{ticks} ticks"
            );
        }
    }

    #[test]
    fn stopping_drops_what_is_left() {
        let mut prefetcher = Prefetcher::new();
        prefetcher.want(runs(0, 25, 1, 0));
        prefetcher.start(5, in_sections(1));
        assert_eq!(lines(&mut prefetcher, 1), [0, 5, 10, 15, 20]);
        prefetcher.stop();
        assert_eq!(lines(&mut prefetcher, 99), []);
    }
}

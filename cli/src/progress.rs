//! A line on the terminal that says what is running.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};

/// Shown until it is dropped, and only if standard error is a terminal. A terminal that has gone is ignored.
#[derive(Debug)]
pub struct Progress(());

impl Progress {
    pub fn show(done: usize, total: usize, what: impl Display) -> Option<Self> {
        stderr().is_terminal().then(|| {
            let _ = write!(stderr(), "[{}/{total}] {what}", done + 1);
            Self(())
        })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let _ = write!(stderr(), "\r\x1b[K");
    }
}

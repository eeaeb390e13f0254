//! Keeping memory busy while the kernels shuffle.
//!
//! One core can have only so many cache lines in flight, so any time without requests is lost for good. Reads and
//! writes of other tiles are therefore woven into every kernel's loop:
//!
//! ```text
//! for each batch of tiles:
//!     start prefetching the next batch, if the engine wants that
//!     for each small, even amount of this batch's work (a tick):
//!         do that work
//!         prefetch the next few lines
//!         stream out the next few lines of the last result, if it waits in scratch
//! ```
//!
//! The rest is optimisation:
//!
//! - Batches resemble their neighbours, so "few" is chosen to finish in as many ticks as the last one took.
//! - Each run of memory is prefetched as several sections side by side, which the hardware then follows by itself.
//! - A kernel that will only prefetch on through one run gets a copy of the position, which stays in registers.

mod cursor;
mod drain;
mod prefetcher;

use super::generic::Vector;
use super::hint::{opaque, prefetch};
use super::{LINE, Runs, Sender};
use crate::tuning::{BATCH_BYTES, DRAIN_BYTES, DRAIN_TICKS, PREFETCH_SECTIONS, Prefetching};
use drain::Drain;
use prefetcher::{Prefetcher, Sections};

/// One thread's background reads and writes.
#[derive(Debug)]
pub struct Traffic {
    pub prefetcher: Prefetcher,
    pub drain: Drain,
    /// Whether there have been streaming stores since the last fence.
    pub streamed: bool,
    /// The kernel that sends what is being drained.
    sender: Option<Sender>,
    /// The ticks so far, and their count when the drain is next due.
    ticks: usize,
    drain_due: usize,
    /// The same when prefetching and draining last started.
    started: [usize; 2],
}

/// What a kernel's loop tells of its progress.
pub(super) trait Pacer {
    /// Notes so many ticks of work, and issues the traffic that is due.
    fn tick(&mut self, ticks: usize);
}

impl Traffic {
    pub fn new() -> Self {
        Self {
            prefetcher: Prefetcher::new(),
            drain: Drain::new(),
            streamed: false,
            sender: None,
            ticks: 0,
            drain_due: usize::MAX,
            started: [0; 2],
        }
    }

    /// Starts on what the prefetcher wants.
    pub fn start_prefetching(&mut self, how: Prefetching) {
        self.prefetcher.start(self.ticks - std::mem::replace(&mut self.started[0], self.ticks), how);
    }

    /// Asks at once for what has been started on, up to about a batch's source and destination.
    pub fn prefetch_now(&mut self) {
        self.prefetcher.tick(2 * BATCH_BYTES / (LINE * PREFETCH_SECTIONS), prefetch);
    }

    /// Starts streaming `stage`, which holds the runs without their gaps, to `to`.
    ///
    /// # Safety
    ///
    /// The CPU must have the features of `sender`. `stage` must be readable and `to` writable, and both must stay so,
    /// and untouched, until the drain has ended.
    pub unsafe fn start_draining(&mut self, sender: Sender, stage: *const u8, to: Runs) {
        let rounds = (self.ticks - std::mem::replace(&mut self.started[1], self.ticks)) / DRAIN_TICKS;
        for (from, to, len) in self.drain.start(stage, to, rounds).into_iter().filter(|end| end.2 > 0) {
            // SAFETY: each ragged end is within the stage and the runs.
            unsafe { to.copy_from_nonoverlapping(from, len) };
        }
        (self.sender, self.drain_due, self.streamed) = (Some(sender), self.ticks, true);
    }

    /// Streams out up to so many bursts of what is being drained.
    #[inline(always)]
    pub fn send(&mut self, bursts: usize) {
        if let Some(sender) = self.sender.filter(|_| !self.drain.is_idle()) {
            // SAFETY: the caller of `start_draining` vouched for it.
            unsafe { sender(self, bursts) }
        }
    }

    /// The body of a [`Sender`].
    ///
    /// # Safety
    ///
    /// The CPU must have `V`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 streams"))]
    pub(super) unsafe fn send_with<V: Vector>(&mut self, bursts: usize) {
        for _ in 0..bursts {
            let Some((from, to, len)) = self.drain.next() else { break };
            let stream = |len: usize| {
                for at in (0..len / V::BYTES).map(|vector| vector * V::BYTES) {
                    // SAFETY: the caller of `start_draining` vouched for these bytes, which are whole lines.
                    unsafe { V::load(from.add(at)).stream(to.add(at)) }
                }
            };
            // A length that the compiler knows needs no loop.
            if len == DRAIN_BYTES { stream(DRAIN_BYTES) } else { stream(len) }
        }
        self.drain_due = if self.drain.is_idle() { usize::MAX } else { self.drain_due + DRAIN_TICKS };
    }

    /// Orders the streamed stores before all later ones, as other threads expect.
    pub fn fence(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if std::mem::take(&mut self.streamed) {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }

    /// The pacer for exactly so many ticks, if all that they do is prefetch on through one run. That is the usual case,
    /// and needs no checks.
    #[inline(always)]
    pub(super) fn steady(&mut self, ticks: usize) -> Option<impl Pacer + use<>> {
        if !self.drain.is_idle() {
            return None;
        }
        let steady = self.prefetcher.take(ticks)?;
        self.ticks += ticks;
        Some(steady)
    }

    #[cold]
    #[inline(never)]
    fn send_due(&mut self) {
        while self.drain_due <= self.ticks {
            self.send(self.drain.pace());
        }
    }
}

impl Pacer for &mut Traffic {
    #[inline(always)]
    fn tick(&mut self, ticks: usize) {
        self.prefetcher.tick(ticks, prefetch);
        self.ticks += ticks;
        if self.ticks >= self.drain_due {
            self.send_due();
        }
    }
}

impl Pacer for Sections {
    #[inline(always)]
    fn tick(&mut self, ticks: usize) {
        let mut left = self.pace;
        while left > 0 {
            (0..ticks).for_each(|_| self.round(prefetch));
            left = opaque(left) - 1;
        }
    }
}

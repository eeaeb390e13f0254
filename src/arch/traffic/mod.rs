//! Keeping memory busy while the kernels shuffle.
//!
//! One core can have only so many cache lines in flight, so any time without requests is lost for good. Every
//! kernel therefore counts its work in *beats*, each about as long as another, and on the beat the next task's memory
//! is fetched and the last result is drained. Both are spread over as many beats as there were since they last
//! started, since tasks resemble their neighbours.

mod cursor;
mod drain;
mod fetch;

use super::generic::Vector;
use super::hint::{opaque, prefetch, prefetch_tries};
use super::{Runs, Sender};
use crate::tuning::{DRAIN_BEATS, DRAIN_BYTES};
use drain::Drain;
use fetch::{Fetch, Strands};

/// One thread's background reads and writes.
#[derive(Debug)]
pub struct Traffic {
    pub fetch: Fetch,
    pub drain: Drain,
    /// Whether there have been streaming stores since the last fence.
    pub streamed: bool,
    /// The kernel that sends what is being drained.
    sender: Option<Sender>,
    /// The beats so far, and their count when the drain is next due.
    beats: usize,
    drain_due: usize,
    /// The same when fetching and draining last started.
    started: [usize; 2],
}

/// The traffic, as a kernel's loop sees it.
pub(super) trait Pulse {
    /// Notes so many beats of work, and issues the traffic that is due.
    fn beat(&mut self, beats: usize);
}

impl Traffic {
    pub fn new() -> Self {
        let (fetch, drain) = (Fetch::new(prefetch_tries()), Drain::new());
        Self { fetch, drain, streamed: false, sender: None, beats: 0, drain_due: usize::MAX, started: [0; 2] }
    }

    /// Starts on what [`fetch`](Self::fetch) wants, asking again only up to so many turns a beat.
    pub fn start_fetching(&mut self, most_turns: usize) {
        self.fetch.start(self.beats - std::mem::replace(&mut self.started[0], self.beats), most_turns);
    }

    /// Starts streaming `image`, which holds the runs without their gaps, to `to`.
    ///
    /// # Safety
    ///
    /// The CPU must have the features of `sender`. `image` must be readable and `to` writable, and both must stay so,
    /// and untouched, until the drain has ended.
    pub unsafe fn start_draining(&mut self, sender: Sender, image: *const u8, to: Runs) {
        let turns = (self.beats - std::mem::replace(&mut self.started[1], self.beats)) / DRAIN_BEATS;
        for (from, to, len) in self.drain.start(image, to, turns).into_iter().filter(|end| end.2 > 0) {
            // SAFETY: each ragged end is within the image and the runs.
            unsafe { to.copy_from_nonoverlapping(from, len) };
        }
        (self.sender, self.drain_due, self.streamed) = (Some(sender), self.beats, true);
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
        self.drain_due = if self.drain.is_idle() { usize::MAX } else { self.drain_due + DRAIN_BEATS };
    }

    /// Orders the streamed stores before all later ones, as other threads expect.
    pub fn fence(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if std::mem::take(&mut self.streamed) {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }

    /// The pulse for exactly so many beats, if all that they do is fetch on through one run. That is the usual case,
    /// and needs no checks.
    #[inline(always)]
    pub(super) fn steady(&mut self, beats: usize) -> Option<impl Pulse + use<>> {
        if !self.drain.is_idle() {
            return None;
        }
        let steady = self.fetch.take(beats)?;
        self.beats += beats;
        Some(steady)
    }

    #[cold]
    #[inline(never)]
    fn send_due(&mut self) {
        while self.drain_due <= self.beats {
            self.send(self.drain.pace());
        }
    }
}

impl Pulse for &mut Traffic {
    #[inline(always)]
    fn beat(&mut self, beats: usize) {
        self.fetch.beat(beats, prefetch);
        self.beats += beats;
        if self.beats >= self.drain_due {
            self.send_due();
        }
    }
}

impl Pulse for Strands {
    #[inline(always)]
    fn beat(&mut self, beats: usize) {
        let mut left = self.pace;
        while left > 0 {
            (0..beats).for_each(|_| self.turn(prefetch));
            left = opaque(left) - 1;
        }
    }
}

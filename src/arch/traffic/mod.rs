//! Keeping memory busy while the kernels shuffle.
//!
//! One core can have only so many cache lines in flight, so any time without requests is lost for good. Every
//! kernel therefore reports its work here, and in step with it the next task's memory is fetched and the last
//! result is drained.

mod cursor;
mod drain;
mod fetch;

use super::Runs;
use super::generic::Vector;
use super::hint::{drops_prefetches, prefetch};
use crate::tuning::{DRAIN_BYTES, FETCH_TRIES, REPORT_BYTES};
use drain::Drain;
use fetch::Fetch;

/// One thread's background reads and writes.
#[derive(Debug)]
pub struct Traffic {
    /// The bytes that kernels have reported.
    work: usize,
    pub fetch: Fetch,
    /// Whether each prefetch is repeated.
    insists: bool,
    pub drain: Drain,
    /// Whether there have been streaming stores since the last fence.
    pub streamed: bool,
}

impl Traffic {
    pub fn new() -> Self {
        Self {
            work: 0,
            fetch: Fetch::new(),
            insists: drops_prefetches(),
            drain: Drain::new(),
            streamed: false,
        }
    }

    /// Starts on what [`fetch`](Self::fetch) wants.
    pub fn start_fetching(&mut self) {
        self.fetch.start(self.work);
    }

    /// Starts streaming `image`, which holds the runs without their gaps, to `to`.
    ///
    /// # Safety
    ///
    /// `image` must be readable and `to` writable. Both must stay so, and untouched, until the drain has ended.
    pub unsafe fn start_draining(&mut self, image: *const u8, to: Runs) {
        for (from, to, len) in self.drain.start(image, to, self.work).into_iter().filter(|end| end.2 > 0) {
            // SAFETY: each ragged end is within the image and the runs.
            unsafe { to.copy_from_nonoverlapping(from, len) };
        }
        self.streamed = true;
    }

    /// Adds `bytes` to a count that the kernel keeps in a register, and reports it once it is large enough.
    ///
    /// # Safety
    ///
    /// The CPU must have `V`.
    #[inline(always)]
    pub(super) unsafe fn count<V: Vector>(&mut self, unreported: &mut usize, bytes: usize) {
        *unreported += bytes;
        if *unreported >= REPORT_BYTES {
            // SAFETY: the CPU has `V`.
            unsafe { self.report::<V>(std::mem::take(unreported)) }
        }
    }

    /// Notes what is left of a kernel's count, for the next report.
    #[inline(always)]
    pub(super) fn carry(&mut self, unreported: usize) {
        self.work += unreported;
    }

    /// Reports `bytes` of work, and issues the traffic that is due by now.
    ///
    /// # Safety
    ///
    /// The CPU must have `V`.
    #[inline(always)]
    pub(super) unsafe fn report<V: Vector>(&mut self, bytes: usize) {
        self.work += bytes;
        while let Some(lines) = self.fetch.next(self.work) {
            lines.into_iter().for_each(prefetch);
            if self.insists {
                (1..FETCH_TRIES).for_each(|_| lines.into_iter().for_each(prefetch));
            }
        }
        // SAFETY: the CPU has `V`.
        unsafe { self.drain_until::<V>(self.work) }
    }

    /// Streams out what is due by `work`.
    ///
    /// # Safety
    ///
    /// The CPU must have `V`.
    #[inline(always)]
    pub(super) unsafe fn drain_until<V: Vector>(&mut self, work: usize) {
        while let Some((from, to, len)) = self.drain.next(work) {
            let stream = |len: usize| {
                for at in (0..len / V::BYTES).map(|vector| vector * V::BYTES) {
                    // SAFETY: the caller of `start_draining` vouched for these bytes, which are whole lines.
                    unsafe { V::load(from.add(at)).stream(to.add(at)) }
                }
            };
            // A length that the compiler knows needs no loop.
            if len == DRAIN_BYTES { stream(DRAIN_BYTES) } else { stream(len) }
        }
    }

    /// Orders the streamed stores before all later ones, as other threads expect.
    pub fn fence(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if std::mem::take(&mut self.streamed) {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}

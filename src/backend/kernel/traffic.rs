//! Keeping memory busy while the kernels shuffle.
//!
//! One core can have only so many cache lines in flight, so any time without requests is lost for good. Every
//! kernel therefore reports its progress here, and in step with it the next task's memory is prefetched and
//! the last result is streamed out.

use super::hint::{drops_prefetches, prefetch};
use super::{LINE, Vector};

/// Prefetches go to this many parts of a tile side by side, a line each at a time. The hardware follows each
/// part as a stream of its own, and so has more lines in flight than prefetch instructions alone can.
/// An odd count keeps the parts out of each other's cache sets.
const WAYS: usize = 3;

/// How often a line is asked for where the CPU [drops prefetches](drops_prefetches).
const TRIES: usize = 3;

/// The bytes that are streamed at a time.
const BURST: usize = 4 * LINE;

/// Reporting work more often costs instructions, and less often sends the traffic in bursts that stall.
const QUANTUM: usize = 1024;

/// A task with more runs than this leaves the rest to the hardware prefetcher.
const MAX_RUNS: usize = 16;

/// `count` stretches of `len` bytes, `stride` apart.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    pub start: *mut u8,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Runs {
    const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, count: 0, stride: 0 };

    pub fn single(start: *mut u8, len: usize) -> Self {
        Self { start, len, count: 1, stride: 0 }
    }

    pub fn new(start: *mut u8, len: usize, count: usize, stride: usize) -> Self {
        if stride == len { Self::single(start, len * count) } else { Self { start, len, count, stride } }
    }

    /// Streaming stores write whole lines. One long run can leave its ends to ordinary stores.
    pub fn can_stream(&self) -> bool {
        if self.count == 1 {
            self.len >= BURST
        } else {
            (self.start.addr() | self.len | self.stride).is_multiple_of(LINE)
        }
    }

    /// The first of [`WAYS`] equal parts, and the distance from each to the next.
    fn first_way(self) -> (Self, usize) {
        let (len, count) = (self.len.div_ceil(WAYS), self.count.div_ceil(WAYS));
        if self.count == 1 {
            (Self { len, ..self }, len)
        } else {
            (Self { count, ..self }, count * self.stride)
        }
    }

    /// How many steps of `bytes` it takes to cover them.
    fn steps(&self, bytes: usize) -> usize {
        self.len.div_ceil(bytes) * self.count
    }
}

/// A position in some runs, and when to move on from it.
#[derive(Debug)]
struct Cursor {
    /// The work done when the next burst is due; `IDLE` once there is none.
    due: usize,
    interval: usize,
    at: *mut u8,
    /// The end of the current run.
    end: *mut u8,
    /// Starts at the current run.
    runs: Runs,
    /// The work done when the cursor was last started.
    started: usize,
}

const IDLE: usize = usize::MAX;

impl Cursor {
    const fn idle() -> Self {
        Self {
            due: IDLE,
            interval: 0,
            at: Runs::NONE.start,
            end: Runs::NONE.start,
            runs: Runs::NONE,
            started: 0,
        }
    }

    /// Spreads `bursts` over as much work as there was since the last start: tasks resemble their neighbours.
    fn start(&mut self, runs: Runs, bursts: usize, work: usize) {
        let period = work - std::mem::replace(&mut self.started, work);
        self.interval = if period == 0 { BURST } else { period / bursts.max(1) };
        self.due = work;
        self.enter(runs);
    }

    #[inline(always)]
    fn enter(&mut self, runs: Runs) {
        (self.runs, self.at, self.end) = (runs, runs.start, runs.start.wrapping_add(runs.len));
    }

    /// Whether there was another run to go to.
    #[inline(always)]
    fn next_run(&mut self) -> bool {
        self.runs.count -= 1;
        self.at = self.end.wrapping_sub(self.runs.len).wrapping_add(self.runs.stride);
        self.end = self.end.wrapping_add(self.runs.stride);
        self.runs.count > 0
    }
}

/// One thread's background reads and writes.
#[derive(Debug)]
pub struct Traffic {
    /// The bytes that kernels have reported.
    work: usize,
    fetch: Cursor,
    /// From each way of the cursor's runs to the next.
    spacing: usize,
    /// Whether each prefetch is issued [`TRIES`] times.
    insists: bool,
    /// The first `waiting` are still to be fetched, last first, each with its spacing.
    queue: [(Runs, usize); MAX_RUNS],
    waiting: usize,
    drain: Cursor,
    /// The scratch that is still to be streamed out.
    unsent: std::ops::Range<*const u8>,
    streamed: bool,
}

impl Traffic {
    pub fn new() -> Self {
        let (fetch, drain, nothing) = (Cursor::idle(), Cursor::idle(), std::ptr::null());
        Self {
            work: 0,
            fetch,
            spacing: 0,
            insists: drops_prefetches(),
            queue: [(Runs::NONE, 0); MAX_RUNS],
            waiting: 0,
            drain,
            unsent: nothing..nothing,
            streamed: false,
        }
    }

    /// Adds to what the next [`start_fetching`](Self::start_fetching) will prefetch.
    pub fn want(&mut self, runs: Runs) {
        if let Some(entry) = self.queue.get_mut(self.waiting) {
            (*entry, self.waiting) = (runs.first_way(), self.waiting + 1);
        }
    }

    /// Gives up on what has not been prefetched yet.
    pub fn stop_fetching(&mut self) {
        (self.fetch.due, self.waiting) = (IDLE, 0);
    }

    pub fn start_fetching(&mut self) {
        let wanted = &mut self.queue[..self.waiting];
        wanted.reverse();
        let bursts = wanted.iter().map(|(runs, _)| runs.steps(LINE)).sum();
        if let Some(&(first, spacing)) = wanted.last() {
            (self.waiting, self.spacing) = (self.waiting - 1, spacing);
            self.fetch.start(first, bursts, self.work);
        }
    }

    /// Starts streaming `image`, which holds the runs without their gaps, to `to`.
    ///
    /// # Safety
    ///
    /// Nothing is being streamed, and `to.can_stream()`. Both stay valid and untouched until a flush.
    pub unsafe fn start_draining(&mut self, mut image: *const u8, mut to: Runs) {
        let head = to.start.addr().wrapping_neg() % LINE;
        let tail = (to.len - head) % LINE;
        if head + tail > 0 {
            // SAFETY: only a single run has ragged ends, and it is longer than both together.
            unsafe {
                to.start.copy_from_nonoverlapping(image, head);
                to.start.add(to.len - tail).copy_from_nonoverlapping(image.add(to.len - tail), tail);
                (image, to) = (image.add(head), Runs::single(to.start.add(head), to.len - head - tail));
            }
        }
        self.unsent = image..image.wrapping_add(to.len * to.count);
        self.drain.start(to, to.steps(BURST), self.work);
        self.streamed = true;
    }

    /// Notes that a kernel streams by itself, so that a fence follows.
    pub fn note_streaming(&mut self) {
        self.streamed = true;
    }

    pub fn is_draining(&self) -> bool {
        self.drain.due != IDLE
    }

    /// Whether any of these bytes are still to be streamed out.
    pub fn is_draining_from(&self, start: *const u8, len: usize) -> bool {
        self.is_draining() && start < self.unsent.end && self.unsent.start < start.wrapping_add(len)
    }

    /// Reports `bytes` of work, and issues the traffic that is due by now. It is `unsafe` on the kernels' terms.
    #[inline(always)]
    pub unsafe fn pace<V: Vector>(&mut self, bytes: usize) {
        self.work += bytes;
        while self.fetch.due <= self.work {
            self.fetch_burst();
        }
        while self.drain.due <= self.work {
            // SAFETY: the caller vouches for the CPU, and a drain is under way.
            unsafe { self.drain_burst::<V>() }
        }
    }

    /// Streams out the rest. It is `unsafe` on the kernels' terms.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub unsafe fn flush<V: Vector>(&mut self) {
        while self.is_draining() {
            // SAFETY: the caller vouches for the CPU, and a drain is under way.
            unsafe { self.drain_burst::<V>() }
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

    #[inline(always)]
    fn fetch_burst(&mut self) {
        let cursor = &mut self.fetch;
        let (at, spacing) = (cursor.at, self.spacing);
        let ask = || (0..WAYS).for_each(|way| prefetch(at.wrapping_add(way * spacing)));
        ask();
        if self.insists {
            (1..TRIES).for_each(|_| ask());
        }
        cursor.at = cursor.at.wrapping_add(LINE);
        cursor.due += cursor.interval;
        if cursor.at >= cursor.end && !cursor.next_run() {
            match self.waiting.checked_sub(1) {
                Some(next) => {
                    let (runs, spacing) = self.queue[next % MAX_RUNS];
                    cursor.enter(runs);
                    (self.waiting, self.spacing) = (next, spacing);
                }
                None => cursor.due = IDLE,
            }
        }
    }

    #[inline(always)]
    unsafe fn drain_burst<V: Vector>(&mut self) {
        let (cursor, from) = (&mut self.drain, self.unsent.start);
        let to = cursor.at;
        let bytes = BURST.min(cursor.end.addr() - to.addr());
        // SAFETY: `start_draining` was given these bytes, and left only whole, aligned lines.
        unsafe {
            if bytes == BURST {
                stream::<V>(from, to, BURST);
            } else {
                stream::<V>(from, to, bytes);
            }
        }
        self.unsent.start = from.wrapping_add(bytes);
        cursor.at = to.wrapping_add(bytes);
        cursor.due += cursor.interval;
        if cursor.at == cursor.end && !cursor.next_run() {
            cursor.due = IDLE;
        }
    }
}

/// Counts a kernel's work in a register, and reports it a [`QUANTUM`] at a time.
pub struct Meter<'a> {
    traffic: &'a mut Traffic,
    unreported: usize,
}

impl<'a> Meter<'a> {
    #[inline(always)]
    pub fn new(traffic: &'a mut Traffic) -> Self {
        Self { traffic, unreported: 0 }
    }

    /// It is `unsafe` on the kernels' terms.
    #[inline(always)]
    pub unsafe fn count<V: Vector>(&mut self, bytes: usize) {
        self.unreported += bytes;
        if self.unreported >= QUANTUM {
            // SAFETY: the terms are the same.
            unsafe { self.traffic.pace::<V>(std::mem::take(&mut self.unreported)) }
        }
    }
}

impl Drop for Meter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.traffic.work += self.unreported;
    }
}

#[inline(always)]
unsafe fn stream<V: Vector>(from: *const u8, to: *mut u8, bytes: usize) {
    for vector in 0..bytes / V::BYTES {
        // SAFETY: the caller vouches for the CPU, and for `bytes` at both addresses.
        unsafe { V::load(from.add(vector * V::BYTES)).stream(to.add(vector * V::BYTES)) }
    }
}

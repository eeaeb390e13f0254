//! The floors: how fast this machine moves the same bytes without reordering them.

mod loops;

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
pub(crate) use loops::Loop;

/// A way to move memory that no kernel can be expected to beat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Floor {
    /// Only loads every byte.
    Read,
    /// Loads, changes and stores every byte where it lies.
    Touch,
    /// The C library's `memcpy`, a block at a time.
    Memcpy,
    /// A copy with stores that bypass the caches.
    Stream,
}

impl Floor {
    /// The name in tables and records.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Touch => "touch",
            Self::Memcpy => "memcpy",
            Self::Stream => "stream",
        }
    }

    /// The floors of a conversion in place, or out of place.
    pub fn of(in_place: bool) -> &'static [Self] {
        match in_place {
            true => &[Self::Touch],
            false if cfg!(target_arch = "x86_64") => &[Self::Memcpy, Self::Stream],
            false => &[Self::Memcpy],
        }
    }
}

/// One block. In place, `from` is `to`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub from: *const u8,
    pub to: *mut u8,
    pub len: usize,
}

// SAFETY: a span is only addresses; `Team::run` gives each to one thread.
unsafe impl Sync for Span {}

/// The calling thread and its helpers.
#[derive(Debug)]
pub(crate) struct Team(Option<ThreadPool>);

impl Team {
    /// Threads that fall behind leave their later shares to the others.
    const SHARES_PER_THREAD: usize = 4;

    /// Like kvpack, it uses no more threads than there are cores to run on.
    pub fn new(threads: usize) -> Result<Self> {
        let helpers = threads.min(crate::machine::cores()).saturating_sub(1);
        Ok(Self((helpers > 0).then(|| ThreadPoolBuilder::new().num_threads(helpers).build()).transpose()?))
    }

    pub fn threads(&self) -> usize {
        1 + self.0.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// # Safety
    ///
    /// As for [`Loop::run`].
    pub unsafe fn run(&self, floor: Loop, spans: &[Span]) {
        let Some(pool) = self.0.as_ref().filter(|_| spans.len() > 1) else {
            // SAFETY: the caller vouches for the spans, and this thread alone takes them.
            return unsafe { floor.run(spans) };
        };
        let share = spans.len().div_ceil(self.threads() * Self::SHARES_PER_THREAD);
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(spans) = spans.chunks(share).nth(next.fetch_add(1, Ordering::Relaxed)) {
                // SAFETY: the caller's promise, and the counter gives these spans to this thread alone.
                unsafe { floor.run(spans) };
            }
        };
        pool.in_place_scope(|scope| {
            (1..self.threads().min(spans.len())).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loop_moves_every_byte_of_its_spans_and_no_other() {
        let mut source = vec![0u8; 1 << 18];
        fastrand::Rng::with_seed(0).fill(&mut source);
        let blocks = [(100_001, 70_003), (64, 65_536), (70_000, 5), (80_000, 4096)];
        for team in [1, 2].map(|threads| Team::new(threads).unwrap()) {
            for &floor in [true, false].into_iter().flat_map(Floor::of).chain([&Floor::Read]) {
                let mut expected = vec![7; source.len()];
                for at in blocks.iter().flat_map(|&(start, len)| start..start + len) {
                    expected[at] = match floor {
                        Floor::Read => 7,
                        Floor::Touch => !7,
                        _ => source[at],
                    };
                }
                for candidate in Loop::candidates(floor) {
                    let mut found = vec![7; source.len()];
                    let to = found.as_mut_ptr();
                    let from = if floor == Floor::Touch { to.cast_const() } else { source.as_ptr() };
                    let spans = blocks.map(|(start, len)| Span {
                        from: from.wrapping_add(start),
                        to: to.wrapping_add(start),
                        len,
                    });
                    // SAFETY: the blocks are disjoint, and within both vectors.
                    unsafe { team.run(candidate, &spans) };
                    assert!(found == expected, "{floor:?}: {candidate}");
                }
            }
        }
    }
}

//! Running a job on helper threads.

use std::cell::Cell;
use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Job, SharedJob};
use crate::tuning::{CLAIMS_IN_A_SHARE, MIN_PIECE_BYTES};

thread_local! {
    /// Each caller has its own, so none waits for another's job, and the helpers share their caller's cores.
    static TEAM: Cell<Option<Team>> = const { Cell::new(None) };
}

impl Job<'_> {
    /// Does the work on up to `threads` threads, the caller's among them. Needs the `rayon` feature.
    ///
    /// A small job stays on the calling thread, and no more threads are used than the caller has cores to run
    /// on. The helpers start on first use and last as long as the calling thread. The bytes are the same for
    /// any count.
    pub fn run_on_threads(self, threads: usize) {
        let threads = threads.min(self.worthwhile(MIN_PIECE_BYTES));
        if threads <= 1 {
            return self.run();
        }
        let kept = TEAM.try_with(Cell::take).ok().flatten();
        let mut team = kept.filter(|team| team.home == Home::current()).unwrap_or_else(Team::new);
        let threads = threads.min(team.cores);
        match team.helpers(threads - 1) {
            None => self.run(),
            Some(pool) => {
                let job = SharedJob::new(self.0);
                let claims = Claims::new(job.parts(), threads);
                // SAFETY: the claims hand out each part once.
                let work = || unsafe { job.run(std::iter::from_fn(|| claims.next())) };
                pool.in_place_scope(|scope| {
                    (1..threads).for_each(|_| scope.spawn(|_| work()));
                    work();
                });
            }
        }
        // This fails only while the thread is ending, and then the helpers end too.
        let _ = TEAM.try_with(|kept| kept.set(Some(team)));
    }
}

/// What helpers inherit from the thread that starts them.
#[derive(PartialEq)]
struct Home {
    process: u32,
    #[cfg(target_os = "linux")]
    affinity: Option<rustix::thread::CpuSet>,
}

impl Home {
    fn current() -> Self {
        Self {
            process: std::process::id(),
            #[cfg(target_os = "linux")]
            affinity: rustix::thread::sched_getaffinity(None).ok(),
        }
    }
}

struct Team {
    home: Home,
    /// Kept, because finding it reads the cgroup's files.
    cores: usize,
    /// Not rayon's global pool, which would hang a forked child.
    pool: Option<ThreadPool>,
}

impl Team {
    fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { home: Home::current(), cores, pool: None }
    }

    /// A pool of `count` threads or more, or as many as could be started; `None` if that is none.
    fn helpers(&mut self, count: usize) -> Option<&ThreadPool> {
        if self.pool.as_ref().map_or(0, ThreadPool::current_num_threads) < count {
            let builder = ThreadPoolBuilder::new().num_threads(count);
            match builder.thread_name(|index| format!("kvpack-{index}")).build() {
                Ok(pool) => self.pool = Some(pool),
                // Make do with the helpers that there are, and do not try again on every call.
                Err(_) => self.cores = 1 + self.pool.as_ref().map_or(0, ThreadPool::current_num_threads),
            }
        }
        self.pool.as_ref().filter(|_| count > 0)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        // A pool inherited through a fork has no threads here, and stopping it would wait on their locks.
        if self.home.process != std::process::id() {
            std::mem::forget(self.pool.take());
        }
    }
}

/// Hands out each part once, in ranges that shrink towards the end, so that all finish together however late some are.
struct Claims {
    next: AtomicUsize,
    parts: usize,
    threads: usize,
}

impl Claims {
    fn new(parts: usize, threads: usize) -> Self {
        Self { next: AtomicUsize::new(0), parts, threads }
    }

    fn next(&self) -> Option<Range<usize>> {
        let mut start = self.next.load(Relaxed);
        while start < self.parts {
            let end = start + (self.parts - start).div_ceil(CLAIMS_IN_A_SHARE * self.threads);
            match self.next.compare_exchange_weak(start, end, Relaxed, Relaxed) {
                Ok(_) => return Some(start..end),
                Err(now) => start = now,
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_is_claimed_once() {
        for parts in [0, 1, 7, 100_000] {
            let claims = Claims::new(parts, 3);
            let take_all = || std::iter::from_fn(|| claims.next()).flatten().collect::<Vec<_>>();
            let mut claimed = std::thread::scope(|scope| {
                [(); 3].map(|()| scope.spawn(take_all)).map(|thread| thread.join().unwrap()).concat()
            });
            claimed.sort_unstable();
            assert_eq!(claimed, Vec::from_iter(0..parts));
        }
    }
}

//! Sharing a job's parts among threads, so that all finish together however late or slow some are.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::tuning::CLAIMS_IN_A_SHARE;

/// Hands out each part once, in ranges that shrink towards the end.
pub(super) struct Claims {
    next: AtomicUsize,
    parts: usize,
    threads: usize,
}

impl Claims {
    pub fn new(parts: usize, threads: usize) -> Self {
        Self { next: AtomicUsize::new(0), parts, threads }
    }

    pub fn next(&self) -> Option<Range<usize>> {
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

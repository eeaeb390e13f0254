//! Running one thread's tasks, each while what comes next is being prefetched.

use std::ops::Range;

use super::scratch::Scratch;
use super::task::{Store, Task, Tile};
use super::worker::Worker;
use super::{prefetch, reference};
use crate::arch;
use crate::tuning::{FEW_TOKENS, PROBE_INTERVAL, most_prefetch_rounds};

pub struct Mover<'a> {
    /// Held back until the task after it is known.
    pending: Option<Task<'a>>,
    /// The batches until memory is next probed, or `None` once it has been found far.
    until_probe: Option<usize>,
    worker: Worker<'a>,
}

impl<'a> Mover<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self { pending: None, until_probe: Some(0), worker: Worker::new(scratch) }
    }

    /// Queues a task. Tasks take effect in order, and all have by the end of [`finish`](Self::finish).
    ///
    /// # Safety
    ///
    /// The task's tiles must stay valid until then. In place, each must have the same bytes in both formats, or its
    /// block must; out of place, none may share a byte with a source. What a streaming task writes, no other may
    /// touch until a task has settled. A tile that is restored must have been saved to the same rows, with no task since
    /// but others that save to other rows, or restore.
    pub unsafe fn push(&mut self, task: Task<'a>) {
        // No work comes before a job's first batch to prefetch it along the way, so that is done at once.
        if let Some(heads) = self.pending.is_none().then(|| task.batches().next()).flatten() {
            // SAFETY: the caller vouches for the task.
            unsafe { self.prefetch(&task, &task, heads) };
            self.worker.traffic.prefetch_now();
        }
        self.run_pending(Some(&task));
        self.pending = Some(task);
    }

    pub fn finish(mut self) {
        self.run_pending(None);
        self.worker.settle();
    }

    fn run_pending(&mut self, next: Option<&Task>) {
        let Some(task) = &self.pending.take() else { return };
        let mut batches = task.batches().peekable();
        while let Some(batch) = batches.next() {
            self.worker.traffic.prefetcher.stop();
            let upcoming = match batches.peek() {
                Some(batch) => Some((task, batch.clone())),
                None => next.and_then(|next| Some((next, next.batches().next()?))),
            };
            // SAFETY: the caller of `push` vouched for both tasks.
            unsafe {
                if let Some((next, heads)) = upcoming {
                    self.prefetch(task, next, heads);
                }
                self.run(task, batch);
            }
        }
        if let Task::OutOfPlace { store: Store::Settled, .. } = task {
            self.worker.settle();
        }
    }

    /// Has the `running` task prefetch some heads of the `next`, unless they seem to be in a near cache already.
    ///
    /// Once some are found far, all the rest count so: prefetching brings in neighbours, which would mislead a probe.
    ///
    /// # Safety
    ///
    /// Those heads' tiles must be valid.
    unsafe fn prefetch(&mut self, running: &Task, next: &Task, heads: Range<usize>) {
        self.until_probe = match self.until_probe {
            Some(0) => match prefetch::samples(next, heads.clone()) {
                // SAFETY: the samples lie in those tiles.
                Some(samples) => (!unsafe { arch::is_far(samples) }).then_some(PROBE_INTERVAL - 1),
                None => Some(0),
            },
            later => later.map(|batches| batches - 1),
        };
        if next.route().forced_prefetching.unwrap_or(self.until_probe.is_none()) {
            let traffic = &mut self.worker.traffic;
            prefetch::wanted(next, heads, |runs| traffic.prefetcher.want(runs));
            let is_cached = matches!(next, Task::OutOfPlace { store: Store::Cached, .. });
            traffic.start_prefetching(most_prefetch_rounds(running.route().waits_for_the_core, is_cached));
        }
    }

    /// # Safety
    ///
    /// The task must have been pushed, and `heads` must be its next batch.
    unsafe fn run(&mut self, task: &Task, heads: Range<usize>) {
        // A schedule may copy a whole tile as any number of rows.
        let rows =
            |tile: &Tile| if tile.tokens.len() == tile.cut.tokens { usize::MAX } else { tile.tokens.len() };
        // SAFETY: the caller of `push` vouched for the task, and the worker is prepared for all of its tiles.
        unsafe {
            match task {
                Task::InPlace { first, .. } | Task::OutOfPlace { first, .. } if first.route.is_reference => {
                    let stage = self.worker.prepare(first.route, 0, first.cut.scratch_bytes());
                    for tile in first.heads(heads) {
                        reference::read(&tile, stage);
                        reference::write(&tile, stage);
                    }
                }
                Task::InPlace { first, .. } => {
                    self.worker.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(heads).for_each(|tile| self.worker.rewrite(&tile));
                }
                Task::OutOfPlace { first, store, .. } => {
                    self.worker.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(heads).for_each(|tile| self.worker.copy(&tile, *store));
                }
                Task::Scatter(slots) => {
                    self.worker.prepare(slots.first.route, FEW_TOKENS, slots.first.cut.scratch_bytes());
                    self.worker.scatter(slots);
                }
                Task::Regroup(block) => self.worker.regroup(block),
                Task::Save { tile, row } | Task::Restore { tile, row } => {
                    let [start, end] =
                        [*row, row + tile.tokens.len()].map(|row| row * tile.route.token_bytes());
                    let stage = self.worker.prepare(tile.route, rows(tile), end).wrapping_add(start);
                    self.worker.settle();
                    match task {
                        Task::Save { .. } => self.worker.save(tile, stage),
                        _ => self.worker.restore(tile, stage),
                    }
                }
            }
        }
    }
}

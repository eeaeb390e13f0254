//! Running one thread's tasks, each while the next is being fetched.

use super::scratch::Scratch;
use super::task::{Store, Task, Tile};
use super::worker::Worker;
use super::{prefetch, reference};
use crate::tuning::most_fetch_turns;

pub struct Mover<'a> {
    /// Held back until the task after it is known.
    pending: Option<Task<'a>>,
    worker: Worker<'a>,
}

impl<'a> Mover<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self { pending: None, worker: Worker::new(scratch) }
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
        if let Some(running) = &self.pending {
            self.worker.traffic.fetch.stop();
            prefetch::wanted(&task, |runs| self.worker.traffic.fetch.want(runs));
            let is_cached = matches!(task, Task::OutOfPlace { store: Store::Cached, .. });
            self.worker
                .traffic
                .start_fetching(most_fetch_turns(running.route().waits_for_the_core, is_cached));
        }
        self.run_pending();
        self.pending = Some(task);
    }

    pub fn finish(mut self) {
        self.worker.traffic.fetch.stop();
        self.run_pending();
        self.worker.settle();
    }

    fn run_pending(&mut self) {
        // A schedule may copy a whole tile as any number of rows.
        let rows =
            |tile: &Tile| if tile.tokens.len() == tile.cut.tokens { usize::MAX } else { tile.tokens.len() };
        // SAFETY: the caller of `push` vouched for the task, and the mover is prepared for all of its tiles.
        unsafe {
            match &self.pending.take() {
                Some(Task::InPlace { first, heads } | Task::OutOfPlace { first, heads, .. })
                    if first.route.is_reference =>
                {
                    let stage = self.worker.prepare(first.route, 0, first.cut.scratch_bytes());
                    for tile in first.heads(*heads) {
                        reference::read(&tile, stage);
                        reference::write(&tile, stage);
                    }
                }
                Some(Task::InPlace { first, heads }) => {
                    self.worker.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(*heads).for_each(|tile| self.worker.rewrite(&tile));
                }
                Some(Task::OutOfPlace { first, heads, store }) => {
                    self.worker.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(*heads).for_each(|tile| self.worker.copy(&tile, *store));
                    if *store == Store::Settled {
                        self.worker.settle();
                    }
                }
                Some(Task::Regroup(block)) => {
                    let scratch = self.worker.prepare(block.route, usize::MAX, block.route.block_bytes());
                    self.worker.settle();
                    self.worker.regroup(block, scratch);
                }
                Some(task @ (Task::Save { tile, row } | Task::Restore { tile, row })) => {
                    let [start, end] =
                        [*row, row + tile.tokens.len()].map(|row| row * tile.route.token_bytes());
                    let stage = self.worker.prepare(tile.route, rows(tile), end).wrapping_add(start);
                    self.worker.settle();
                    match task {
                        Task::Save { .. } => self.worker.save(tile, stage),
                        _ => self.worker.restore(tile, stage),
                    }
                }
                None => {}
            }
        }
    }
}

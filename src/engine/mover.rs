//! Running one thread's tasks, each while the next is being fetched.

use super::route::Stage;
use super::task::{Store, Task, Tile};
use super::{Route, Scratch, prefetch, reference};
use crate::arch::{Grid, Kernels, SetupGuard, Traffic};
use crate::tuning::most_fetch_turns;

/// Its `unsafe` methods for a tile need it to be *prepared*: to have run [`prepare`](Self::prepare) for that tile.
pub struct Mover<'a> {
    /// Held back until the task after it is known.
    pending: Option<Task<'a>>,
    /// The kernels that ran last, whose traffic may be unfinished.
    active: Option<&'static Kernels>,
    setup: Option<SetupGuard>,
    pub(super) traffic: Traffic,
    scratch: &'a mut Scratch,
}

impl<'a> Mover<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self { pending: None, active: None, setup: None, traffic: Traffic::new(), scratch }
    }

    /// Queues a task. Tasks take effect in order, and all have by the end of [`finish`](Self::finish).
    ///
    /// # Safety
    ///
    /// The task's tiles must stay valid until then. In place, each must have the same bytes in both formats, or its
    /// block must; out of place, none may share a byte with a source. What a streaming task writes, no other may
    /// touch until a task has settled.
    pub unsafe fn push(&mut self, task: Task<'a>) {
        if let Some(running) = &self.pending {
            self.traffic.fetch.stop();
            prefetch::wanted(&task, |runs| self.traffic.fetch.want(runs));
            let is_cached = matches!(task, Task::OutOfPlace { store: Store::Cached, .. });
            self.traffic.start_fetching(most_fetch_turns(running.route().waits_for_the_core, is_cached));
        }
        self.run_pending();
        self.pending = Some(task);
    }

    pub fn finish(mut self) {
        self.traffic.fetch.stop();
        self.run_pending();
        self.settle();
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
                    let stage = self.prepare(first.route, 0, first.cut.scratch_bytes());
                    for tile in first.heads(*heads) {
                        reference::read(&tile, stage);
                        reference::write(&tile, stage);
                    }
                }
                Some(Task::InPlace { first, heads }) => {
                    self.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(*heads).for_each(|tile| self.rewrite(&tile));
                }
                Some(Task::OutOfPlace { first, heads, store }) => {
                    self.prepare(first.route, rows(first), first.cut.scratch_bytes());
                    first.heads(*heads).for_each(|tile| self.copy(&tile, *store));
                    if *store == Store::Settled {
                        self.settle();
                    }
                }
                Some(Task::Regroup(block)) => {
                    let scratch = self.prepare(block.route, usize::MAX, block.route.block_bytes());
                    self.settle();
                    self.regroup(block, scratch);
                }
                None => {}
            }
        }
    }

    /// Lets the route's kernels run on at most `rows` rows, and gives the start of that much scratch.
    fn prepare(&mut self, route: &Route, rows: usize, scratch_bytes: usize) -> *mut u8 {
        // The reference uses the scratch without asking the traffic.
        if route.is_reference || !self.active.is_some_and(|active| std::ptr::eq(active, route.kernels)) {
            self.settle();
            (self.active, self.setup) = (Some(route.kernels), None);
        }
        if let Some(setup) = route.kernels.setup.filter(|setup| rows >= setup.from_rows) {
            // SAFETY: the CPU has the features of a route's kernels.
            self.setup.get_or_insert_with(|| unsafe { setup.begin() });
        }
        self.scratch.start(scratch_bytes)
    }

    /// A stage of the tile's scratch, free to be written, as rows of `stride` bytes.
    pub(super) fn claim(&mut self, tile: &Tile, stage: Stage, stride: usize) -> Grid {
        let stage = tile.cut.stage(stage);
        debug_assert!(tile.tokens.len() * stride <= stage.len());
        let start = self.scratch.start(stage.end).wrapping_add(stage.start);
        if self.traffic.drain.holds(start, stage.len()) {
            self.traffic.send(usize::MAX);
        }
        Grid { start, stride }
    }

    /// Completes every store that has begun.
    fn settle(&mut self) {
        self.traffic.send(usize::MAX);
        self.traffic.fence();
    }
}

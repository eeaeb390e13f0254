//! Running one thread's tasks, each while the next is being fetched.

use super::kernel::{Kernels, SetupGuard, Traffic};
use super::pipeline::{self, Parts, Pipeline};
use super::scratch::Scratch;
use super::task::{BlockTask, Task, TileTask};
use super::{Route, scalar};

pub(crate) struct Mover<'a> {
    /// Held back until the task after it is known.
    pending: Option<Task<'a>>,
    /// The kernels that ran last, whose traffic may be unfinished.
    active: Option<&'static Kernels>,
    setup: Option<SetupGuard>,
    traffic: Traffic,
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
    /// The task's tiles must stay valid, and untouched by other threads, until then. What a streaming task
    /// writes, no other may touch until a task has settled.
    pub unsafe fn push(&mut self, task: Task<'a>) {
        if self.pending.is_some() {
            pipeline::prefetch::expect(&task, &mut self.traffic);
        }
        self.advance(Some(task));
    }

    pub fn finish(mut self) {
        self.traffic.stop_fetching();
        self.advance(None);
        self.switch_to(None);
    }

    fn advance(&mut self, next: Option<Task<'a>>) {
        // SAFETY: the caller of `push` vouched for the task.
        unsafe {
            match &self.pending.take() {
                Some(Task::Tiles { first, heads, settles }) => {
                    self.move_tiles(first, *heads);
                    if *settles {
                        self.settle();
                    }
                }
                Some(Task::Block(task)) => self.move_block(task),
                None => {}
            }
        }
        self.pending = next;
    }

    /// Gets ready to run a task of `route` whose kernels get at most `rows` rows, and gives its scratch.
    fn prepare(&mut self, route: &Route, rows: usize, scratch_bytes: usize) -> *mut u8 {
        let kernels = route.vectorised.as_ref().map(|route| route.kernels);
        if kernels.map(std::ptr::from_ref) != self.active.map(std::ptr::from_ref) {
            self.switch_to(kernels);
        }
        if let Some(setup) = kernels.and_then(|kernels| kernels.setup).filter(|setup| rows >= setup.from_rows)
        {
            // SAFETY: a route's kernels can run here.
            self.setup.get_or_insert_with(|| unsafe { setup.begin() });
        }
        self.scratch.start(scratch_bytes)
    }

    fn switch_to(&mut self, next: Option<&'static Kernels>) {
        self.settle();
        self.active = next;
        self.setup = None;
    }

    /// Completes every store that has begun.
    fn settle(&mut self) {
        if let Some(kernels) = self.active {
            // SAFETY: a route's kernels can run here, and the scratch that they stream from is still alive.
            unsafe { kernels.finish_draining(&mut self.traffic) };
        }
        self.traffic.fence();
    }

    unsafe fn move_tiles(&mut self, first: &TileTask, heads: usize) {
        let (route, tiles) = (first.route, (0..heads).map(|head| first.shifted(head)));
        // SAFETY: the caller vouches for the tiles, and they all need the scratch that the first does.
        unsafe {
            if let Some(steps) = &route.vectorised {
                let parts = Parts::new(route, first.tokens.len(), first.mode);
                let scratch = self.prepare(route, first.tokens.len(), parts.bytes());
                let mut pipeline = Pipeline::new(route, steps, &mut self.traffic, scratch, parts);
                tiles.for_each(|tile| pipeline.move_tile(&tile));
            } else {
                let stage = self.prepare(route, 0, first.bytes());
                for tile in tiles {
                    scalar::read_tile(&tile, stage);
                    scalar::write_tile(&tile, stage);
                }
            }
        }
    }

    /// Stages all the block's tiles, and only then writes them.
    unsafe fn move_block(&mut self, task: &BlockTask) {
        let scratch = self.prepare(task.route, usize::MAX, task.route.block_scratch_bytes());
        self.settle();
        let staged = || {
            task.tiles().enumerate().map(|(index, tile)| (scratch.wrapping_add(index * tile.bytes()), tile))
        };
        // SAFETY: the caller vouches for the block. The scratch is free, and has a stage for each tile.
        unsafe {
            if let Some(steps) = &task.route.vectorised {
                let mut pipeline = Pipeline::new(task.route, steps, &mut self.traffic, scratch, Parts::NONE);
                staged().for_each(|(stage, tile)| pipeline.read_tile(&tile, stage));
                // What was staged last is the likeliest to be in the nearer caches.
                staged().rev().for_each(|(stage, tile)| pipeline.write_tile(&tile, stage));
            } else {
                staged().for_each(|(stage, tile)| scalar::read_tile(&tile, stage));
                staged().for_each(|(stage, tile)| scalar::write_tile(&tile, stage));
            }
        }
    }
}

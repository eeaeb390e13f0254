//! What one thread moves tiles with. The ways to do it are its methods, each in a file of its own.

use super::route::{Route, Stage};
use super::scratch::Scratch;
use super::task::Tile;
use crate::arch::{Grid, Kernels, SetupGuard, Traffic};

/// Its `unsafe` methods for a tile need it to be *prepared*: to have run [`prepare`](Self::prepare) for that tile.
pub(super) struct Worker<'a> {
    /// The kernels that ran last, whose traffic may be unfinished.
    active: Option<&'static Kernels>,
    setup: Option<SetupGuard>,
    pub traffic: Traffic,
    scratch: &'a mut Scratch,
}

impl<'a> Worker<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self { active: None, setup: None, traffic: Traffic::new(), scratch }
    }

    /// Lets the route's kernels run on at most `rows` rows, and gives the start of that much scratch.
    pub fn prepare(&mut self, route: &Route, rows: usize, scratch_bytes: usize) -> *mut u8 {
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
    pub fn claim(&mut self, tile: &Tile, stage: Stage, stride: usize) -> Grid {
        let stage = tile.cut.stage(stage);
        debug_assert!(tile.tokens.len() * stride <= stage.len());
        let start = self.scratch.start(stage.end).wrapping_add(stage.start);
        if self.traffic.drain.holds(start, stage.len()) {
            self.traffic.send(usize::MAX);
        }
        Grid { start, stride }
    }

    /// Completes every store that has begun.
    pub fn settle(&mut self) {
        self.traffic.send(usize::MAX);
        self.traffic.fence();
    }
}

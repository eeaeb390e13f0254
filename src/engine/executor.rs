//! Running one thread's tasks, each while what comes next is being prefetched, and the scratch that they share.

use std::cell::Cell;
use std::ops::Range;

use super::route::{Route, Stage};
use super::scatter::Slots;
use super::task::{Leg, Store, Task, Tile};
use super::{prefetch, reference};
use crate::arch::{Grid, Kernels, LINE, SetupGuard, Traffic};
use crate::format::Half;
use crate::tuning::{Distance, KEPT_SCRATCH_BYTES, PROBE_INTERVAL, SCATTERED_TOKENS};
use crate::{Error, Result, arch};

/// Runs one thread's tasks. The ways to move a tile are its methods, each in the file of its algorithm.
///
/// Those need it to be *prepared*: to have run [`prepare`](Self::prepare) for that tile.
pub struct Executor<'a> {
    /// Held back until the task after it is known.
    pending: Option<Task<'a>>,
    /// The furthest that a probe has found, and the batches until the next probe.
    distance: Distance,
    until_probe: usize,
    /// The kernels that ran last, whose traffic may be unfinished.
    active: Option<&'static Kernels>,
    setup: Option<SetupGuard>,
    pub(super) traffic: Traffic,
    scratch: &'a mut Scratch,
}

impl<'a> Executor<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self {
            pending: None,
            distance: Distance::Near,
            until_probe: 0,
            active: None,
            setup: None,
            traffic: Traffic::new(),
            scratch,
        }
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
            self.traffic.prefetch_now();
        }
        self.run_pending(Some(&task));
        self.pending = Some(task);
    }

    /// Runs what is left. It only borrows, since moving an executor costs a small job a few percent.
    pub fn finish(&mut self) {
        self.run_pending(None);
        self.settle();
    }

    fn run_pending(&mut self, next: Option<&Task>) {
        let Some(task) = &self.pending.take() else { return };
        let mut batches = task.batches().peekable();
        while let Some(batch) = batches.next() {
            self.traffic.prefetcher.stop();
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
            self.settle();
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
        if self.until_probe > 0 {
            self.until_probe -= 1;
        } else if let Some(samples) = prefetch::samples(next, heads.clone()) {
            // SAFETY: the samples lie in those tiles.
            self.distance = self.distance.max(unsafe { arch::distance(samples) });
            self.until_probe =
                if self.distance == Distance::Memory { usize::MAX } else { PROBE_INTERVAL - 1 };
        }
        if next.route().forced_prefetching.unwrap_or(self.distance != Distance::Near) {
            let traffic = &mut self.traffic;
            prefetch::wanted(next, heads, |runs| traffic.prefetcher.want(runs));
            let is_cached = matches!(next, Task::OutOfPlace { store: Store::Cached, .. });
            let mut how = arch::cpu().prefetching(self.distance, running.load(), is_cached);
            // Swaps work unevenly, and sections then keep memory busier.
            how.is_in_order &= !matches!(running, Task::Regroup(_));
            traffic.start_prefetching(how);
        }
    }

    /// # Safety
    ///
    /// The task must have been pushed, and `heads` must be its next batch.
    unsafe fn run(&mut self, task: &Task, heads: Range<usize>) {
        // A schedule may copy a whole tile as any number of rows.
        let rows = |tile: &Tile| {
            if tile.tokens.len() == tile.chunking.tokens { usize::MAX } else { tile.tokens.len() }
        };
        // SAFETY: the caller of `push` vouched for the task, and this is prepared for all of its tiles.
        unsafe {
            match task {
                Task::InPlace { first, .. } | Task::OutOfPlace { first, .. } if first.route.is_reference => {
                    let stage = self.prepare(first.route, 0, first.chunking.scratch_bytes());
                    for tile in first.heads(heads) {
                        reference::read(&tile, stage);
                        reference::write(&tile, stage);
                    }
                }
                Task::InPlace { first, .. } => {
                    self.prepare(first.route, rows(first), first.chunking.scratch_bytes());
                    first.heads(heads).for_each(|tile| self.rewrite(&tile));
                }
                Task::OutOfPlace { first, store, .. } => {
                    self.prepare(first.route, rows(first), first.chunking.scratch_bytes());
                    first.heads(heads).for_each(|tile| self.copy(&tile, *store));
                }
                Task::Scatter(slots @ Slots { first, .. }) => {
                    let bytes = match slots.leg {
                        Leg::Whole => first.chunking.scratch_bytes(),
                        Leg::Save(saved) | Leg::Restore(saved) => {
                            self.settle();
                            slots.heads * saved.rows * first.route.token_bytes()
                        }
                    };
                    let scratch =
                        self.prepare(first.route, slots.positions.len().min(SCATTERED_TOKENS), bytes);
                    self.scatter(slots, scratch);
                }
                Task::Copy { first, block, heads } => {
                    let bytes = heads * first.tokens.len() * first.route.token_bytes();
                    let from = first.source_start(Half::Keys, *block);
                    first.destination_start(Half::Keys).copy_from_nonoverlapping(from, bytes);
                }
                Task::Regroup(block) => self.regroup(block),
                Task::Save { first, saved, .. } | Task::Restore { first, saved, .. } => {
                    let stride = saved.rows * first.route.token_bytes();
                    let start = self.prepare(first.route, rows(first), heads.end * stride);
                    self.settle();
                    for head in heads {
                        let (tile, stage) = (&first.head(head), start.add(head * stride));
                        match task {
                            Task::Save { .. } => self.save(tile, stage, *saved),
                            _ => self.restore(tile, stage, *saved),
                        }
                    }
                }
            }
        }
    }

    /// Lets the route's kernels run on at most `rows` rows, and gives the start of that much scratch.
    pub(super) fn prepare(&mut self, route: &Route, rows: usize, scratch_bytes: usize) -> *mut u8 {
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
        let stage = tile.chunking.stage(stage);
        debug_assert!(tile.tokens.len() * stride <= stage.len());
        let start = self.scratch.start(stage.end).wrapping_add(stage.start);
        if self.traffic.drain.holds(start, stage.len()) {
            self.traffic.send(usize::MAX);
        }
        Grid { start, stride }
    }

    /// Completes every store that has begun.
    pub(super) fn settle(&mut self) {
        self.traffic.send(usize::MAX);
        self.traffic.fence();
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through pointers")] [u8; LINE]);

thread_local! {
    static KEPT: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// Memory that starts on a cache line.
#[derive(Debug, Default)]
pub struct Scratch {
    lines: Vec<Line>,
    /// The most that was reserved. What a thread had kept may be longer.
    bytes: usize,
}

impl Scratch {
    /// What this thread has kept, if that is long enough.
    pub fn kept(bytes: usize) -> Option<Self> {
        let scratch = Self { lines: KEPT.try_with(Cell::take).unwrap_or_default(), bytes };
        (bytes <= scratch.lines.capacity() * LINE).then_some(scratch)
    }

    /// Makes it at least `bytes` long. After an error it is as it was.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.lines.capacity() * LINE {
            let mut lines = KEPT.try_with(Cell::take).unwrap_or_default();
            if bytes > lines.capacity() * LINE {
                lines = Vec::new();
                let reserved = lines.try_reserve_exact(bytes.div_ceil(LINE));
                reserved.map_err(|_| Error::OutOfMemory { bytes, purpose: "scratch" })?;
            }
            self.lines = lines;
        }
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The start of `bytes` bytes, which must have been reserved.
    fn start(&mut self, bytes: usize) -> *mut u8 {
        assert!(
            bytes <= self.bytes,
            "a task needs {bytes} bytes of scratch, and {} were reserved",
            self.bytes
        );
        self.lines.as_mut_ptr().cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if (1..=KEPT_SCRATCH_BYTES / LINE).contains(&self.lines.capacity()) {
            // This fails only while the thread is ending, and then the memory is freed.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(&mut self.lines)));
        }
    }
}

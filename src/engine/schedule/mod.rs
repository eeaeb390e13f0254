//! The fast way to move a tile: a list of kernel calls, worked out once for its geometry.
//!
//! In place, a tile's patches do not simply trade places, but its cache lines do. So a schedule cuts the tile into
//! *cells* that read whole lines and write whole lines, and moves each straight to its place once nothing unread lies
//! there. Only the cells that close a cycle are saved to scratch first.

mod check;
mod derive;
mod geometry;

use std::cell::RefCell;
use std::sync::Arc;

use crate::arch::{Arrangement, Shuffle};
use crate::tuning::KEPT_SCHEDULES;
pub(super) use geometry::Geometry;
use geometry::{Memory, Step};

#[derive(Debug)]
pub(super) struct Schedule {
    pub calls: Vec<Call>,
    /// Whether every call has a kernel that streams, given a destination that starts on a cache line.
    pub can_stream: bool,
}

#[derive(Debug)]
pub(super) struct Call {
    pub from: Place,
    pub to: Place,
    pub work: Work,
}

/// A grid, in bytes from where a half starts in some memory.
#[derive(Debug)]
pub(super) struct Place {
    /// Counts through the keys and the values of each [`Memory`].
    pub start: usize,
    pub offset: usize,
    pub stride: usize,
}

#[derive(Debug)]
pub(super) enum Work {
    Copy {
        count: usize,
        bytes: usize,
    },
    /// Without patches, it goes to the kernel for edges.
    Shuffle {
        arrangement: Arrangement,
        shuffle: Option<&'static Shuffle>,
        tokens: usize,
        channels: usize,
    },
}

impl Schedule {
    /// Deriving one takes as long as moving many tiles, so each thread keeps its last few.
    pub fn of(geometry: Geometry) -> Arc<Self> {
        thread_local! {
            static KEPT: RefCell<Vec<(Geometry, Arc<Schedule>)>> = const { RefCell::new(Vec::new()) };
        }
        let kept = KEPT.try_with(|kept| {
            let mut kept = kept.borrow_mut();
            let known =
                kept.iter().find(|(known, _)| *known == geometry).map(|(_, schedule)| schedule.clone());
            known.unwrap_or_else(|| {
                kept.truncate(KEPT_SCHEDULES - 1);
                kept.insert(0, (geometry, Self::new(&geometry)));
                kept[0].1.clone()
            })
        });
        kept.unwrap_or_else(|_| Self::new(&geometry))
    }

    fn new(geometry: &Geometry) -> Arc<Self> {
        let steps = derive::steps(geometry);
        assert!(check::is_correct(geometry, &steps), "a wrong schedule for {geometry:?}");
        let calls = Vec::from_iter(steps.iter().map(|step| Call::new(geometry, step)));
        let can_stream = calls.iter().all(Call::can_stream);
        Arc::new(Self { calls, can_stream })
    }
}

impl Call {
    fn new(geometry: &Geometry, step: &Step) -> Self {
        let [(from, runs), (to, _)] = [step.from, step.to].map(|memory| {
            let runs = geometry.runs(memory, &step.cell);
            (
                Place {
                    start: 2 * memory as usize + step.cell.half as usize,
                    offset: runs.start.addr(),
                    stride: runs.stride,
                },
                runs,
            )
        });
        let (side, tokens, channels) =
            (geometry.packed_side(step.cell.half), step.cell.tokens.len(), step.cell.channels.len());
        let work = if side.is_rows() || step.to == Memory::Scratch {
            Work::Copy { count: runs.count, bytes: runs.len }
        } else {
            Work::Shuffle { arrangement: side.arrangement, shuffle: side.shuffle, tokens, channels }
        };
        Self { from, to, work }
    }

    fn can_stream(&self) -> bool {
        let is_aligned =
            |bytes: usize| (self.to.offset | self.to.stride | bytes).is_multiple_of(crate::arch::LINE);
        match self.work {
            Work::Copy { bytes, .. } => is_aligned(bytes),
            Work::Shuffle { shuffle, .. } => {
                shuffle.is_some_and(|shuffle| shuffle.stream.is_some()) && is_aligned(0)
            }
        }
    }
}

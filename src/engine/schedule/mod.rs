//! The fast way to move a tile: a list of kernel calls, worked out once for its geometry.
//!
//! In place, a tile's patches do not simply trade places, but its cache lines do. So a schedule cuts the tile into
//! *cells* that read whole lines and write whole lines, and moves each straight to its place once nothing unread lies
//! there. Only the cells that close a cycle are saved to scratch first.

mod derive;
mod geometry;

use std::cell::RefCell;
use std::sync::Arc;

use crate::arch::{Area, Arrangement, Grid, Rows, Shuffle};
use crate::engine::executor::Executor;
use crate::engine::route::Side;
use crate::engine::task::{Store, Tile};
use crate::format::Half;
use crate::pattern::Direction;
use crate::tuning::KEPT_SCHEDULES;
use geometry::{Memory, Step};

pub(super) use geometry::Geometry;

#[derive(Debug)]
pub(super) struct Schedule {
    calls: Vec<Call>,
    /// Whether every call has a kernel that streams, given a destination that starts on a cache line.
    pub can_stream: bool,
}

#[derive(Debug)]
struct Call {
    from: Place,
    to: Place,
    work: Work,
}

/// A grid, in bytes from where a half starts in some memory.
#[derive(Debug)]
struct Place {
    /// Counts through the keys and the values of each [`Memory`].
    start: usize,
    offset: usize,
    stride: usize,
}

#[derive(Debug)]
enum Work {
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

    /// For a packed tile that keeps its order. Each half has no gaps, so it is copied as if it were rows.
    pub fn copying(tokens: usize, sides: &[Side; 2]) -> Arc<Self> {
        let call = |half: Half| {
            let bytes = sides[half].row_bytes();
            let place =
                |memory| Place { start: 2 * memory as usize + half as usize, offset: 0, stride: bytes };
            let work = Work::Copy { count: tokens, bytes };
            Call { from: place(Memory::Source), to: place(Memory::Destination), work }
        };
        Self::of_calls(Half::BOTH.map(call).into())
    }

    fn new(geometry: &Geometry) -> Arc<Self> {
        let steps = derive::steps(geometry);
        assert!(derive::is_correct(geometry, &steps), "a wrong schedule for {geometry:?}");
        Self::of_calls(steps.iter().map(|step| Call::new(geometry, step)).collect())
    }

    fn of_calls(calls: Vec<Call>) -> Arc<Self> {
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

impl Executor<'_> {
    /// Moves a whole tile from the source's `block`, unless it is to stream and cannot. Gives whether it did.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared, and have all of a block's tokens. The schedule must be its route's, for a
    /// tile that lies as this one does: over its source, or apart from it. If it streams, no other may touch what it
    /// writes until the executor has settled.
    pub(in crate::engine) unsafe fn follow(
        &mut self,
        schedule: &Schedule,
        tile: &Tile,
        block: usize,
        store: Store,
    ) -> bool {
        let (route, streams) = (tile.route, store != Store::Cached);
        let destination = Half::BOTH.map(|half| tile.destination_start(half));
        let copy = match route.kernels.streaming {
            _ if !streams => route.kernels.copy,
            Some(streaming)
                if schedule.can_stream
                    && destination.iter().all(|&start| Grid { start, stride: 0 }.is_aligned()) =>
            {
                streaming.copy
            }
            _ => return false,
        };
        let source = Half::BOTH.map(|half| tile.source_start(half, block));
        let scratch =
            Half::BOTH.map(|half| self.claim(tile, half.into(), route.source[half].row_bytes()).start);
        let starts = [source, scratch, destination];
        self.traffic.streamed |= streams;
        for Call { from, to, work } in &schedule.calls {
            let [from, to] = [from, to].map(|place| Grid {
                start: starts.as_flattened()[place.start].wrapping_add(place.offset),
                stride: place.stride,
            });
            // SAFETY: a copy of a whole half stays within it. The check showed that any other call stays within the
            // tiles and the scratch, and writes neither what it reads nor anything unread. Cells are whole patches, and
            // what streams is aligned.
            unsafe {
                match *work {
                    Work::Copy { count, bytes } => copy(&Rows { from, to, count, bytes }, &mut self.traffic),
                    Work::Shuffle { arrangement, shuffle, tokens, channels } => {
                        let (rows, packed) =
                            if arrangement.direction == Direction::Pack { (from, to) } else { (to, from) };
                        let area = &Area { packed, rows, tokens: 0..tokens, channels };
                        match shuffle {
                            Some(shuffle) => shuffle.stream.filter(|_| streams).unwrap_or(shuffle.run)(
                                area,
                                &mut self.traffic,
                            ),
                            None => (route.kernels.edge)(arrangement, area, &mut self.traffic),
                        }
                    }
                }
            }
        }
        true
    }
}

//! Moving a whole tile by its schedule.

use super::schedule::{Call, Schedule, Work};
use super::task::{Store, Tile};
use super::worker::Worker;
use crate::arch::{Area, Grid, Rows};
use crate::format::Half;
use crate::pattern::Direction;

impl Worker<'_> {
    /// Moves a whole tile from the source's `block`, unless it is to stream and cannot. Gives whether it did.
    ///
    /// # Safety
    ///
    /// The tile must be valid and prepared, and have all of a block's tokens. The schedule must be its route's, for a
    /// tile that lies as this one does: over its source, or apart from it. If it streams, no other may touch what it
    /// writes until the mover has settled.
    pub(super) unsafe fn follow(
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
            // SAFETY: the check showed that each call stays within the tiles and the scratch, and writes neither what
            // it reads nor anything unread. Cells are whole patches, and what streams is aligned.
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

//! All that depends only on the plan: its kernels, how its tiles are cut, and the way that each is moved.

use std::ops::Range;
use std::sync::Arc;

use super::change::{Caster, Change};
use super::schedule::{Geometry, Schedule};
use super::side::Side;
use super::ways::{Output, WriteBack};
use crate::Result;
use crate::arch::{Kernels, LINE};
use crate::format::{Format, Half};
use crate::pattern::Direction;
use crate::tuning::{CHUNK_TOKENS, FEW_TOKENS, WHOLE_TILE_TOKENS};

#[derive(Clone, Debug)]
pub struct Route {
    pub from: Format,
    pub to: Format,
    pub change: Change,
    pub in_place: Cut,
    pub out_of_place: Cut,
    /// Whether to prefetch, if a test has decided that in the probe's place.
    pub forced_prefetching: Option<bool>,
    /// Whether the reference moves the tiles, and no kernel does.
    pub(super) is_reference: bool,
    pub(super) kernels: &'static Kernels,
    pub(super) caster: Option<Caster>,
    /// Whether gathering each half would only copy the source's rows.
    pub(super) only_copies: [bool; 2],
    pub(super) source: [Side; 2],
    pub(super) destination: [Side; 2],
    /// Whether in place only a tail changes.
    pub(super) is_identity: bool,
    pub(super) waits_for_the_core: bool,
    pub(super) write_backs: [WriteBack; 2],
    pub(super) outputs: [Output; 2],
}

/// How a destination block is cut into chunks of tokens, and the scratch that one chunk of one head needs.
#[derive(Clone, Debug)]
pub struct Cut {
    pub tokens: usize,
    /// Where each [`Stage`] starts, in bytes, and then where the last one ends.
    stages: [usize; 5],
    /// For a whole tile, if its geometry allows.
    pub(super) schedule: Option<Arc<Schedule>>,
}

/// A stretch of the scratch, which holds a chunk's tokens as gapless rows.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// In place, the keys that wait to be written. Out of place, the finished keys while they are drained.
    Keys,
    Values,
    /// Out of place, either half before it is emitted.
    Gathered,
    /// Either half, unshuffled, before a cast to another size.
    Uncast,
}

impl Route {
    /// The CPU must have the features of `kernels`, as it does for any table that is handed out.
    pub fn new(
        kernels: &'static Kernels,
        is_reference: bool,
        from: Format,
        to: Format,
        change: Change,
    ) -> Result<Self> {
        let source = Half::BOTH.map(|half| Side::new(kernels, &from, half, Direction::Unpack));
        let destination = Half::BOTH.map(|half| Side::new(kernels, &to, half, Direction::Pack));
        let block_size = to.shape().block_size;
        let is_chunked = !to.is_packed() || block_size > WHOLE_TILE_TOKENS;
        // Only rows that stay where they are can be cut up in place.
        let [in_place, out_of_place] = [!to.is_packed() && from.same_places(&to), is_chunked]
            .map(|divisible| if divisible { block_size.min(CHUNK_TOKENS) } else { block_size });
        let [keys, values] = destination.map(|side| side.row_bytes());
        let gathered = if to.is_packed() { keys.max(values) } else { 0 };
        let resizes = from.is_packed() && from.dtype().size() != to.dtype().size();
        let uncast = if resizes { source[0].row_bytes().max(source[1].row_bytes()) } else { 0 };
        let only_copies =
            Half::BOTH.map(|half| source[half].is_rows() && !change.casts() && change.rotary(half).is_none());
        let outputs = Half::BOTH
            .map(|half| Output::choose(kernels, &from, &source[half], &destination[half], only_copies[half]));
        let goes_straight = out_of_place == block_size && outputs.iter().all(|output| output.reads_source);
        let schedule = |in_place| {
            let geometry = Geometry::new(&from, &to, source, destination, in_place);
            geometry.filter(|_| !is_reference && change.only_moves()).map(Schedule::of)
        };
        Ok(Self {
            in_place: Cut::new(in_place, [keys, values, 0, 0], schedule(true)),
            out_of_place: Cut::new(
                out_of_place,
                [keys, values, gathered, uncast],
                if goes_straight { schedule(false) } else { None },
            ),
            caster: Caster::new(kernels, from.dtype(), to.dtype(), &change)?,
            is_identity: from.shape() == to.shape() && from.same_places(&to) && change.only_moves(),
            waits_for_the_core: (to.dtype().size() == 1 && change.casts())
                || source.iter().chain(&destination).any(|side| !side.is_rows() && side.shuffle.is_none()),
            write_backs: Half::BOTH.map(|half| {
                WriteBack::choose(&from, &to, half, source[half].is_rows() && destination[half].is_rows())
            }),
            outputs,
            forced_prefetching: None,
            from,
            to,
            is_reference,
            kernels,
            change,
            only_copies,
            source,
            destination,
        })
    }

    /// In place, block ids name blocks of this size.
    pub fn larger_block_size(&self) -> usize {
        self.from.shape().block_size.max(self.to.shape().block_size)
    }

    /// The size of a token of one head in the destination.
    pub fn token_bytes(&self) -> usize {
        self.to.shape().row() * self.to.dtype().size()
    }

    /// The size of one block of the larger size, which is the scratch that regrouping needs without swaps.
    pub fn block_bytes(&self) -> usize {
        self.larger_block_size() * self.to.shape().heads * self.token_bytes()
    }

    /// Whether a run of so many slots is left to a [`Task::Scatter`](super::Task::Scatter).
    pub fn scatters(&self, tokens: usize) -> bool {
        tokens < FEW_TOKENS && !self.is_reference
    }

    pub(super) fn halves(&self) -> &'static [Half] {
        self.to.shape().halves()
    }
}

impl Cut {
    /// `rows` are the bytes of one token in each stage. A format needs no memory, so its sizes may be vast.
    fn new(tokens: usize, rows: [usize; 4], schedule: Option<Arc<Schedule>>) -> Self {
        let mut stages = [0usize; 5];
        for (index, row) in rows.into_iter().enumerate() {
            stages[index + 1] =
                stages[index].saturating_add(tokens.saturating_mul(row).div_ceil(LINE).saturating_mul(LINE));
        }
        Self { tokens, stages, schedule }
    }

    pub fn scratch_bytes(&self) -> usize {
        let [.., end] = self.stages;
        end
    }

    pub(super) fn stage(&self, stage: Stage) -> Range<usize> {
        self.stages[stage as usize]..self.stages[stage as usize + 1]
    }
}

impl From<Half> for Stage {
    fn from(half: Half) -> Self {
        [Self::Keys, Self::Values][half]
    }
}

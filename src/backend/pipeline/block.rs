//! A tile that is read in one step and written in another, because its whole block is regrouped in place.
//!
//! The stage holds the task's [`bytes`](TileTask::bytes). Elements keep their size, so no other scratch is used.

use super::Pipeline;
use crate::backend::kernel::Grid;
use crate::backend::task::TileTask;
use crate::format::Half;

impl Pipeline<'_> {
    pub unsafe fn read_tile(&mut self, task: &TileTask, stage: *mut u8) {
        for &half in self.halves() {
            // SAFETY: the caller vouches for the source and the stage.
            unsafe { self.gather(task, half, self.staged(task, half, stage)) };
        }
    }

    pub unsafe fn write_tile(&mut self, task: &TileTask, stage: *mut u8) {
        for &half in self.halves() {
            // SAFETY: the caller vouches for the destination, and that `read_tile` filled the stage.
            unsafe { self.emit(task, half, self.staged(task, half, stage), task.destination_tile(half)) };
        }
    }

    /// The keys' rows, and then the values'.
    fn staged(&self, task: &TileTask, half: Half, stage: *mut u8) -> Grid {
        let before = half as usize * task.tokens.len() * self.row_bytes(Half::Keys);
        Grid { start: stage.wrapping_add(before), stride: self.row_bytes(half) }
    }
}

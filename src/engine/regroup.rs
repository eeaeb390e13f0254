//! A block whose tiles lie over each other's sources, as when small blocks are joined or token-major ones packed.
//!
//! The fast way needs no more scratch than a tile does:
//!
//! ```text
//! for each tile of the destination:
//!     swap rows until all of its own lie where it will be, in order
//!     pack it there, by its schedule
//! ```
//!
//! It takes fused, plain rows of whole cache lines, and a tile with a schedule: `swaps` has the rules. The general way
//! saves every tile of the block to scratch, and then restores them all.

use super::task::Block;
use super::worker::Worker;
use crate::arch::Grid;

impl Worker<'_> {
    /// # Safety
    ///
    /// The block must be valid, and the scratch that its regrouping needs must have been reserved.
    pub(super) unsafe fn regroup(&mut self, block: &Block) {
        let route = block.route;
        let scratch = self.prepare(route, usize::MAX, block.regrouping.scratch_bytes(route));
        self.settle();
        if let Some(swaps) = block.regrouping.swaps.as_ref() {
            let runs =
                Grid { start: block.runs().next().expect("a block has memory").start, stride: swaps.bytes };
            for (tile, pairs) in (Block { route: &swaps.route, ..*block }).tiles().zip(&swaps.pairs) {
                // SAFETY: the runs fill the block without gaps. Once they are swapped, the tile is the route's source.
                unsafe {
                    (route.kernels.swap)(runs, pairs, &mut self.traffic);
                    self.rewrite(&tile);
                }
            }
            return;
        }
        let tile_bytes = route.to.shape().block_size * route.token_bytes();
        let staged = || {
            block.tiles().enumerate().map(|(index, tile)| (tile, scratch.wrapping_add(index * tile_bytes)))
        };
        // SAFETY: each tile has a stage of its own, and nothing is written until all are staged.
        unsafe {
            staged().for_each(|(tile, stage)| self.save(&tile, stage));
            // What was staged last is the likeliest to be in the nearer caches.
            staged().rev().for_each(|(tile, stage)| self.restore(&tile, stage));
        }
    }
}

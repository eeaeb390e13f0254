//! Taking tiles through the kernels.
//!
//! A [`Route`] is all that can be decided once for a plan. A [`Task`] names some tiles to take along a route. A
//! [`Mover`] runs one thread's tasks, with a worker that owns that thread's traffic and scratch:
//!
//! ```text
//! for each task, a batch of its heads at a time:
//!     unless memory is found to be in cache: start prefetching the next batch
//!     for each tile of this batch:
//!         if it is whole, and only changes its order:
//!             make the kernel calls that its schedule lists
//!         else for its keys, and for its values:
//!             gather them into plain rows: unshuffle, cast, reorder, pad with zeros
//!             emit those rows in the destination's pattern
//! ```
//!
//! Two kinds of task go their own way: a block whose tiles lie over each other is put in order first (`regroup`), and
//! the very short runs of slots in a decode step are stored token by token (`scatter`).

// What a plan decides.
mod change;
mod numbers;
mod route;
mod schedule;
mod side;
mod swaps;
mod ways;

// The work, and what it takes.
mod prefetch;
mod scratch;
mod task;
mod worker;

// The ways to do it.
mod follow;
mod in_place;
mod mover;
mod out_of_place;
mod reference;
mod regroup;
mod scatter;
mod steps;

pub use change::Change;
pub use mover::Mover;
pub use route::{Cut, Route};
pub use scratch::Scratch;
pub use swaps::Regrouping;
pub use task::{Block, Slots, Store, Task, Tile};

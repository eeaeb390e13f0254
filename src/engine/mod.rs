//! Taking tiles through the kernels.
//!
//! A [`Route`] is all that can be decided once for a plan. A [`Task`] names some tiles to take along a route. An
//! [`Executor`] runs one thread's tasks, and owns that thread's traffic and scratch:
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
//! very short runs of slots, as in a decode step, are moved token by token (`scatter`).

mod cast;
mod executor;
mod general;
mod prefetch;
mod reference;
mod regroup;
mod route;
mod scatter;
mod schedule;
mod task;

pub use cast::Transform;
pub use executor::{Executor, Scratch};
pub use regroup::{Block, Regrouping};
pub use route::{Chunking, Route};
pub use scatter::Slots;
pub use task::{Leg, Saved, Store, Task, Tile};

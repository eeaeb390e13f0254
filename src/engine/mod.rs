//! Taking tiles through the kernels.
//!
//! A [`Route`] is all that can be decided once for a plan. A [`Task`] names some tiles to take along a route. A
//! [`Mover`] queues one thread's tasks, and hands each to its worker, which owns that thread's traffic and scratch.
//!
//! There is one fast way to move a tile, its `schedule`, and one general way, in `steps`.

// What a plan decides.
mod change;
mod numbers;
mod route;
mod schedule;
mod side;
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
mod steps;

pub use change::Change;
pub use mover::Mover;
pub use route::{Cut, Route};
pub use scratch::Scratch;
pub use task::{Block, Store, Task, Tile};

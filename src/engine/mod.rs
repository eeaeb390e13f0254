//! Taking tiles through the kernels.
//!
//! A [`Route`] is all that can be decided once for a plan. A [`Task`] names some tiles to take along a route. A
//! [`Mover`] runs one thread's tasks, and owns that thread's traffic and scratch meanwhile.
//!
//! There is one fast way to move a tile, its `schedule`, and one general way, in `steps`.

mod change;
mod in_place;
mod mover;
mod numbers;
mod out_of_place;
mod prefetch;
mod reference;
mod route;
mod schedule;
mod scratch;
mod side;
mod steps;
mod task;

pub use change::Change;
pub use mover::Mover;
pub use route::{Cut, Route};
pub use scratch::Scratch;
pub use task::{Block, Store, Task, Tile};

//! What kvpack is measured and checked on, shared by the `kvpack` program, the race of peers and
//! the examples. It is not a stable API.
//!
//! A [`Case`] turns a [`Model`] into a [`Recipe`]: what to convert into what, or to attend to. A [`Bench`] lays a recipe out in
//! memory at the size of a [`Workload`] and verifies backends on it. A [`Race`] times them beside the
//! [`Floor`]s.

mod case;
mod deck;
mod floor;
mod machine;
mod memory;
mod place;
mod queries;
mod race;
mod recipe;
mod rig;
mod workload;

pub use case::Case;
pub use floor::Floor;
pub use machine::{CpuCache, Machine};
use memory::Memory;
pub use queries::Queries;
pub use race::{Bench, Entrant, Race, Rounds, Timing, Touch};
pub use recipe::{Form, Lists, Recipe, Side, Within};
use rig::Rig;
pub use workload::{Model, Workload};

/// Why something could not be measured or checked.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// kvpack refused the recipe.
    #[error(transparent)]
    Refused(#[from] kvpack::Error),

    /// The workload does not fit this machine.
    #[error("cannot allocate another {} MiB: use fewer layers or a smaller workload", bytes >> 20)]
    OutOfMemory { bytes: usize },

    /// The threads of the floors could not be started.
    #[error("cannot start threads")]
    Threads(#[from] rayon::ThreadPoolBuildError),

    /// A backend wrote something that the reference did not.
    #[error(
        "{backend} differs from the reference at byte {offset} of layer {layer}'s {side}: {found:#04x}, not {expected:#04x}"
    )]
    Differs {
        backend: kvpack::Backend,
        side: &'static str,
        layer: usize,
        /// From the start of the buffer. A guard byte before it is negative.
        offset: isize,
        found: u8,
        expected: u8,
    },

    /// A backend's attention is further from the reference's than rounding explains.
    #[error("{backend}'s attention gives {found} at element {index}, and the reference's {expected}")]
    Inexact { backend: kvpack::Backend, index: usize, found: f32, expected: f32 },
}

impl Error {
    /// Whether the layout cannot hold the element type or the shape, so that there is nothing to run.
    pub fn is_unsuitable_layout(&self) -> bool {
        matches!(self, Self::Refused(kvpack::Error::LayoutElement { .. } | kvpack::Error::LayoutShape { .. }))
    }
}

/// The result of a harness call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

//! A model of what kvpack promises, for its tests, its fuzz targets and `kvpack check`.
//!
//! A [`Case`] describes one call. The oracle works out its result from the documented formulas, using
//! kvpack's types only as plain data, and [`Case::check`] compares every byte that kvpack could have touched.
//! A [`Step`] is the same for attention.

mod attention;
mod cache;
mod case;
mod choices;
mod damage;
mod generate;
mod memory;
mod numbers;
mod oracle;
mod requests;
mod run;

pub use attention::Step;
pub use cache::{Cache, Form};
pub use case::{Case, List, Runner, Target};
pub use generate::Family;
pub use memory::{Guarded, Placement, buffer, buffer_mut};
pub use numbers::{FP8, NARROW, Values, WIDE, convert, splitmix64};
pub use run::{Outcome, Reference, check_as_one_job};

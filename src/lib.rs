//! Packs an LLM's KV cache from the plain order that GPU prefill produces into the order that CPU
//! attention reads.
//!
//! A [`Format`] says where every element of a cache lies. A [`Plan`] is a checked pair of formats,
//! built once. A [`Request`] names the blocks to move, and a [`Job`] applies it to many layers.
//!
//! ```
//! use kvpack::{DType, Format, Layout, Order, Plan, Shape, half::bf16};
//!
//! let shape = Shape { blocks: 16, heads: 8, block_size: 64, key_dim: 128, value_dim: 128 };
//! let format = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
//! let mut cache = vec![bf16::ZERO; format.elements()];
//!
//! Plan::pack(format, Layout::Amx)?.run_in_place(&mut cache, &[3, 0, 7])?;
//! # Ok::<(), kvpack::Error>(())
//! ```
//!
//! Everything is checked before the first write: after an [`Error`] the cache is unchanged.

// Each module may use only those above it, and `error`, which names the public enums.
#[path = "../kernels/layouts.rs"]
mod layouts;

#[path = "../kernels/pattern.rs"]
mod pattern;

mod tuning;

mod format;

mod arch;

mod engine;

mod select;

mod plan;

mod job;

mod error;

pub use error::{Error, Result};
pub use format::{DType, Element, Format, Layout, Order, Rotary, Shape, Strides};
pub use half;
#[doc(hidden)]
pub use job::outline;
pub use job::{Buffer, BufferMut, Job, Piece, Request};
pub use plan::{Cast, Plan, PlanBuilder, heads_of_rank};
pub use select::{Backend, Selection};
pub use tuning::Stores;

#[cfg(doctest)]
#[doc = include_str!("../docs/layouts.md")]
struct Layouts;

#[cfg(doctest)]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

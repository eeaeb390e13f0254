//! Packs an LLM's KV cache from the plain order that GPU prefill produces into the order that CPU
//! attention reads, and reads that order too.
//!
//! A [`Format`] says where every element of a cache lies. A [`Plan`] is a checked pair of formats,
//! built once. A [`Request`] names the blocks to move, and a [`Job`] applies it to many layers.
//! [`Attention`] is decode attention over a cache of any format.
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
//!
//! The [guide](guide::rust) has a short program for each situation, and [layouts](guide::layouts) gives the
//! exact order of the bytes.

// Each module may use only those above it, and `error`, which names the public enums.
#[path = "../kernels/layouts.rs"]
mod layouts;

#[path = "../kernels/pattern.rs"]
mod pattern;

mod tuning;

mod format;

mod request;

mod arch;

mod engine;

mod select;

mod plan;

mod attention;

mod job;

mod error;

pub use attention::{Attention, AttentionBuilder, Batch};
pub use error::{Error, ErrorKind, Result};
pub use format::{DType, Element, Format, Half, Layout, Order, Rotary, Shape, Strides};
pub use half;
pub use job::{Buffer, BufferMut, Job, Piece};
pub use plan::{Cast, Plan, PlanBuilder, heads_of_rank};
pub use request::{Id, Request, Tokens};
pub use select::{Backend, Selection};
pub use tuning::Stores;

/// For running a plan with kernels of your own, as kvpack's Python package does on a GPU.
///
/// A [`DryRun`](offload::DryRun) makes every check of a [`Job`] on bare addresses, and gives each layer's
/// [`Moves`](offload::Moves). [`Format::element_offset`] says where the tokens that they name lie.
pub mod offload {
    pub use crate::format::Fp8;
    pub use crate::job::DryRun;
    pub use crate::request::{Move, Moves};
}

/// The manual's pages on layouts and on Rust.
#[cfg(all(doc, not(doctest)))]
pub mod guide {
    #[doc = include_str!(concat!(env!("OUT_DIR"), "/layouts.md"))]
    pub mod layouts {}

    #[doc = include_str!(concat!(env!("OUT_DIR"), "/rust.md"))]
    pub mod rust {}
}

#[cfg(doctest)]
#[doc = include_str!("../docs/layouts.md")]
struct Layouts;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/crate.md")]
struct CrateReadme;

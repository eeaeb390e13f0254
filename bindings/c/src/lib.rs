//! The C interface of kvpack. Each module checks C's arguments and calls the Rust library.
//!
//! The comments on public items become `include/kvpack.h`, so they are written for C programmers.

#![allow(non_camel_case_types, reason = "items have the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the top of the header has the one contract of every function")]

#[cfg(not(panic = "unwind"))]
compile_error!("the C interface turns a panic into a status, which needs panic = \"unwind\"");

mod arguments;
mod attention;
mod backend;
mod buffer;
mod format;
mod job;
mod options;
mod plan;
mod request;
mod status;
mod version;

//! Everything that the generator is made of. `build.rs` runs it, and `print.rs` shows what it writes.

pub mod generator;
pub mod isa;
#[allow(dead_code, reason = "the library reads the names")]
mod layouts;
mod pattern;

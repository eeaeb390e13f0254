//! What the generator needs to know of each instruction set.

mod amx;
mod avx2;
mod avx512;
mod neon;
mod sse;

pub use amx::ISA as AMX;

/// Those that are written as Rust.
pub const ALL: [Isa; 4] = [avx512::ISA, avx2::ISA, sse::ISA, neon::ISA];

pub type Store = fn(address: &str, vector: &str) -> String;

/// How to spell a network's steps with `std::arch`. A vector is one or more 16-byte lanes.
pub struct Isa {
    pub name: &'static str,
    /// As in `target_arch`.
    pub arch: &'static str,
    pub lanes: usize,
    /// Loads a vector from equal fragments at these addresses.
    pub load: fn(addresses: &[String]) -> String,
    pub store: Store,
    /// The store that bypasses the caches. With one, patches are made to fill whole cache lines.
    pub stream: Option<Store>,
    /// Within each lane, interleaves units of `bytes` from the low or the high halves of two vectors.
    pub zip: fn(bytes: usize, high: bool, a: &str, b: &str) -> String,
    /// Picks whole lanes from two vectors, counting on from the first into the second.
    pub pick: fn(lanes: &[usize], a: &str, b: &str) -> String,
}

/// The x86 interleaves differ between vector widths only in their prefix.
fn x86_zip(prefix: &str, bytes: usize, high: bool, a: &str, b: &str) -> String {
    format!("{prefix}_unpack{}_epi{}({a}, {b})", if high { "hi" } else { "lo" }, 8 * bytes)
}

fn no_pick(_: &[usize], _: &str, _: &str) -> String {
    unreachable!("a vector of one lane has nothing to pick")
}

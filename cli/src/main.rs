//! The `kvpack` program as a binary.

use kvpack_cli::Allocator;

// Rust allocates before `main`.
#[global_allocator]
static ALLOCATOR: Allocator<true> = Allocator;

fn main() {
    kvpack_cli::run(std::env::args_os(), None)
}

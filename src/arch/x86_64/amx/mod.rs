//! The `amx` backend: tiles multiply in attention. In packing they gather and scatter rows for AVX-512 to shuffle.

mod detect;
mod kernels;
mod probe;
mod product;

pub use probe::enable;

use crate::arch::Kernels;

pub fn kernels() -> Result<&'static Kernels, &'static str> {
    probe::available().map(|()| &kernels::KERNELS)
}

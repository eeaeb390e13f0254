//! The `amx` backend: tiles gather and scatter strided rows, and AVX-512 shuffles the lanes.

mod detect;
mod kernels;
mod probe;

pub use probe::enable;

use crate::arch::Kernels;

pub fn kernels() -> Result<&'static Kernels, &'static str> {
    probe::available().map(|()| &kernels::KERNELS)
}

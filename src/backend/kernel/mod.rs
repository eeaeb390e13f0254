//! What a vector backend provides, and the loops that all of them share.
//!
//! Every kernel is `unsafe` on the same terms: the CPU has the backend's features and setup, the memory that its
//! argument describes is valid, and source and destination do not overlap unless it says that they may.

pub mod cast;
pub mod element;
mod hint;
pub mod lanes;
mod pattern;
pub mod rows;
mod setup;
pub mod shuffle;
mod traffic;

pub use pattern::{Direction, Pattern};
pub use rows::Rows;
#[cfg(kvpack_amx)]
pub use setup::Saved;
pub use setup::{Setup, SetupGuard};
pub use shuffle::{Area, Patch, Shuffle, ShuffleKernel};
pub use traffic::{Meter, Runs, Traffic};

use crate::DType;

/// The bytes in a cache line.
pub const LINE: usize = 64;

pub type RowsKernel = unsafe fn(&Rows, &mut Traffic);

/// A backend's kernels. A reference to them is handed out only once the CPU is known to run them.
#[derive(Debug)]
pub struct Kernels {
    /// In order of preference.
    pub shuffles: &'static [&'static [Shuffle]],
    pub copy: RowsKernel,
    /// A copy with streaming stores, for destination rows that are whole cache lines.
    pub stream: Option<RowsKernel>,
    pub cast: fn(from: DType, to: DType) -> RowsKernel,
    /// For [`finish_draining`](Self::finish_draining). `None` where there are no streaming stores.
    pub flush: Option<unsafe fn(&mut Traffic)>,
    /// Must be in force on the thread that runs any of these.
    pub setup: Option<Setup>,
}

impl Kernels {
    /// Streams out all that the traffic still holds. It is `unsafe` on the kernels' terms.
    pub unsafe fn finish_draining(&self, traffic: &mut Traffic) {
        if let Some(flush) = self.flush.filter(|_| traffic.is_draining()) {
            // SAFETY: the terms are the same.
            unsafe { flush(traffic) };
        }
    }
}

/// Has the compiler align the kernel's stack frame, and with it any vector that is spilled there. Otherwise a few
/// threads in a hundred have a spill that straddles two pages, which can halve the speed.
#[inline(always)]
fn align_frame() {
    #[cfg(target_arch = "x86_64")]
    std::hint::black_box(&mut std::mem::MaybeUninit::<std::arch::x86_64::__m512i>::uninit());
}

/// Memory in some [`Pattern`], with the stride in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub start: *mut u8,
    pub stride: usize,
}

impl Grid {
    /// The arithmetic wraps, so a stride may be negative.
    #[inline(always)]
    pub fn at(self, strides: usize, bytes: usize) -> *mut u8 {
        self.start.wrapping_add(strides.wrapping_mul(self.stride)).wrapping_add(bytes)
    }

    /// The grid that starts at an element of `size` bytes.
    #[inline(always)]
    pub fn starting_at(self, pattern: Pattern, size: usize, token: usize, channel: usize) -> Self {
        let (strides, elements) = pattern.locate(token, channel);
        Self { start: self.at(strides, elements * size), ..self }
    }

    /// Like [`skip`](Self::skip), but hidden from the optimiser, which would otherwise work out the offset of
    /// every row of a patch ahead of the loop, and reload each one from the stack.
    #[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
    #[inline(always)]
    pub fn anchor(self, row: usize) -> Self {
        let mut address = self.at(row, 0).expose_provenance();
        // SAFETY: the assembly is empty.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags))
        };
        Self { start: std::ptr::with_exposed_provenance_mut(address), ..self }
    }

    /// The rows from `row` on.
    #[inline(always)]
    pub fn skip(self, row: usize) -> Self {
        Self { start: self.at(row, 0), ..self }
    }
}

/// A register that moves bytes. Its methods are `unsafe` on the kernels' terms.
pub trait Vector: Copy {
    const BYTES: usize;

    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);

    /// Stores past the caches, if the backend can. `to` is aligned to the vector.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: the terms are the same.
        unsafe { self.store(to) }
    }
}

//! The `portable` backend: the generic loops, for any CPU and any shape.

use multiversion::multiversion;

use super::generic::cast::cast_table;
use super::generic::element::{Narrow, Widen};
use super::generic::lanes::intrinsics;
use super::generic::table::look_up_singly;
use super::generic::{self, Vector};
use super::{Kernels, Quantizer, Rows, Traffic};

pub const KERNELS: Kernels = Kernels {
    shuffles: &[],
    edge: generic::edges::shuffle,
    into_pairs: None,
    copy,
    swap: generic::rows::swap::<Bytes>,
    cast: cast_table!(cast),
    look_up: [look_up_singly::<1>, look_up_singly::<2>, look_up_singly::<4>],
    streaming: None,
    attention: attention::KERNELS,
    setup: None,
};

generic::product::compile_attention!(generic::floats::Four);

/// Whatever the compiler moves 32 bytes with. Every CPU has it.
type Bytes = [u8; 32];

impl Vector for Bytes {
    const BYTES: usize = 32;

    intrinsics! {
        fn load(from: *const u8) -> Self { from.cast::<Self>().read() }
        fn store(self, to: *mut u8) { to.cast::<Self>().write(self) }
    }
}

/// # Safety
///
/// `rows` must be valid.
#[multiversion(targets("x86_64+avx2", "x86+sse2"))]
unsafe fn copy(rows: &Rows, traffic: &mut Traffic) {
    // SAFETY: the rows are valid, and every CPU has `Bytes`.
    unsafe { generic::rows::copy::<Bytes, false>(rows, traffic) }
}

/// # Safety
///
/// `rows` must be valid.
#[multiversion(targets("x86_64+avx2", "x86_64+sse4.1", "x86+sse2"))]
unsafe fn cast<From: Widen, To: Narrow>(rows: &Rows, quantizer: &Quantizer, traffic: &mut Traffic) {
    // SAFETY: the rows are valid, and every CPU has `u32`.
    unsafe { generic::cast::cast::<u32, From, To>(rows, *quantizer, traffic) }
}

//! The `neon` backend: generated shuffles and table look-ups, with the portable copies and casts, which compile to NEON too.

use std::arch::aarch64::*;

use super::generic::Vector;
use super::generic::lanes::intrinsics;
use super::generic::patches::{Patch, patches};
use super::generic::table::{self, Bytes};
use super::{Area, Grid, Kernels, Rows, Shuffle, Table, Traffic, portable};
use crate::pattern::{Axis, Direction, Pattern};

static KERNELS: Kernels = Kernels {
    shuffles: &[SHUFFLES],
    look_up: [look_up::<1>, look_up::<2>, look_up::<4>],
    ..portable::KERNELS
};

pub fn kernels() -> Result<&'static Kernels, &'static str> {
    if std::arch::is_aarch64_feature_detected!("neon") { Ok(&KERNELS) } else { Err("the CPU lacks NEON") }
}

/// # Safety
///
/// The CPU must have NEON, and the arguments must suit [`patches`].
#[target_feature(enable = "neon")]
unsafe fn shuffle<P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
    // SAFETY: the patches need only NEON, and the caller vouches for the area.
    unsafe { patches::<P, STREAM>(area, traffic) }
}

/// # Safety
///
/// The CPU must have NEON, and the rows must suit [`table::look_up`].
#[target_feature(enable = "neon")]
unsafe fn look_up<const SIZE: usize>(rows: &Rows, table: &Table, traffic: &mut Traffic) {
    // SAFETY: the vector needs only NEON, and the caller vouches for the rows.
    unsafe { table::look_up::<uint8x16_t, SIZE>(rows, table, traffic) }
}

include!(concat!(env!("OUT_DIR"), "/neon.rs"));

impl Vector for uint8x16_t {
    const BYTES: usize = 16;

    intrinsics! {
        fn load(from: *const u8) -> Self { vld1q_u8(from) }
        fn store(self, to: *mut u8) { vst1q_u8(to, self) }
    }
}

impl Bytes for uint8x16_t {
    intrinsics! {
        fn repeat(byte: u8) -> Self { vdupq_n_u8(byte) }
        fn repeat_lane(lane: &[u8; 16]) -> Self { vld1q_u8(lane.as_ptr()) }
        fn bit_and(self, other: Self) -> Self { vandq_u8(self, other) }
        fn bit_or(self, other: Self) -> Self { vorrq_u8(self, other) }
        fn bit_xor(self, other: Self) -> Self { veorq_u8(self, other) }
        fn subtract(self, other: Self) -> Self { vsubq_u8(self, other) }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self { vbslq_u8(vceqq_u8(self, other), then, otherwise) }
        fn pick(self, indices: Self) -> Self { vqtbl1q_u8(self, indices.bit_and(Self::repeat(0x8f))) }
        fn zip_bytes(self, other: Self) -> [Self; 2] { [vzip1q_u8(self, other), vzip2q_u8(self, other)] }
        fn zip_pairs(self, other: Self) -> [Self; 2] {{
            let (a, b) = (vreinterpretq_u16_u8(self), vreinterpretq_u16_u8(other));
            [vreinterpretq_u8_u16(vzip1q_u16(a, b)), vreinterpretq_u8_u16(vzip2q_u16(a, b))]
        }}
        // One lane is dealt its own bytes.
        fn permute(self, _order: &[u32; 16]) -> Self { self }
    }
}

//! The `neon` backend: generated shuffles, with the portable copies and casts, which compile to NEON too.

use std::arch::aarch64::*;

use super::generic::patches::{Patch, patches};
use super::{Area, Grid, Kernels, Shuffle, Traffic, portable};
use crate::pattern::{Axis, Direction, Pattern};

static KERNELS: Kernels = Kernels { shuffles: &[SHUFFLES], ..portable::KERNELS };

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

include!(concat!(env!("OUT_DIR"), "/neon.rs"));

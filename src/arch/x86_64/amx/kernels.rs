//! The table of the C kernels in `kernels/amx/`. What they do not cover is the `avx512` backend's.

use crate::arch::generic::patches::Patch;
use crate::arch::setup::Saved;
use crate::arch::x86_64::{avx2, avx512};
use crate::arch::{Grid, Kernels, Pacer, Rows, Setup, Shuffle, Traffic};
use crate::pattern::{Axis, Direction, Pattern};
use crate::tuning::TICK_COPIED;

/// A patch is this many rows of [`ROW_BYTES`].
const ROWS: usize = 32;
const ROW_BYTES: usize = 64;

pub static KERNELS: Kernels = Kernels {
    shuffles: &[SHUFFLES, avx512::SHUFFLES, avx2::SHUFFLES, avx2::sse::SHUFFLES],
    copy,
    attention: super::product::ATTENTION,
    setup: Some(Setup { from_rows: ROWS, enter: kvpack_amx_enter, leave: kvpack_amx_leave }),
    ..avx512::KERNELS
};

unsafe extern "C" {
    fn kvpack_amx_enter(saved: *mut Saved);
    fn kvpack_amx_leave(saved: *const Saved);
    fn kvpack_amx_copy(from: *const u8, from_stride: usize, to: *mut u8, to_stride: usize);
}

/// Declares each C function as a [`Patch`], and lists them all.
macro_rules! shuffles {
    ($($name:ident: $direction:ident $pattern:expr => $function:ident;)+) => {
        const SHUFFLES: &[Shuffle] = &[$(Shuffle::of::<$name>(avx512::shuffle::<$name, false>, None)),+];
        $(
            struct $name;

            impl Patch for $name {
                const PATTERN: Pattern = $pattern;
                const DIRECTION: Direction = Direction::$direction;
                const SIZE: usize = 2;
                const TOKENS: usize = ROWS;
                const CHANNELS: usize = ROW_BYTES / Self::SIZE;

                #[inline(always)]
                unsafe fn apply<const STREAM: bool>(from: Grid, to: Grid) {
                    unsafe extern "C" {
                        fn $function(from: *const u8, from_stride: usize, to: *mut u8, to_stride: usize);
                    }
                    // SAFETY: the caller vouches for the patch, and that it can run, so tiles are set up.
                    unsafe { $function(from.start, from.stride, to.start, to.stride) }
                }
            }
        )+
    };
}

const KEY_PANELS: Pattern = Pattern { columns: Axis::Tokens, width: Some(16), group: 2 };
const VALUE_PANELS: Pattern = Pattern { columns: Axis::Channels, width: Some(16), group: 2 };

shuffles! {
    PackColumns: Pack Pattern::TRANSPOSED => kvpack_amx_transpose;
    UnpackColumns: Unpack Pattern::TRANSPOSED => kvpack_amx_transpose;
    PackKeys: Pack KEY_PANELS => kvpack_amx_pack_keys;
    UnpackKeys: Unpack KEY_PANELS => kvpack_amx_unpack_keys;
    PackValues: Pack VALUE_PANELS => kvpack_amx_pack_values;
    UnpackValues: Unpack VALUE_PANELS => kvpack_amx_unpack_values;
}

/// Copies whole patches of rows with tiles.
///
/// # Safety
///
/// It must be able to run, and `rows` must be valid.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn copy(rows: &Rows, mut traffic: &mut Traffic) {
    let Rows { mut from, mut to, mut count, bytes } = *rows;
    // SAFETY: tiles are set up for this many rows, and each patch lies within the rows.
    unsafe {
        while count >= ROWS && bytes.is_multiple_of(ROW_BYTES) {
            for column in (0..bytes).step_by(ROW_BYTES) {
                kvpack_amx_copy(from.at(0, column), from.stride, to.at(0, column), to.stride);
                traffic.tick(ROWS * ROW_BYTES / TICK_COPIED);
            }
            (from, to, count) = (from.skip(ROWS), to.skip(ROWS), count - ROWS);
        }
        (avx512::KERNELS.copy)(&Rows { from, to, count, bytes }, traffic);
    }
}

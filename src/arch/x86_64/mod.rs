//! The x86-64 vector backends.

#[cfg(kvpack_amx)]
pub mod amx;
pub mod avx2;
pub mod avx512;
mod bf16;
#[cfg(kvpack_emulated)]
pub mod emulated;

/// Compiles the generic loops for a width of vector, with the features that it needs. `BASE` is their table.
macro_rules! compile_kernels {
    ($vector:ty, $floats:ty, $features:literal $(, then $narrower:expr)?) => {
        generic::product::compile_attention!(#[target_feature(enable = $features)] $floats $(, then $narrower)?);

        const BASE: Kernels = Kernels {
            shuffles: &[],
            edge: generic::edges::shuffle,
            into_pairs: None,
            copy: copy::<false>,
            swap,
            cast: generic::cast::cast_table!(cast),
            look_up: [look_up::<1>, look_up::<2>, look_up::<4>],
            streaming: Some(crate::arch::Streaming { copy: copy::<true>, sender }),
            attention: attention::KERNELS,
            setup: None,
        };

        /// # Safety
        ///
        /// The CPU must have these features, and the arguments must suit [`generic::patches::patches`].
        #[target_feature(enable = $features)]
        pub unsafe fn shuffle<P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
            // SAFETY: the features are those of the vector, and the caller vouches for the area.
            unsafe { generic::patches::patches::<P, STREAM>(area, traffic) }
        }

        /// # Safety
        ///
        /// The CPU must have these features, and the rows must suit [`generic::rows::copy`].
        #[target_feature(enable = $features)]
        unsafe fn copy<const STREAM: bool>(rows: &Rows, traffic: &mut Traffic) {
            // SAFETY: the features are those of the vector, and the caller vouches for the rows.
            unsafe { generic::rows::copy::<$vector, STREAM>(rows, traffic) }
        }

        /// # Safety
        ///
        /// The CPU must have these features, and the arguments must suit [`generic::rows::swap`].
        #[target_feature(enable = $features)]
        unsafe fn swap(runs: Grid, pairs: &[[u16; 2]], traffic: &mut Traffic) {
            // SAFETY: the features are those of the vector, and the caller vouches for the runs.
            unsafe { generic::rows::swap::<$vector>(runs, pairs, traffic) }
        }

        /// # Safety
        ///
        /// The CPU must have these features, and the rows must be valid.
        #[target_feature(enable = $features)]
        unsafe fn cast<From: generic::element::Widen, To: generic::element::Narrow>(
            rows: &Rows,
            quantizer: &crate::arch::Quantizer,
            traffic: &mut Traffic,
        ) {
            // SAFETY: the features are those of the vector, and the caller vouches for the rows.
            unsafe { generic::cast::cast::<$vector, From, To>(rows, *quantizer, traffic) }
        }

        /// # Safety
        ///
        /// The CPU must have these features, and the rows must suit [`generic::table::look_up`].
        #[target_feature(enable = $features)]
        unsafe fn look_up<const SIZE: usize>(rows: &Rows, table: &crate::arch::Table, traffic: &mut Traffic) {
            // SAFETY: the features are those of the vector, and the caller vouches for the rows.
            unsafe { generic::table::look_up::<$vector, SIZE>(rows, table, traffic) }
        }

        /// # Safety
        ///
        /// The CPU must have these features.
        #[target_feature(enable = $features)]
        unsafe fn sender(traffic: &mut Traffic, bursts: usize) {
            // SAFETY: the features are those of the vector.
            unsafe { traffic.send_with::<$vector>(bursts) }
        }
    };
}
use compile_kernels;

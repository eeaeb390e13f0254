//! The x86-64 vector backends.

pub mod avx2;
pub mod avx512;

/// Compiles the shared loops for a vector type, with the features that it needs.
macro_rules! compile_kernels {
    ($vector:ty, $features:literal) => {
        #[target_feature(enable = $features)]
        pub unsafe fn shuffle<P: Patch, const STREAM: bool>(area: &Area, traffic: &mut Traffic) {
            // SAFETY: the terms are the same.
            unsafe { kernel::shuffle::patches::<$vector, P, STREAM>(area, traffic) }
        }

        #[target_feature(enable = $features)]
        unsafe fn copy<const STREAM: bool>(rows: &Rows, traffic: &mut Traffic) {
            // SAFETY: the terms are the same.
            unsafe { kernel::rows::copy::<$vector, STREAM>(rows, traffic) }
        }

        #[target_feature(enable = $features)]
        unsafe fn cast<From: kernel::element::Widen, To: kernel::element::Narrow>(
            rows: &Rows,
            traffic: &mut Traffic,
        ) {
            // SAFETY: the terms are the same.
            unsafe { kernel::cast::cast::<$vector, $vector, From, To>(rows, traffic) }
        }

        #[target_feature(enable = $features)]
        unsafe fn flush(traffic: &mut Traffic) {
            // SAFETY: the terms are the same.
            unsafe { traffic.flush::<$vector>() }
        }
    };
}
use compile_kernels;

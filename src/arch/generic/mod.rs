//! The loops that all backends share, generic over the vector.

pub mod attention;
pub mod cast;
pub mod edges;
pub mod element;
pub mod floats;
pub mod lanes;
pub mod lookahead;
pub mod matrix;
pub mod patches;
pub mod product;
pub mod rows;
pub mod scatter;
pub mod table;

/// A register that moves bytes.
pub trait Vector: Copy {
    const BYTES: usize;

    /// # Safety
    ///
    /// The CPU must have this vector, and `BYTES` must be readable at `from`.
    unsafe fn load(from: *const u8) -> Self;

    /// # Safety
    ///
    /// The CPU must have this vector, and `BYTES` must be writable at `to`.
    unsafe fn store(self, to: *mut u8);

    /// Stores past the caches, if the backend can.
    ///
    /// # Safety
    ///
    /// As for `store`, and `to` must be aligned to the vector.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        // SAFETY: streaming asks for more than storing does.
        unsafe { self.store(to) }
    }
}

/// Has the compiler align the kernel's stack frame, and with it any vector that is spilled there. Otherwise a few
/// threads in a hundred have a spill that straddles two pages, which can halve the speed.
#[inline(always)]
fn align_frame() {
    #[cfg(target_arch = "x86_64")]
    std::hint::black_box(&mut std::mem::MaybeUninit::<std::arch::x86_64::__m512i>::uninit());
}

//! Prefetch instructions, and how far the CPU heeds them.

/// Asks for a line to be brought into the second-level cache, which leaves the first to the current tile.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // Elsewhere the hardware prefetcher is left to itself, until a measurement shows better.
    let _ = address;
}

/// Asks for a line to be brought into the first-level cache.
#[inline(always)]
pub fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Whether the CPU ignores many prefetches while memory is busy, and does so less when they are repeated.
///
/// Zen 4 does. AMD's later cores, which also have AVX-512, are taken to do the same.
pub fn drops_prefetches() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

        // CPUID traps to the hypervisor, so its answer is kept. A forked child could inherit a held lock.
        static VENDOR: AtomicU32 = AtomicU32::new(0);
        if VENDOR.load(Relaxed) == 0 {
            VENDOR.store(std::arch::x86_64::__cpuid(0).ebx, Relaxed);
        }
        VENDOR.load(Relaxed).to_le_bytes() == *b"Auth" && is_x86_feature_detected!("avx512f")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

//! Hints to the CPU and to the compiler.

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

/// How often this CPU is asked for each line.
pub fn prefetch_tries() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

        // CPUID traps to the hypervisor, so its answer is kept. A forked child could inherit a held lock.
        static VENDOR: AtomicU32 = AtomicU32::new(0);
        if VENDOR.load(Relaxed) == 0 {
            VENDOR.store(std::arch::x86_64::__cpuid(0).ebx, Relaxed);
        }
        if VENDOR.load(Relaxed).to_le_bytes() == *b"Auth" {
            return crate::tuning::AMD_FETCH_TRIES;
        }
    }
    1
}

/// The same number, hidden from the optimiser. That would otherwise work out every multiple of a stride ahead of a
/// loop, or unroll one that runs once, and reload it all from the stack.
#[inline(always)]
#[allow(unused_mut)]
pub fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// The same address, likewise.
#[inline(always)]
pub fn opaque_address(address: *mut u8) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(opaque(address.expose_provenance()))
}

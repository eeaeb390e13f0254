//! Hints to the CPU and to the compiler. None changes a result, so Miri, which runs no assembly, goes without them.

use crate::tuning::{Cpu, Distance};

/// Asks for a line to be brought into the second-level cache, which leaves the first to the current tile.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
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
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Whether this thread may read the time-stamp counter, as the probe and the system's clocks do. Linux can make that
/// fault.
///
/// Asking costs a twentieth of packing a block, so each thread asks once.
pub fn may_read_the_clock() -> bool {
    #[cfg(all(target_arch = "x86_64", target_os = "linux", not(miri)))]
    {
        use std::ffi::c_int;

        const PR_GET_TSC: c_int = 25;
        const PR_TSC_SIGSEGV: c_int = 2;
        unsafe extern "C" {
            fn prctl(option: c_int, ...) -> c_int;
        }
        thread_local! {
            static IS_ALLOWED: bool = {
                let mut mode: c_int = 0;
                // SAFETY: this option writes one `int` to the address, or fails and writes nothing.
                unsafe { prctl(PR_GET_TSC, &raw mut mode) };
                mode != PR_TSC_SIGSEGV
            };
        }
        IS_ALLOWED.with(|&is_allowed| is_allowed)
    }
    #[cfg(not(all(target_arch = "x86_64", target_os = "linux", not(miri))))]
    true
}

/// How far away the further of two bytes is, going by the time that loading them takes. Without a clock, it is far.
///
/// # Safety
///
/// Both must be mapped for reading. Their values are never used, so they may be uninitialised or being written.
pub unsafe fn distance(addresses: [*const u8; 2]) -> Distance {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        use std::arch::x86_64::{_mm_lfence, _rdtsc};

        if !may_read_the_clock() {
            return Distance::Memory;
        }
        // The first reading is dropped, since it is slowed by whatever ran before. It also fetches the loop's code:
        // unrolled, a miss on that during the reload would make cold data seem near.
        let near = (&raw const addresses).cast::<u8>();
        let (loads, mut times) = ([[near; 2], [near; 2], addresses, addresses], [0; 4]);
        for step in 0..opaque(4) {
            // SAFETY: every x86-64 CPU has these instructions. The caller vouches for its addresses, and the other
            // is on the stack.
            unsafe {
                for address in loads[step % 4] {
                    std::arch::asm!("cmp byte ptr [{}], 0", in(reg) address.expose_provenance() as u64, options(readonly, nostack));
                }
                _mm_lfence();
                times[step % 4] = _rdtsc();
                _mm_lfence();
            }
        }
        let [_, start, loaded, reloaded] = times;
        Distance::of_cycles(loaded.wrapping_sub(start).saturating_sub(reloaded.wrapping_sub(loaded)))
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    {
        let _ = addresses;
        Distance::Near
    }
}

/// Which of those that are tuned apart this is.
#[inline]
pub fn cpu() -> Cpu {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        use std::arch::x86_64::__cpuid;
        use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

        const ZEN_5: u32 = 26;
        // CPUID traps to the hypervisor, so its answer is kept. A forked child could inherit a held lock.
        static AMD_FAMILY: AtomicU32 = AtomicU32::new(u32::MAX);
        if AMD_FAMILY.load(Relaxed) == u32::MAX {
            let (is_amd, version) = (__cpuid(0).ebx.to_le_bytes() == *b"Auth", __cpuid(1).eax);
            AMD_FAMILY.store(if is_amd { (version >> 8 & 0xf) + (version >> 20 & 0xff) } else { 0 }, Relaxed);
        }
        match AMD_FAMILY.load(Relaxed) {
            0 => Cpu::Other,
            ZEN_5 => Cpu::Zen5,
            _ => Cpu::OtherAmd,
        }
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    Cpu::Other
}

/// The same number, hidden from the optimiser. That would otherwise work out every multiple of a stride ahead of a
/// loop, or unroll one that runs once, and reload it all from the stack.
#[inline(always)]
#[allow(unused_mut)]
pub fn opaque(mut value: usize) -> usize {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// The same address, likewise.
#[inline(always)]
pub fn opaque_address(address: *mut u8) -> *mut u8 {
    if cfg!(miri) {
        address
    } else {
        std::ptr::with_exposed_provenance_mut(opaque(address.expose_provenance()))
    }
}

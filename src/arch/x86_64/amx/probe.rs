//! Asks the CPU and Linux what [`detect`] needs to know.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::detect::{Cpu, Permission, TILE_DATA, detect, supports_tiles};
use crate::arch::x86_64::avx512;
#[cfg(kvpack_emulated)]
use crate::arch::x86_64::emulated;

const ARCH_GET_XCOMP_PERM: u64 = 0x1022;
const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;

static CPU: LazyLock<Cpu> = LazyLock::new(|| {
    let highest_leaf = cpuid(0, 0)[0];
    // Past its highest leaf, a CPU answers with another leaf's data.
    let cpuid = |leaf, subleaf| if leaf <= highest_leaf { cpuid(leaf, subleaf) } else { [0; 4] };
    let [_, palette_ebx, palette_ecx, _] = cpuid(0x1d, 1);
    Cpu {
        has_avx512: avx512::kernels().is_ok(),
        features: cpuid(7, 0)[3],
        xcr0: xcr0(),
        highest_palette: cpuid(0x1d, 0)[0],
        palette_ebx,
        palette_ecx,
    }
});

/// Linux never takes permission back, and a forked child keeps it.
static GRANTED: AtomicBool = AtomicBool::new(false);

/// Whether tiles can run now. This only reads.
pub fn available() -> Result<(), &'static str> {
    if !GRANTED.load(Ordering::Acquire) {
        supports_tiles(&CPU)?;
        let mut mask = 0u64;
        // SAFETY: this option writes one `u64` to the address.
        let status = unsafe { arch_prctl(ARCH_GET_XCOMP_PERM, &raw mut mask as u64) };
        detect(&CPU, if status == 0 { Permission::Mask(mask) } else { Permission::Error(-status) })?;
        GRANTED.store(true, Ordering::Release);
    }
    Ok(())
}

/// Like [`available`], but asks for permission if only that is missing.
pub fn enable() -> Result<(), &'static str> {
    available().or_else(|_| {
        supports_tiles(&CPU)?;
        // SAFETY: this option takes the number of a state component, and no address.
        match unsafe { arch_prctl(ARCH_REQ_XCOMP_PERM, TILE_DATA.ilog2().into()) } {
            0 => available(),
            status => detect(&CPU, Permission::Error(-status)),
        }
    })
}

fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    #[cfg(kvpack_emulated)]
    if emulated::tiles() {
        return emulated::cpuid(leaf, subleaf);
    }
    let answer = __cpuid_count(leaf, subleaf);
    [answer.eax, answer.ebx, answer.ecx, answer.edx]
}

fn xcr0() -> u64 {
    const OSXSAVE: u32 = 1 << 27;
    #[cfg(kvpack_emulated)]
    if emulated::tiles() {
        return emulated::xcr0();
    }
    // SAFETY: OSXSAVE says that XGETBV is enabled.
    if cpuid(1, 0)[2] & OSXSAVE != 0 { unsafe { _xgetbv(0) } } else { 0 }
}

/// Returns zero or a negated error number.
///
/// # Safety
///
/// `argument` must suit `option`.
unsafe fn arch_prctl(option: u64, argument: u64) -> i64 {
    const SYS_ARCH_PRCTL: i64 = 158;
    #[cfg(kvpack_emulated)]
    if emulated::tiles() {
        // SAFETY: the argument suits the option, which the emulator treats as Linux does.
        return unsafe { emulated::arch_prctl(option, argument) };
    }
    let status;
    // SAFETY: the caller's promise, and Linux's calling convention.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") SYS_ARCH_PRCTL => status,
            in("rdi") option,
            in("rsi") argument,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    status
}

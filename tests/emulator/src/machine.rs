//! The machine that an emulated build of kvpack sees: CPUID, XCR0 and Linux's tile permission.

use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

const XCR0_AVX512: u64 = 0b111 << 5;
const XCR0_TILE_CONFIG: u64 = 1 << 17;
const XCR0_TILE_DATA: u64 = 1 << TILE_DATA;
const TILE_DATA: u64 = 18;

const ARCH_GET_XCOMP_PERM: u64 = 0x1022;
const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;

static PERMITTED: AtomicBool = AtomicBool::new(false);

static HOST_XCR0: LazyLock<u64> = LazyLock::new(|| {
    if is_x86_feature_detected!("avx") {
        // SAFETY: AVX is only reported where the kernel has enabled XGETBV.
        unsafe { _xgetbv(0) }
    } else {
        0
    }
});

/// Whether AVX-512 instructions trap and are emulated. That takes a host with AVX2, whose registers
/// are the lower halves, and with the extensions that compilers assume of any AVX-512 CPU.
#[unsafe(export_name = "kvpack_emulator_emulates_avx512")]
pub extern "C" fn emulates_avx512() -> bool {
    *HOST_XCR0 & XCR0_AVX512 == 0
        && is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma")
}

/// Whether tile instructions trap and are emulated.
#[unsafe(export_name = "kvpack_emulator_emulates_tiles")]
pub extern "C" fn emulates_tiles() -> bool {
    *HOST_XCR0 & XCR0_TILE_CONFIG == 0
}

/// The host's CPUID as `[eax, ebx, ecx, edx]`, with Granite Rapids' AMX leaves where tiles are emulated.
#[unsafe(export_name = "kvpack_emulator_cpuid")]
pub extern "C" fn cpuid(leaf: u32, subleaf: u32, registers: &mut [u32; 4]) {
    let host = __cpuid_count(leaf, subleaf);
    let [eax, ebx, ecx, edx] = [host.eax, host.ebx, host.ecx, host.edx];
    *registers = match (emulates_tiles(), leaf, subleaf) {
        (true, 0, _) => [eax.max(0x1e), ebx, ecx, edx],
        (true, 7, 0) => [eax, ebx, ecx, edx | 1 << 22 | 1 << 24],
        (true, 0x1d, 0) => [1, 0, 0, 0],
        (true, 0x1d, 1) => [0x0400_2000, 0x0008_0040, 0x10, 0],
        _ => [eax, ebx, ecx, edx],
    };
}

/// The host's XCR0, with tile state enabled.
#[unsafe(export_name = "kvpack_emulator_xcr0")]
pub extern "C" fn xcr0() -> u64 {
    *HOST_XCR0 | XCR0_TILE_CONFIG | XCR0_TILE_DATA
}

/// Linux's `arch_prctl` for tile permission. Returns zero or a negated error number.
///
/// # Safety
///
/// For `ARCH_GET_XCOMP_PERM`, `argument` is the address of a writable `u64`.
#[unsafe(export_name = "kvpack_emulator_arch_prctl")]
pub unsafe extern "C" fn arch_prctl(option: u64, argument: u64) -> i64 {
    match (option, argument) {
        (ARCH_GET_XCOMP_PERM, address) => {
            let withheld = if tiles_permitted() { 0 } else { XCR0_TILE_DATA };
            // SAFETY: the caller gives an argument that suits the option.
            unsafe { (address as *mut u64).write(xcr0() & !withheld) };
            0
        }
        (ARCH_REQ_XCOMP_PERM, TILE_DATA) => {
            PERMITTED.store(true, Ordering::Release);
            0
        }
        _ => -i64::from(libc::EINVAL),
    }
}

pub(crate) fn tiles_permitted() -> bool {
    PERMITTED.load(Ordering::Acquire)
}

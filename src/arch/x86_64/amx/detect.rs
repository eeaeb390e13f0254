//! Whether tiles can run: a pure function of what the CPU and the kernel report.

const AMX_BF16: u32 = 1 << 22;
const AMX_TILE: u32 = 1 << 24;
/// State components, as bits of XCR0 and of Linux's permission mask.
const TILE_CONFIG: u64 = 1 << 17;
pub const TILE_DATA: u64 = 1 << 18;

const EINVAL: i64 = 22;
const ENOSPC: i64 = 28;

/// What CPUID and XCR0 report. A leaf that the CPU does not have reads as zero.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub has_avx512: bool,
    /// EDX of leaf 7.
    pub features: u32,
    pub xcr0: u64,
    /// EAX of leaf 0x1D.
    pub highest_palette: u32,
    /// EBX of leaf 0x1D, subleaf 1: the bytes in a row, then the number of tiles.
    pub palette_ebx: u32,
    /// ECX of the same: the rows in a tile.
    pub palette_ecx: u32,
}

/// What Linux answered about tile permission.
#[derive(Clone, Copy, Debug)]
pub enum Permission {
    /// The state components that the process may use.
    Mask(u64),
    /// The error number from reading or requesting it.
    Error(i64),
}

/// The first reason why the `amx` backend cannot run, if there is one.
pub fn detect(cpu: &Cpu, permission: Permission) -> Result<(), &'static str> {
    supports_tiles(cpu)?;
    match permission {
        Permission::Mask(mask) if mask & TILE_DATA != 0 => Ok(()),
        Permission::Mask(_) => Err("the process has not asked Linux for permission to use AMX"),
        Permission::Error(EINVAL) => Err("the kernel cannot grant AMX permission (Linux 5.16 or later can)"),
        Permission::Error(ENOSPC) => Err("Linux refused AMX permission: a thread's sigaltstack is too small"),
        Permission::Error(_) => Err("Linux refused AMX permission"),
    }
}

/// The part of [`detect`] that no request can change.
pub fn supports_tiles(cpu: &Cpu) -> Result<(), &'static str> {
    let (row_bytes, tiles, rows) =
        (cpu.palette_ebx & 0xffff, cpu.palette_ebx >> 16, cpu.palette_ecx & 0xffff);
    if cpu.features & (AMX_TILE | AMX_BF16) != AMX_TILE | AMX_BF16 {
        Err("this CPU lacks AMX-TILE or AMX-BF16")
    } else if cpu.xcr0 & (TILE_CONFIG | TILE_DATA) != TILE_CONFIG | TILE_DATA {
        Err("the kernel has not enabled AMX (Linux 5.16 or later does)")
    } else if cpu.highest_palette == 0 {
        Err("this CPU advertises AMX but offers no tile palette, as some virtual machines do")
    } else if row_bytes < 64 || rows < 16 || tiles < 8 {
        Err("this CPU's tile palette is smaller than 8 tiles of 16 rows of 64 bytes")
    } else if !cpu.has_avx512 {
        Err("it needs AVX-512 as well, which this CPU lacks")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const XEON: Cpu = Cpu {
        has_avx512: true,
        features: 0x03c0_0000,
        xcr0: 0x6_02e7,
        highest_palette: 1,
        palette_ebx: 0x0008_0040,
        palette_ecx: 0x10,
    };
    const GRANTED: Permission = Permission::Mask(0x6_02e7);

    #[test]
    fn a_xeon_with_permission_runs_tiles() {
        assert_eq!(detect(&XEON, GRANTED), Ok(()));
        assert_eq!(detect(&Cpu { highest_palette: 2, ..XEON }, GRANTED), Ok(()));
    }

    #[test]
    fn each_obstacle_is_named() {
        let no_palette = Cpu { highest_palette: 0, palette_ebx: 0, palette_ecx: 0, ..XEON };
        let old_kernel = Permission::Error(EINVAL);
        for (cpu, permission, reason) in [
            (Cpu { features: 0, xcr0: 0x2e7, ..no_palette }, Permission::Mask(0x2e7), "lacks AMX"),
            (Cpu { features: AMX_TILE, ..XEON }, GRANTED, "lacks AMX"),
            (Cpu { features: AMX_BF16, ..XEON }, GRANTED, "lacks AMX"),
            (Cpu { xcr0: 0x2e7, ..XEON }, old_kernel, "has not enabled AMX"),
            (Cpu { xcr0: 0x2_02e7, ..XEON }, GRANTED, "has not enabled AMX"),
            (no_palette, GRANTED, "no tile palette"),
            (Cpu { palette_ebx: 0x0008_0020, ..XEON }, GRANTED, "palette is smaller"),
            (Cpu { palette_ebx: 0x0002_0040, ..XEON }, GRANTED, "palette is smaller"),
            (Cpu { palette_ecx: 8, ..XEON }, GRANTED, "palette is smaller"),
            (Cpu { has_avx512: false, ..XEON }, GRANTED, "AVX-512"),
            (XEON, Permission::Mask(0x2_02e7), "has not asked"),
            (XEON, old_kernel, "cannot grant"),
            (XEON, Permission::Error(ENOSPC), "sigaltstack"),
            (XEON, Permission::Error(1), "refused"),
        ] {
            let answer = detect(&cpu, permission);
            assert!(answer.is_err_and(|text| text.contains(reason)), "{cpu:x?}, {permission:x?}: {answer:?}");
        }
    }
}

//! What real hardware refuses kills an emulated process too.

use std::arch::asm;

use libc::{SIGABRT, SIGILL, SIGSEGV};

use crate::{assert_dies, avx512_is_not_emulated, guard_page, permit_tiles, tiles_are_native};

/// Runs instructions with `rdi` as given and 64 in `rsi`.
macro_rules! run {
    ($rdi:expr, $($line:literal),+) => {{
        let rdi = $rdi;
        // SAFETY: touches only caller-saved registers and the test's own memory, or ends the process.
        unsafe { asm!($($line,)+ in("rdi") rdi, in("rsi") 64usize, clobber_abi("C")) }
    }};
}

/// Makes tiles 0 to 2 full, after `change` has had its way with the configuration.
fn configure(change: fn(&mut [u8; 64])) {
    let mut config = [0; 64];
    config[0] = 1;
    for tile in 0..3 {
        (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
    }
    change(&mut config);
    run!(config.as_ptr(), "ldtilecfg [rdi]");
}

macro_rules! fatal {
    ($skip:ident: $($name:ident: $signal:ident, $message:literal, $body:block)+) => {$(
        #[test]
        fn $name() {
            if !$skip() {
                assert_dies($signal, $message, || $body);
            }
        }
    )+};
}

fatal! { tiles_are_native:
    unconfigured_tile: SIGABRT, "tile 3 is not configured", {
        permit_tiles();
        configure(|_| ());
        run!(0usize, "tilezero tmm3");
    }
    released_tile: SIGABRT, "tile 0 is not configured", {
        permit_tiles();
        configure(|_| ());
        run!(0usize, "tilerelease", "tilezero tmm0");
    }
    tile_without_permission: SIGABRT, "has not asked for permission", {
        configure(|_| ());
        run!(0usize, "tilezero tmm0");
    }
    unknown_palette: SIGABRT, "there is no palette 2", { configure(|config| config[0] = 2) }
    reserved_byte: SIGABRT, "reserved byte 56", { configure(|config| config[56] = 1) }
    too_many_rows: SIGABRT, "17 rows of 64 bytes", { configure(|config| config[48] = 17) }
    rows_without_bytes: SIGABRT, "16 rows of 0 bytes", { configure(|config| config[16] = 0) }
    mismatched_product: SIGABRT, "do not form a matrix product", {
        permit_tiles();
        configure(|config| config[50] = 8);
        run!(0usize, "tdpbf16ps tmm0, tmm1, tmm2");
    }
    tile_store_into_a_guard_page: SIGSEGV, "", {
        permit_tiles();
        configure(|_| ());
        run!(guard_page().wrapping_sub(1023), "tilestored [rdi + rsi], tmm0");
    }
    unknown_tile_instruction: SIGABRT, "unknown instruction: `tdpbssd", { run!(0usize, "tdpbssd tmm0, tmm1, tmm2") }
    undefined_instruction: SIGILL, "", { run!(0usize, "ud2") }
}

fatal! { avx512_is_not_emulated:
    misaligned_streaming_store: SIGABRT, "misaligned streaming store", {
        run!(guard_page().wrapping_sub(96), "vmovntdq [rdi], zmm0");
    }
    load_from_a_guard_page: SIGSEGV, "", { run!(guard_page().wrapping_sub(63), "vmovdqu64 zmm0, [rdi]") }
    scalar_load_from_a_guard_page_inside_the_handler: SIGSEGV, "", {
        run!(guard_page(), "vpternlogd zmm0, zmm0, zmm0, 0xff", "mov al, [rdi]", "vzeroupper");
    }
    extension_that_kvpack_does_not_detect: SIGABRT, "unknown instruction: `vpermb", {
        run!(0usize, "vpermb zmm0, zmm1, zmm2");
    }
}

//! Shadow state follows the instructions that run natively. These hold on real AVX-512 too.

use std::arch::asm;

use kvpack_emulator::machine;

use crate::{guard_page, skipped_unless};

const ONES: u64 = u64::MAX;

fn no_avx512() -> bool {
    skipped_unless(machine::emulates_avx512() || is_x86_feature_detected!("avx512bw"), "this CPU lacks AVX2")
}

/// `zmm1`, after filling it with ones and running the lines with `rsi` as given.
macro_rules! zmm1_after {
    ($($line:literal),+) => { zmm1_after!($($line),+; 0usize) };
    ($($line:literal),+; $rsi:expr) => {{
        let (mut lanes, rsi) = ([0u64; 8], $rsi);
        // SAFETY: touches only caller-saved registers, the stack and the test's own memory.
        unsafe {
            asm!(
                "vpternlogd zmm1, zmm1, zmm1, 0xff", $($line,)+ "vmovdqu64 [rdi], zmm1", "vzeroupper",
                in("rdi") lanes.as_mut_ptr(), in("rsi") rsi, clobber_abi("C"),
            );
        }
        lanes
    }};
}

#[test]
fn vex_zeroes_the_upper_half_and_sse_keeps_it() {
    if no_avx512() {
        return;
    }
    let low_half = [ONES, ONES, ONES, ONES, 0, 0, 0, 0];
    assert_eq!(zmm1_after!("vpor ymm1, ymm1, ymm1"), low_half);
    assert_eq!(zmm1_after!("vpor ymm2, ymm1, ymm1"), [ONES; 8]);
    assert_eq!(zmm1_after!("vzeroupper"), [ONES, ONES, 0, 0, 0, 0, 0, 0]);
    assert_eq!(zmm1_after!("pxor xmm1, xmm1"), [0, 0, ONES, ONES, ONES, ONES, ONES, ONES]);
    assert_eq!(zmm1_after!("vmovdqa64 zmm17, zmm1", "vzeroupper", "vmovdqa64 zmm1, zmm17"), [ONES; 8]);
}

#[test]
fn no_instruction_goes_unseen_across_calls_and_long_loops() {
    if no_avx512() {
        return;
    }
    let low_half = [ONES, ONES, ONES, ONES, 0, 0, 0, 0];
    assert_eq!(zmm1_after!("call 2f", "jmp 3f", "2: vpor ymm1, ymm1, ymm1", "ret", "3:"), low_half);
    assert_eq!(zmm1_after!("mov ecx, 1000", "2: dec ecx", "jnz 2b", "vpor ymm1, ymm1, ymm1"), low_half);
    assert_eq!(
        zmm1_after!(
            "sub rsp, 4096",
            "vmovdqu64 [rsp], zmm1",
            "vzeroall",
            "vmovdqu64 zmm1, [rsp]",
            "add rsp, 4096"
        ),
        [ONES; 8]
    );
}

#[test]
fn masks_merge_zero_and_spare_memory() {
    if no_avx512() {
        return;
    }
    let last = guard_page().cast::<u64>().wrapping_sub(1);
    // SAFETY: the last eight bytes before the guard page are writable.
    unsafe { last.write(7) };
    let merged = zmm1_after!("mov eax, 1", "kmovb k1, eax", "vmovdqu64 zmm1 {{k1}}, [rsi]"; last);
    assert_eq!(merged, [7, ONES, ONES, ONES, ONES, ONES, ONES, ONES]);
    let zeroed =
        zmm1_after!("mov eax, 0x82", "kmovb k1, eax", "vpaddq zmm1 {{k1}}{{z}}, zmm1, [rsi]{{1to8}}"; last);
    assert_eq!(zeroed, [0, 6, 0, 0, 0, 0, 0, 6]);
}

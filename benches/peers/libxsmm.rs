//! Packing with libxsmm's kernels, which `peers.py` has it generate.

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::slice;

use crate::{BLOCK, TILE, Work};

/// What a unary kernel of libxsmm 2 takes. A transform reads only the first pointer of each operand.
#[repr(C)]
struct Operands {
    state: [*mut u8; 4],
    input: [*mut u8; 6],
    output: [*mut u8; 6],
}

/// One call of a kernel, between byte offsets. Those past the end of the tile go on into the scratch.
#[repr(C)]
pub struct Step {
    kernel: unsafe extern "C" fn(*const Operands),
    from: usize,
    to: usize,
}

#[repr(align(64))]
struct Scratch(MaybeUninit<[u8; TILE]>);

/// Runs the steps on each tile of the listed blocks. With `prefetch`, each asks for a part of the next tile.
///
/// # Safety
///
/// The work must be valid, and `steps` must hold `step_count` steps, at least one, that stay within the tile or the
/// scratch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn transform(steps: *const Step, step_count: usize, prefetch: bool, work: &Work) {
    let mut scratch = Scratch(MaybeUninit::uninit());
    let scratch = scratch.0.as_mut_ptr().cast::<u8>();
    let mut operands = Operands { state: [null_mut(); 4], input: [null_mut(); 6], output: [null_mut(); 6] };
    let part = TILE.div_ceil(step_count);
    // SAFETY: the caller's promise; the scratch is as large as a tile.
    unsafe {
        let ids = std::iter::repeat_n(slice::from_raw_parts(work.ids, work.count), work.repeats).flatten();
        let mut tiles = ids.flat_map(|id| (id * BLOCK..(id + 1) * BLOCK).step_by(TILE)).peekable();
        while let Some(tile) = tiles.next() {
            let address =
                |layer: *mut u8, at| if at < TILE { layer.add(tile + at) } else { scratch.add(at - TILE) };
            for (index, step) in slice::from_raw_parts(steps, step_count).iter().enumerate() {
                if let Some(next) = tiles.peek().filter(|_| prefetch) {
                    for at in (next + index * part..next + (index + 1) * part).step_by(64) {
                        fetch(work.source.wrapping_add(at));
                        if work.destination != work.source {
                            fetch(work.destination.wrapping_add(at));
                        }
                    }
                }
                operands.input[0] = address(work.source, step.from);
                operands.output[0] = address(work.destination, step.to);
                (step.kernel)(&operands);
            }
        }
    }
}

fn fetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch may name any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line.cast());
    }
}

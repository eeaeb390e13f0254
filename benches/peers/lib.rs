//! The loops that `bindings/python/benches/peers.py` loads, so that no Python runs between two blocks.

use std::ptr::null_mut;
use std::slice;
use std::sync::OnceLock;

use kvpack_harness::{Touch, Workload};

/// The bytes of one head of a block, and of a block, in Qwen3-0.6B's cache.
const TILE: usize = 64 * 256 * 2;
const BLOCK: usize = 8 * TILE;

static TOUCH: OnceLock<Touch> = OnceLock::new();

/// Finds the floor's loop for the long workload in this many layers. Without the memory for that, it is false.
#[unsafe(no_mangle)]
pub extern "C" fn tune_touch(layers: usize) -> bool {
    TOUCH.get().is_some()
        || Touch::tuned(&Workload { layers, ..Workload::LONG }).map(|touch| TOUCH.set(touch)).is_ok()
}

/// Inverts the listed blocks, once [`tune_touch`] has succeeded.
///
/// # Safety
///
/// `ids` must hold `count` distinct blocks of `layer`, which nothing else may use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn touch(layer: *mut u8, ids: *const usize, count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let blocks = slice::from_raw_parts(ids, count).iter().map(|id| layer.add(id * BLOCK));
        TOUCH.get().expect("it was tuned").run(blocks, BLOCK);
    }
}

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
struct Scratch([u8; TILE]);

/// Runs the steps on each tile of the listed blocks. With `prefetch`, each asks for a part of the next tile.
///
/// # Safety
///
/// As for [`touch`], and `steps` must hold `step_count` steps, at least one, that stay within the tile
/// or the scratch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn transform(
    steps: *const Step,
    step_count: usize,
    prefetch: bool,
    layer: *mut u8,
    ids: *const usize,
    count: usize,
) {
    let mut scratch = Scratch([0; TILE]);
    let scratch = scratch.0.as_mut_ptr();
    let mut operands = Operands { state: [null_mut(); 4], input: [null_mut(); 6], output: [null_mut(); 6] };
    let part = TILE.div_ceil(step_count);
    // SAFETY: the caller's promise; the scratch is as large as a tile.
    unsafe {
        let starts = slice::from_raw_parts(ids, count).iter().map(|id| id * BLOCK);
        let mut tiles =
            starts.flat_map(|at| (at..at + BLOCK).step_by(TILE)).map(|at| layer.add(at)).peekable();
        while let Some(tile) = tiles.next() {
            let address = |at| if at < TILE { tile.add(at) } else { scratch.add(at - TILE) };
            for (index, step) in slice::from_raw_parts(steps, step_count).iter().enumerate() {
                if let Some(next) = tiles.peek().filter(|_| prefetch) {
                    (index * part..(index + 1) * part)
                        .step_by(64)
                        .for_each(|at| fetch(next.wrapping_add(at)));
                }
                (operands.input[0], operands.output[0]) = (address(step.from), address(step.to));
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

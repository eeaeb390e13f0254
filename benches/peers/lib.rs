//! The loops that the benchmarks in `bindings/python/benches` load, so that no Python runs between two blocks.
//!
//! Outside the sweep, all work on a layer of Qwen3-0.6B's cache, in bf16.

mod decode;
mod libxsmm;
mod plain;
mod sweep;
mod transpose;

use std::ptr::slice_from_raw_parts_mut;
use std::slice;
use std::sync::{LazyLock, OnceLock};

use kvpack::{Backend, Buffer, BufferMut, DType, Format, Layout, Order, Plan, Request, Shape};
use kvpack_harness::{Touch, Workload};

const HEADS: usize = 8;
const TOKENS: usize = 64;
const DIM: usize = 128;
/// The bytes of one head of a block, and of a block.
const TILE: usize = TOKENS * 2 * DIM * 2;
const BLOCK: usize = HEADS * TILE;

static TOUCH: OnceLock<Touch> = OnceLock::new();

/// The listed blocks of a layer, to be moved so many times to the same blocks of `destination`.
///
/// It is *valid* if `ids` holds `count` distinct blocks of two layers of `blocks` blocks, which are one or lie apart,
/// and which nothing else uses.
#[repr(C)]
pub struct Work {
    source: *mut u8,
    destination: *mut u8,
    blocks: usize,
    ids: *const usize,
    count: usize,
    repeats: usize,
}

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
/// `ids` must hold `count` distinct blocks of `layer`, of `bytes` each, which nothing else may use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn touch(bytes: usize, layer: *mut u8, ids: *const usize, count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let blocks = slice::from_raw_parts(ids, count).iter().map(|id| layer.add(id * bytes));
        TOUCH.get().expect("it was tuned").run(blocks, bytes);
    }
}

/// Attention's floor: sums the first `live` bytes of the tiles that each row of `tables` lists for each head.
///
/// # Safety
///
/// `tables` must hold `[requests, width]` blocks of `layer`, whose tiles have `tile` bytes and are aligned to 8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn read_tiles(
    layer: *const u8,
    tables: *const i32,
    &[requests, width, heads, tile, live]: &[usize; 5],
) -> u64 {
    let mut sum = 0;
    for entry in 0..requests * width {
        let bytes = tile.min(live - entry % width * tile);
        for head in 0..heads {
            // SAFETY: the caller's promise.
            let words: &[u64] = unsafe {
                slice::from_raw_parts(
                    layer.add((*tables.add(entry) as usize * heads + head) * tile).cast(),
                    bytes / 8,
                )
            };
            sum = words.iter().fold(sum, |sum: u64, &word| sum.wrapping_add(word));
        }
    }
    sum
}

/// A plan that packs a layer, or with `rows`, that writes so many tokens to it. It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn plan(is_amx: bool, blocks: usize, rows: usize) -> &'static Plan {
    // A vLLM worker holds this permission too.
    static PERMISSION: LazyLock<bool> = LazyLock::new(|| Backend::Amx.enable().is_ok());
    LazyLock::force(&PERMISSION);
    let shape = Shape { blocks, ..Shape::unpaged(TOKENS, HEADS, DIM) };
    let plan = || {
        let plain = Format::fused(DType::Bf16, shape, Order::HeadMajor)?;
        let source = match rows {
            0 => plain,
            _ => Format::separate(DType::Bf16, Shape::unpaged(rows, HEADS, DIM), Order::TokenMajor)?,
        };
        Plan::builder(source, plain.with_layout(if is_amx { Layout::Amx } else { Layout::Vec })?).build()
    };
    Box::leak(Box::new(plan().expect("kvpack takes this shape")))
}

/// Packs with kvpack, which checks the request each time.
///
/// # Safety
///
/// The work must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pack(plan: &Plan, work: &Work) {
    let [source, destination] =
        [work.source, work.destination].map(|layer| slice_from_raw_parts_mut(layer, work.blocks * BLOCK));
    for _ in 0..work.repeats {
        // SAFETY: the caller's promise.
        let result = unsafe {
            let (ids, written) =
                (slice::from_raw_parts(work.ids, work.count), BufferMut::from_raw(destination, None));
            match work.source == work.destination {
                true => plan.run_in_place(written, Request::blocks(ids)),
                false => plan.run(Buffer::from_raw(source, None), written, Request::blocks(ids)),
            }
        };
        result.expect("the plan suits the work");
    }
}

//! One block in cache, packed to `vec` beside the `fast_transpose` crate.
//!
//! kvpack always moves keys and values together, so the peer gets dense keys, and one `memcpy` for all the values.

use std::hint::black_box;
use std::slice;

use fast_transpose::{FlipMode, FlopMode, transpose_plane16};
use kvpack::{DType, Format, Layout, Order, Plan, Shape};

use crate::{DIM, TOKENS};

/// Packs the first of two split blocks into the second, so many times.
///
/// # Safety
///
/// `blocks` must hold `[2, 2, heads, TOKENS, DIM]` elements, which nothing else uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn transpose(with_kvpack: bool, heads: usize, repeats: usize, blocks: *mut u16) {
    let half = heads * TOKENS * DIM;
    // SAFETY: the caller's promise.
    let (from, to) = unsafe { slice::from_raw_parts_mut(blocks, 4 * half) }.split_at_mut(2 * half);
    let format = Format::split(DType::Bf16, Shape::unpaged(TOKENS, heads, DIM), Order::HeadMajor);
    let plan = format.and_then(|format| Plan::pack(format, Layout::Vec)).expect("kvpack takes this shape");
    for _ in 0..repeats {
        let (from, to) = black_box((&*from, &mut *to));
        if with_kvpack {
            plan.run(from, to, &[0]).expect("the plan suits the blocks");
            continue;
        }
        for (keys, packed) in from[..half].chunks(TOKENS * DIM).zip(to.chunks_mut(TOKENS * DIM)) {
            // This crate's plain transpose is the one that it calls flopped.
            transpose_plane16(keys, DIM, packed, TOKENS, DIM, TOKENS, FlipMode::NoFlip, FlopMode::Flop)
                .expect("the sizes suit the keys");
        }
        to[half..].copy_from_slice(&from[half..]);
    }
}

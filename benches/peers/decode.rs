//! A decode step: one token of each request, written to its slot.

use std::slice;

use kvpack::{Plan, Request};

use crate::{BLOCK, DIM, HEADS, TOKENS};

/// The columns in a panel of `amx`.
const PANEL: usize = 16;

type Token = [[u16; DIM]; HEADS];
type Block = [[[u16; TOKENS * DIM]; 2]; HEADS];

/// It is *valid* if there are `count` keys, values and slots, and a layer of `blocks` blocks that nothing else uses.
#[repr(C)]
pub struct Step {
    keys: *const Token,
    values: *const Token,
    slots: *const i64,
    count: usize,
    layer: *mut Block,
    blocks: usize,
}

impl Step {
    /// # Safety
    ///
    /// It must be valid for as long as these are used.
    unsafe fn slices<'a>(&self) -> ([&'a [Token]; 2], &'a [i64], &'a mut [Block]) {
        // SAFETY: the caller's promise.
        unsafe {
            (
                [self.keys, self.values].map(|rows| slice::from_raw_parts(rows, self.count)),
                slice::from_raw_parts(self.slots, self.count),
                slice::from_raw_parts_mut(self.layer, self.blocks),
            )
        }
    }
}

/// # Safety
///
/// The step must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn write_with_kvpack(plan: &Plan, step: &Step) {
    const { assert!(size_of::<Block>() == BLOCK) };
    // SAFETY: the caller's promise.
    let (rows, slots, layer) = unsafe { step.slices() };
    let [keys, values] = rows.map(|rows| rows.as_flattened().as_flattened());
    let layer = layer.as_flattened_mut().as_flattened_mut().as_flattened_mut();
    plan.run((keys, values), layer, Request::slots(slots)).expect("the plan suits the step");
}

/// The loop that an engine would write for one shape. Its sizes are constants, so no index is checked inside a tile.
///
/// # Safety
///
/// The step must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn write_plainly(is_amx: bool, step: &Step) {
    // SAFETY: the caller's promise.
    let ([keys, values], slots, layer) = unsafe { step.slices() };
    for ((keys, values), &slot) in keys.iter().zip(values).zip(slots) {
        let (block, token) = (slot as usize / TOKENS, slot as usize % TOKENS);
        for ((key, value), [key_tile, value_tile]) in keys.iter().zip(values).zip(&mut layer[block]) {
            if is_amx {
                for (pair, channels) in key.as_chunks::<2>().0.iter().enumerate() {
                    let at = token / PANEL * PANEL * DIM + (pair * PANEL + token % PANEL) * 2;
                    key_tile[at..at + 2].copy_from_slice(channels);
                }
                for (panel, channels) in value.as_chunks::<PANEL>().0.iter().enumerate() {
                    for (channel, &element) in channels.iter().enumerate() {
                        value_tile[panel * PANEL * TOKENS + (token / 2 * PANEL + channel) * 2 + token % 2] =
                            element;
                    }
                }
            } else {
                for (channel, &element) in key.iter().enumerate() {
                    key_tile[channel * TOKENS + token] = element;
                }
                value_tile[token * DIM..][..DIM].copy_from_slice(value);
            }
        }
    }
}

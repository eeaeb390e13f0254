//! The reference: each layout's formula in a loop, with none of the vector machinery.

use super::cast::cast;
use super::task::Tile;
use crate::format::Half;

/// Reads the tile's live elements into `stage`, in the destination's type.
///
/// # Safety
///
/// The tile must be valid, and `stage` must have room for its tokens in that type.
pub(super) unsafe fn read(tile: &Tile, stage: *mut u8) {
    let (from, to, shape) = (&tile.route.from, &tile.route.to, tile.route.to.shape());
    let (from_size, to_size) = (from.dtype().size(), to.dtype().size());
    for &half in shape.halves() {
        let (scale, rotary) =
            (tile.route.transform.scale(half, tile.source_head), tile.route.transform.rotary(half));
        for segment in tile.segments() {
            let start = tile.source_start(half, segment.block);
            for (index, token) in (segment.done..).zip(segment.tokens) {
                for channel in 0..shape.channels(half) {
                    let origin =
                        rotary.map_or(channel, |(rotary, rotating)| rotary.origin(rotating, channel));
                    // SAFETY: the element is in the source tile, and its place is in the stage.
                    unsafe {
                        let bits =
                            load(start.add(from.offset_in_tile(half, token, origin) * from_size), from_size);
                        let bits = scale.map_or(bits, |scale| cast(bits, from.dtype(), to.dtype(), scale));
                        store(staged(tile, stage, half, index, channel), to_size, bits);
                    }
                }
            }
        }
    }
}

/// Writes the tile's tokens.
///
/// # Safety
///
/// The tile must be valid, and [`read`] must have filled `stage`.
pub(super) unsafe fn write(tile: &Tile, stage: *mut u8) {
    let (to, shape, to_size) = (&tile.route.to, tile.route.to.shape(), tile.route.to.dtype().size());
    for &half in shape.halves() {
        let start = tile.destination_start(half);
        for (index, token) in tile.tokens.clone().enumerate() {
            for channel in 0..shape.channels(half) {
                // SAFETY: live elements were staged, and the element is in the destination tile.
                unsafe {
                    let bits = if index < tile.live {
                        load(staged(tile, stage, half, index, channel), to_size)
                    } else {
                        0
                    };
                    store(start.add(to.offset_in_tile(half, token, channel) * to_size), to_size, bits);
                }
            }
        }
    }
}

fn staged(tile: &Tile, stage: *mut u8, half: Half, index: usize, channel: usize) -> *mut u8 {
    let (shape, size) = (tile.route.to.shape(), tile.route.to.dtype().size());
    stage.wrapping_add((index * shape.row() + half as usize * shape.key_dim + channel) * size)
}

/// # Safety
///
/// An aligned element of this size must be readable at `at`.
unsafe fn load(at: *const u8, size: usize) -> u32 {
    // SAFETY: the caller gives the address of an element of this size.
    unsafe {
        match size {
            1 => at.read().into(),
            2 => at.cast::<u16>().read().into(),
            _ => at.cast::<u32>().read(),
        }
    }
}

/// # Safety
///
/// An aligned element of this size must be writable at `at`.
unsafe fn store(at: *mut u8, size: usize, bits: u32) {
    // SAFETY: the caller gives the address of an element of this size.
    unsafe {
        match size {
            1 => at.write(bits as u8),
            2 => at.cast::<u16>().write(bits as u16),
            _ => at.cast::<u32>().write(bits),
        }
    }
}

//! The reference: each layout's formula in a loop, with none of the vector machinery.

use half::{bf16, f16};

use super::Tile;
use crate::format::{DType, Half};

/// Reads the tile's live elements into `stage`, in the destination's type.
///
/// # Safety
///
/// The tile must be valid, and `stage` must have room for its tokens in that type.
pub(super) unsafe fn read(tile: &Tile, stage: *mut u8) {
    let (from, to, shape) = (&tile.route.from, &tile.route.to, tile.route.to.shape());
    let (from_size, to_size) = (from.dtype().size(), to.dtype().size());
    for &half in shape.halves() {
        for segment in tile.segments() {
            let start = tile.source_start(half, segment.block);
            for (index, token) in (segment.done..).zip(segment.tokens) {
                for channel in 0..shape.channels(half) {
                    // SAFETY: the element is in the source tile, and its place is in the stage.
                    unsafe {
                        let bits =
                            load(start.add(from.offset_in_tile(half, token, channel) * from_size), from_size);
                        let bits = cast(bits, from.dtype(), to.dtype(), tile.route.factors[half]);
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

fn cast(bits: u32, from: DType, to: DType, factor: f32) -> u32 {
    let value = match from {
        _ if from == to => return bits,
        DType::F16 => f16::from_bits(bits as u16).to_f32_const(),
        DType::Bf16 => f32::from_bits(bits << 16),
        _ => f32::from_bits(bits),
    };
    match to {
        DType::F16 => f16::from_f32_const(value).to_bits().into(),
        DType::Bf16 => bf16::from_f32_const(value).to_bits().into(),
        DType::F8E4M3 => quantize(value * factor, 3, -6, 448.0),
        DType::F8E5M2 => quantize(value * factor, 2, -14, 57344.0),
        _ => value.to_bits(),
    }
}

fn quantize(value: f32, mantissa_bits: i32, least_exponent: i32, largest: f32) -> u32 {
    let value = if value.is_nan() { largest } else { value.clamp(-largest, largest) };
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(least_exponent);
    let steps = (value.abs() / 2f32.powi(exponent - mantissa_bits)).round_ties_even() as i32;
    // Codes count steps upwards from zero, so rounding up to a power of two carries into the exponent.
    let magnitude = ((exponent - least_exponent) << mantissa_bits) + steps;
    u32::from(value.is_sign_negative()) << 7 | magnitude as u32
}

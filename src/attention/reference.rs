//! The reference: attention's definition in f64, with each element found by its layout's formula.

use half::{bf16, f16};

use super::Attention;
use crate::arch::{MOST_CHANNELS, Segment};
use crate::format::{DType, Half};

/// Writes one query's output over all of the segment's tokens.
///
/// # Safety
///
/// The query's row and those tokens must be readable, and the output's row writable.
pub(super) unsafe fn attend(
    attention: &Attention,
    segment: &Segment,
    query: *const u8,
    sink: f32,
    output: *mut u8,
) {
    let (format, shape) = (&attention.format, attention.format.shape());
    let element = |half: Half, token: usize, channel| {
        let tile = format.tile_start(half, segment.blocks[token / shape.block_size], segment.head);
        let offset = tile + format.offset_in_tile(half, token % shape.block_size, channel);
        // SAFETY: it is an element of one of the segment's tokens.
        let stored = unsafe { load(segment.buffers[half], offset, format.dtype()) };
        stored * f64::from(attention.scales(segment.head)[half])
    };
    let score = |token| {
        // SAFETY: it is an element of the query's row.
        let query = |channel| unsafe { load(query, channel, attention.rows[0].dtype) };
        let product: f64 =
            (0..shape.key_dim).map(|channel| query(channel) * element(Half::Keys, token, channel)).sum();
        let score = product * f64::from(attention.scale);
        attention.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh())
    };

    let peak = segment.tokens.clone().map(score).fold(sink.into(), f64::max);
    let (mut total, mut sums) = ((f64::from(sink) - peak).exp(), [0.0; MOST_CHANNELS]);
    for token in segment.tokens.clone() {
        let weight = (score(token) - peak).exp();
        total += weight;
        for (channel, sum) in sums[..shape.value_dim].iter_mut().enumerate() {
            *sum += weight * element(Half::Values, token, channel);
        }
    }
    for (channel, sum) in sums[..shape.value_dim].iter().enumerate() {
        let value = (sum / total) as f32;
        // SAFETY: it is an element of the output's row.
        unsafe {
            match attention.rows[1].dtype {
                DType::F16 => output.cast::<f16>().add(channel).write(f16::from_f32_const(value)),
                DType::Bf16 => output.cast::<bf16>().add(channel).write(bf16::from_f32_const(value)),
                _ => output.cast::<f32>().add(channel).write(value),
            }
        }
    }
}

/// # Safety
///
/// An aligned element of this type must be readable that many elements from `start`.
unsafe fn load(start: *const u8, offset: usize, dtype: DType) -> f64 {
    // SAFETY: the caller vouches for it.
    unsafe {
        match dtype {
            DType::F16 => start.cast::<f16>().add(offset).read().to_f64_const(),
            DType::Bf16 => start.cast::<bf16>().add(offset).read().to_f64_const(),
            DType::F32 => start.cast::<f32>().add(offset).read().into(),
            _ => dtype.values_of_bytes()[usize::from(start.add(offset).read())].into(),
        }
    }
}

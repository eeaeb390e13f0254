//! Proves that the `amx` layout is what the hardware wants: runs one decode step of attention with
//! `TDPBF16PS` straight on packed tiles of a real cache, and compares it with plain attention.
//!
//! The cache is layer 15 of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0).

mod attention;
mod tiles;

use anyhow::{Result, ensure};
use kvpack::half::bf16;
use kvpack::{Backend, DType, Format, Layout, Order, Plan};
use safetensors::SafeTensors;

use attention::{SHAPE, attend};
use tiles::Tiles;

// A link into `tests/data/`, since the Python sdist holds only what lies in a crate.
const DATA: &[u8] = include_bytes!("smollm2-bf16.safetensors");

/// Rounding the softmax weights to bf16 costs about a third of this.
const TOLERANCE: f64 = 0.01;

/// A check that found no fault.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Attention on the packed cache is right, and on the unpacked cache it is not.
    Passed {
        /// The largest difference from plain attention.
        error: f64,
        /// The same without packing.
        unpacked_error: f64,
    },
    /// Tiles cannot run here, for this reason.
    Skipped(String),
}

/// Packs the cache with `packer` and attends to it with tiles.
///
/// This asks Linux for AMX permission, and leaves the calling thread's tiles released.
pub fn check(packer: Backend) -> Result<Outcome> {
    let tiles = match Tiles::enable() {
        Ok(tiles) => tiles,
        Err(error) => return Ok(Outcome::Skipped(error.to_string())),
    };
    let data = SafeTensors::deserialize(DATA).expect("the embedded file is valid");
    let mut cache = tensor(&data, "cache", bf16::from_le_bytes);
    let query = tensor(&data, "query", bf16::from_le_bytes);
    let expected = tensor(&data, "attention", f32::from_le_bytes);
    let error_of = |cache: &[bf16]| {
        let differences = attend(tiles, &query, cache).into_iter().zip(&expected).map(|(a, b)| (a - b).abs());
        // In this order NaN is the largest.
        differences.max_by(f32::total_cmp).map_or(f64::NAN, f64::from)
    };

    let unpacked_error = error_of(&cache);
    let plain = Format::fused(DType::Bf16, SHAPE, Order::HeadMajor)?;
    Plan::builder(plain, plain.with_layout(Layout::Amx)?)
        .backend(packer)
        .build()?
        .run_in_place(&mut cache, &[0, 1])?;
    let error = error_of(&cache);

    ensure!(
        error <= TOLERANCE,
        "TDPBF16PS attention on the packed cache is off by {error}, and {TOLERANCE} is allowed"
    );
    // NaN is far off too.
    let is_blind = unpacked_error <= TOLERANCE;
    ensure!(
        !is_blind,
        "TDPBF16PS attention is off by only {unpacked_error} on a cache that was never packed"
    );
    Ok(Outcome::Passed { error, unpacked_error })
}

fn tensor<T, const N: usize>(data: &SafeTensors, name: &str, element: fn([u8; N]) -> T) -> Vec<T> {
    let view = data.tensor(name).expect("the embedded file has this tensor");
    view.data().as_chunks().0.iter().copied().map(element).collect()
}

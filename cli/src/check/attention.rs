//! Checks each backend's attention: on generated steps against the definition, and on a real cache.
//!
//! The cache is layer 15 of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0).

use anyhow::{Result, ensure};
use kvpack::half::bf16;
use kvpack::{Attention, Backend, Batch, DType, Format, Layout, Order, Plan, Shape};
use kvpack_model::{Step, splitmix64};
use safetensors::SafeTensors;

use super::Tally;
use super::stray::Watch;
use crate::host::{Host, label};
use crate::progress::Progress;

// A link into `tests/data/`, since the Python sdist holds only what lies in a crate.
const DATA: &[u8] = include_bytes!("smollm2-bf16.safetensors");
const SHAPE: Shape = Shape { blocks: 2, heads: 3, block_size: 64, key_dim: 64, value_dim: 64 };
const TOKENS: usize = 101;
const QUERY_HEADS: usize = 9;
/// The stored output and kvpack's are both f32.
const TOLERANCE: f32 = 1e-4;

const STEPS: usize = 200;

pub fn compare(host: &Host) -> Vec<Tally> {
    let mut tallies = Vec::from_iter(host.available().map(Tally::new));
    for index in 0..STEPS {
        let _progress = Progress::show(index, STEPS, "attention");
        let step =
            Step::valid(&Vec::from_iter((0..256).map(|byte| splitmix64((256 * index + byte) as u64) as u8)));
        let reference = step.reference();
        for tally in &mut tallies {
            let _watch = Watch::start(format!("{} (step {index} of attention)", label(tally.backend)));
            tally.count(reference(tally.backend).map_err(|fault| format!("{fault}, in {step:?}")));
        }
    }
    for tally in &mut tallies {
        for layout in [Layout::Vec, Layout::Amx] {
            tally.count(
                attend_to_a_real_cache(tally.backend, layout).map_err(|fault| format!("{layout}: {fault}")),
            );
        }
    }
    tallies
}

/// Attention must be right once the cache is packed, and wrong before.
fn attend_to_a_real_cache(backend: Backend, layout: Layout) -> Result<()> {
    let data = SafeTensors::deserialize(DATA).expect("the embedded file is valid");
    let mut cache = tensor(&data, "cache", bf16::from_le_bytes);
    let (query, expected) =
        (tensor(&data, "query", bf16::from_le_bytes), tensor(&data, "attention", f32::from_le_bytes));
    let plain = Format::fused(DType::Bf16, SHAPE, Order::HeadMajor)?;
    let packed = plain.with_layout(layout)?;
    let attention =
        Attention::builder(packed, QUERY_HEADS, DType::Bf16).output(DType::F32).backend(backend).build()?;
    let error_of = |cache: &[bf16]| {
        let mut output = vec![0f32; expected.len()];
        attention.run(&query, cache, Batch::new(&[0, 1], &[TOKENS]), &mut output)?;
        let differences = output.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        // In this order NaN is the largest.
        kvpack::Result::<_>::Ok(differences.max_by(f32::total_cmp).unwrap_or(f32::NAN))
    };

    let is_blind = error_of(&cache)? <= TOLERANCE;
    ensure!(!is_blind, "attention is right on a real cache that was never packed");
    Plan::builder(plain, packed).backend(backend).build()?.run_in_place(&mut cache, &[0, 1])?;
    let error = error_of(&cache)?;
    ensure!(error <= TOLERANCE, "attention on a real cache is off by {error}, and {TOLERANCE} is allowed");
    Ok(())
}

fn tensor<T, const N: usize>(data: &SafeTensors, name: &str, element: fn([u8; N]) -> T) -> Vec<T> {
    let view = data.tensor(name).expect("the embedded file has this tensor");
    view.data().as_chunks().0.iter().copied().map(element).collect()
}

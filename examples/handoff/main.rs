//! A real KV cache is handed to CPU attention, without packing and with it. Then a prompt's cache is timed.
//!
//! Run it with `cargo run --release --example handoff`.

mod attention;

use std::process::ExitCode;

use kvpack::half::{bf16, f16};
use kvpack::{Backend, DType, Format, Layout, Order, Plan, Shape};
use kvpack_harness::{Bench, Case, Machine, Model, Rounds, Workload};
use safetensors::SafeTensors;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Layer 15 of SmolLM2-135M-Instruct after a prefill, with the last token's query and its right output.
const SAMPLES: [(DType, &[u8]); 2] = [
    (DType::Bf16, include_bytes!("../../tests/data/smollm2-bf16.safetensors")),
    (DType::F16, include_bytes!("../../tests/data/smollm2-f16.safetensors")),
];
const SHAPE: Shape = Shape { blocks: 2, heads: 3, block_size: 64, key_dim: 64, value_dim: 64 };
const TOKENS: usize = 101;

const LAYOUTS: [Layout; 2] = [Layout::Vec, Layout::Amx];
/// The right output is stored as f32, and nothing else rounds.
const TOLERANCE: f64 = 1e-5;

fn main() -> ExitCode {
    match show_attention().and_then(|()| show_speed()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn show_attention() -> Result<()> {
    println!(
        "One decode step on SmolLM2's cache of {TOKENS} tokens: the largest error in attention's output\n"
    );
    println!("  dtype  layout  without packing  with packing");
    for (dtype, file) in SAMPLES {
        let tensors = SafeTensors::deserialize(file)?;
        let query = widen(&bits(tensors.tensor("query")?.data()), dtype);
        let right = tensors.tensor("attention")?.data().as_chunks().0;

        for layout in LAYOUTS {
            let error = |cache: &[u16]| {
                let output = attention::decode(&widen(cache, dtype), SHAPE, layout, &query, TOKENS);
                let errors =
                    output.iter().zip(right).map(|(a, &b)| (a - f64::from(f32::from_le_bytes(b))).abs());
                // Unlike `f64::max`, this order does not hide a NaN.
                errors.max_by(f64::total_cmp).unwrap_or(f64::NAN)
            };
            let mut cache = bits(tensors.tensor("cache")?.data());
            let before = error(&cache);

            let format = Format::fused(dtype, SHAPE, Order::HeadMajor)?;
            Plan::pack(format, layout)?.run_in_place(&mut cache, &[0, 1])?;

            let after = error(&cache);
            println!("  {dtype:<5}  {layout:<6}  {before:>15.2}  {after:>12.7}");
            if after.is_nan() || after > TOLERANCE {
                return Err(format!("attention is wrong on the packed {dtype} {layout} cache").into());
            }
            if before <= TOLERANCE {
                return Err("attention is right without packing, so this shows nothing".into());
            }
        }
    }
    Ok(())
}

fn show_speed() -> Result<()> {
    let workload = Workload { tokens: 4096, capacity: 4608, ..Workload::LONG };
    let (machine, backend) = (Machine::detect(), Backend::selected()?.backend);
    println!("\nPacking Qwen3-0.6B's cache of {} tokens, each result checked", workload.tokens);
    println!("Backend {backend}, one thread of {}\n", machine.cpu);

    let mut bench = Bench::new(machine.last_level_bytes(1));
    for (case, place) in [(Case::PACK, "out of place"), (Case::PACK_IN_PLACE, "in place")] {
        for layout in LAYOUTS {
            let recipe = case.recipe(Model::QWEN3, layout, workload.tokens);
            let mut race = bench.prepare(recipe, &workload, &[backend], 1)?;
            let timings = race.run(Rounds::AtLeast(5))?;
            let (floor, packing) = (&timings[0], &timings[timings.len() - 1]);
            println!(
                "  {place:<12}  {layout:<3}  {:>5.1} GB/s  {:.2} of {}",
                packing.gigabytes_per_second(race.bytes()),
                packing.speed_over(floor),
                floor.entrant.name(),
            );
        }
    }
    println!("\nTouch is the fastest loop found that loads, changes and stores the same bytes.");
    Ok(())
}

fn bits(bytes: &[u8]) -> Vec<u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect()
}

fn widen(bits: &[u16], dtype: DType) -> Vec<f64> {
    let widen = |&bits| {
        if dtype == DType::F16 { f16::from_bits(bits).into() } else { bf16::from_bits(bits).to_f64() }
    };
    bits.iter().map(widen).collect()
}

//! A real KV cache is handed to CPU attention, without packing and with it. Then packing and attention are timed.
//!
//! Run it with `cargo run --release --example handoff`.

use std::process::ExitCode;

use kvpack::{Attention, Backend, Batch, DType, Format, Layout, Order, Plan, Shape};
use kvpack_harness::{Bench, Case, Machine, Model, Rounds, Workload};
use safetensors::SafeTensors;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Layer 15 of SmolLM2-135M-Instruct after a prefill, with the last token's query and its right output.
const SAMPLES: [(DType, &[u8]); 2] = [
    (DType::Bf16, include_bytes!("../tests/data/smollm2-bf16.safetensors")),
    (DType::F16, include_bytes!("../tests/data/smollm2-f16.safetensors")),
];
const SHAPE: Shape = Shape { blocks: 2, heads: 3, block_size: 64, key_dim: 64, value_dim: 64 };
const QUERY_HEADS: usize = 9;
const TOKENS: usize = 101;

const LAYOUTS: [Layout; 2] = [Layout::Vec, Layout::Amx];
/// The right output and kvpack's are both f32.
const TOLERANCE: f32 = 1e-4;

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
        let query = bits(tensors.tensor("query")?.data());
        let right = tensors.tensor("attention")?.data().as_chunks().0;

        for layout in LAYOUTS {
            let format = Format::fused(dtype, SHAPE, Order::HeadMajor)?;
            let attention = Attention::builder(format.with_layout(layout)?, QUERY_HEADS, dtype)
                .output(DType::F32)
                .build()?;
            let error = |cache: &[u16]| {
                let mut output = vec![0f32; right.len()];
                attention.run(&query, cache, Batch::new(&[0, 1], &[TOKENS]), &mut output)?;
                let errors = output.iter().zip(right).map(|(a, &b)| (a - f32::from_le_bytes(b)).abs());
                // Unlike `f32::max`, this order does not hide a NaN.
                Result::Ok(errors.max_by(f32::total_cmp).unwrap_or(f32::NAN))
            };
            let mut cache = bits(tensors.tensor("cache")?.data());
            let before = error(&cache)?;

            Plan::pack(format, layout)?.run_in_place(&mut cache, &[0, 1])?;

            let after = error(&cache)?;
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
    println!("\nQwen3-0.6B's cache of {} tokens, with each result checked", workload.tokens);
    println!("Backend {backend}, one thread of {}\n", machine.cpu);

    let mut bench = Bench::new(machine.last_level_bytes(1));
    for (case, job) in
        [(Case::PACK, "packing"), (Case::PACK_IN_PLACE, "packing in place"), (Case::ATTEND, "attention")]
    {
        for layout in LAYOUTS {
            let recipe = case.recipe(Model::QWEN3, layout, workload.tokens);
            let mut race = bench.prepare(recipe, &workload, &[backend], 1)?;
            let timings = race.run(Rounds::AtLeast(5))?;
            let (floor, kvpack) = (&timings[0], &timings[timings.len() - 1]);
            println!(
                "  {job:<16}  {layout:<3}  {:>5.1} GB/s  {:.2} of {}",
                kvpack.gigabytes_per_second(race.bytes()),
                kvpack.speed_over(floor),
                floor.entrant.name(),
            );
        }
    }
    println!(
        "\nTouch and read are the fastest loops found that change the same bytes, and that only load them."
    );
    Ok(())
}

fn bits(bytes: &[u8]) -> Vec<u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect()
}

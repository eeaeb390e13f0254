//! A small, real decode engine. Its prefill leaves plain rows, as a GPU's does. kvpack takes those into a paged, packed
//! cache, writes each new token there, and computes the attention.
//!
//!     cargo run --release -p kvpack-engine -- FOLDER "The three largest cities of France are"
//!
//! The folder holds SmolLM2-135M's `config.json`, `tokenizer.json` and `model.safetensors`.

mod llama;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvpack::half::f16;
use kvpack::{Attention, Batch, Cast, DType, Format, Job, Layout, Order, Plan, Request, Shape};
use tokenizers::Tokenizer;

use llama::{Config, Model, Projections, dot};

const NEW_TOKENS: usize = 30;
const BLOCK_SIZE: usize = 64;

fn main() -> Result<()> {
    let [folder, prompt] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("expected the model's folder and a prompt");
    };
    let folder = Path::new(folder);
    let model =
        Model::load(folder).with_context(|| format!("cannot load the model in {}", folder.display()))?;
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;
    let prompt = tokenizer.encode(prompt.as_str(), true).map_err(|error| anyhow!(error))?;
    ensure!(!prompt.is_empty(), "the prompt is empty");

    let (first, rows) = prefill(&model, prompt.get_ids())?;
    let mut cache = Cache::new(&model.config, prompt.len() + NEW_TOKENS)?;
    cache.take(&rows, prompt.len())?;

    let mut tokens = vec![first];
    for position in prompt.len()..prompt.len() + NEW_TOKENS - 1 {
        let last = &tokens[tokens.len() - 1..];
        tokens.push(model.next_token(last, position, |layer, new| cache.attend(layer, &new, position))?);
    }
    println!("{tokens:?}\n{}", tokenizer.decode(&tokens, false).map_err(|error| anyhow!(error))?);
    Ok(())
}

/// The paged cache of every layer, with one request in it.
struct Cache {
    format: Format,
    layers: Vec<Vec<f16>>,
    block_table: Vec<usize>,
    /// These two are built once, and serve every layer of every step.
    write: Plan,
    attention: Attention,
}

impl Cache {
    fn new(config: &Config, tokens: usize) -> Result<Self> {
        let (blocks, heads, dim) =
            (tokens.div_ceil(BLOCK_SIZE), config.num_key_value_heads, config.head_dim());
        let shape = Shape { blocks, heads, block_size: BLOCK_SIZE, key_dim: dim, value_dim: dim };
        // `amx` is the layout to choose on any CPU, with AMX or without.
        let format = Format::fused(DType::F16, shape, Order::HeadMajor)?.with_layout(Layout::Amx)?;
        Ok(Self {
            format,
            layers: vec![vec![f16::ZERO; format.elements()]; config.num_hidden_layers],
            // A busy engine's free list is in no order.
            block_table: (0..blocks).rev().collect(),
            write: plan_from_rows(1, format)?,
            attention: Attention::builder(format, config.num_attention_heads, DType::F32).build()?,
        })
    }

    /// Pages, rounds and packs every layer of a prefill, in one pass.
    fn take(&mut self, rows: &[Projections], tokens: usize) -> Result<()> {
        let plan = plan_from_rows(tokens, self.format)?;
        let mut job = Job::new(Request::mapped(&[0], &self.block_table).with_tokens(tokens));
        for (rows, layer) in rows.iter().zip(&mut self.layers) {
            job.add(&plan, (&rows.keys, &rows.values), layer)?;
        }
        job.run();
        Ok(())
    }

    /// One layer of a decode step: stores the new token, and attends to it and all before it.
    fn attend(&mut self, layer: usize, new: &Projections, position: usize) -> Result<Vec<f32>> {
        let (layer, mut output) = (&mut self.layers[layer], vec![0.0; new.queries.len()]);
        let slot = self.block_table[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE;
        self.write.run((&new.keys, &new.values), &mut *layer, Request::slots(&[slot]))?;
        self.attention.run(
            &new.queries,
            &*layer,
            Batch::new(&self.block_table, &[position + 1]),
            &mut output,
        )?;
        Ok(output)
    }
}

/// From keys and values of f32, each `[tokens, heads, dim]`, into the cache.
fn plan_from_rows(tokens: usize, cache: Format) -> kvpack::Result<Plan> {
    let shape = Shape::unpaged(tokens, cache.shape().heads, cache.shape().key_dim);
    Plan::builder(Format::separate(DType::F32, shape, Order::TokenMajor)?, cache).cast(Cast::Round).build()
}

/// Gives the first new token, and each layer's plain rows. This half stands in for a GPU, so it does without kvpack.
fn prefill(model: &Model, prompt: &[u32]) -> Result<(u32, Vec<Projections>)> {
    let (config, mut layers) = (&model.config, Vec::new());
    let (dim, heads, kv_heads) = (config.head_dim(), config.num_attention_heads, config.num_key_value_heads);
    let first = model.next_token(prompt, 0, |_, rows| {
        let mut output = vec![0.0; rows.queries.len()];
        for (index, (query, output)) in rows.queries.chunks(dim).zip(output.chunks_mut(dim)).enumerate() {
            let (position, kv_head) = (index / heads, index % heads / (heads / kv_heads));
            let [keys, values] = [&rows.keys, &rows.values]
                .map(|all| all.chunks(dim).skip(kv_head).step_by(kv_heads).take(position + 1));
            let scores = Vec::from_iter(keys.map(|key| dot(query, key) / (dim as f32).sqrt()));
            let peak = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();
            for (score, value) in scores.iter().zip(values) {
                let weight = (score - peak).exp() / total;
                output.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        layers.push(rows);
        Ok(output)
    })?;
    Ok((first, layers))
}

//! All of SmolLM2 but its attention, in plain f32. Nothing here is particular to kvpack.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kvpack::half::bf16;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    model_type: String,
    hidden_size: usize,
    rms_norm_eps: f32,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    tie_word_embeddings: bool,
}

impl Config {
    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

/// What a layer hands to its attention. Each is `[tokens, heads, dim]`.
pub struct Projections {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
}

pub struct Model {
    pub config: Config,
    embedding: Matrix,
    layers: Vec<Layer>,
    norm: Matrix,
}

struct Layer {
    norms: [Matrix; 2],
    attention: [Matrix; 4],
    feed_forward: [Matrix; 3],
}

struct Matrix {
    numbers: Vec<f32>,
    columns: usize,
}

impl Model {
    pub fn load(folder: &Path) -> Result<Self> {
        let config: Config =
            serde_json::from_slice(&fs::read(folder.join("config.json")).context("config.json")?)?;
        let is_plain =
            config.model_type == "llama" && config.rope_scaling.is_none() && config.tie_word_embeddings;
        ensure!(is_plain, "this engine runs only Llama models with tied embeddings and no rope scaling");
        let file = fs::read(folder.join("model.safetensors")).context("model.safetensors")?;
        let tensors = SafeTensors::deserialize(&file)?;
        let load = |name: &str| Matrix::load(&tensors, &format!("model.{name}.weight"));
        let layer = |index| {
            let load = |name| load(&format!("layers.{index}.{name}"));
            Ok(Layer {
                norms: [load("input_layernorm")?, load("post_attention_layernorm")?],
                attention: [
                    load("self_attn.q_proj")?,
                    load("self_attn.k_proj")?,
                    load("self_attn.v_proj")?,
                    load("self_attn.o_proj")?,
                ],
                feed_forward: [load("mlp.gate_proj")?, load("mlp.up_proj")?, load("mlp.down_proj")?],
            })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config, embedding: load("embed_tokens")?, layers, norm: load("norm")? })
    }

    /// The likeliest token after these, which start at `position`. `attend` is given each layer's index and projections.
    pub fn next_token(
        &self,
        tokens: &[u32],
        position: usize,
        mut attend: impl FnMut(usize, Projections) -> Result<Vec<f32>>,
    ) -> Result<u32> {
        let width = self.config.hidden_size;
        let embedded =
            tokens.iter().flat_map(|&token| &self.embedding.numbers[token as usize * width..][..width]);
        let mut hidden = Vec::from_iter(embedded.copied());
        for (
            index,
            Layer { norms, attention: [query, key, value, output], feed_forward: [gate, up, down] },
        ) in self.layers.iter().enumerate()
        {
            let normed = self.normalise(&hidden, &norms[0]);
            let [queries, keys] =
                [query, key].map(|matrix| self.rotate(matrix.apply(&normed), tokens.len(), position));
            add(
                &mut hidden,
                output.apply(&attend(index, Projections { queries, keys, values: value.apply(&normed) })?),
            );

            let normed = self.normalise(&hidden, &norms[1]);
            let gated = gate.apply(&normed).into_iter().zip(up.apply(&normed));
            add(
                &mut hidden,
                down.apply(&Vec::from_iter(gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up))),
            );
        }
        let logits = self.embedding.apply(&self.normalise(&hidden[hidden.len() - width..], &self.norm));
        (0..)
            .zip(logits)
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(token, _)| token)
            .context("there are no logits")
    }

    fn normalise(&self, rows: &[f32], weights: &Matrix) -> Vec<f32> {
        let normalised = rows.chunks(weights.columns).flat_map(|row| {
            let root = (dot(row, row) / row.len() as f32 + self.config.rms_norm_eps).sqrt();
            row.iter().zip(&weights.numbers).map(move |(number, weight)| number / root * weight)
        });
        normalised.collect()
    }

    fn rotate(&self, mut rows: Vec<f32>, tokens: usize, first_position: usize) -> Vec<f32> {
        let (dim, heads) = (self.config.head_dim(), rows.len() / tokens / self.config.head_dim());
        for (index, row) in rows.chunks_mut(dim).enumerate() {
            let (position, (low, high)) =
                ((first_position + index / heads) as f32, row.split_at_mut(dim / 2));
            for (pair, (a, b)) in low.iter_mut().zip(high).enumerate() {
                let (sin, cos) =
                    (position / self.config.rope_theta.powf(2.0 * pair as f32 / dim as f32)).sin_cos();
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
        rows
    }
}

impl Matrix {
    fn load(tensors: &SafeTensors, name: &str) -> Result<Self> {
        let tensor = tensors.tensor(name)?;
        ensure!(tensor.dtype() == Dtype::BF16, "{name} is {}, not bf16", tensor.dtype());
        let numbers = tensor.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
        Ok(Self {
            numbers: numbers.collect(),
            columns: *tensor.shape().last().context("a tensor has no axes")?,
        })
    }

    fn apply(&self, inputs: &[f32]) -> Vec<f32> {
        let rows = self.numbers.chunks(self.columns);
        inputs.chunks(self.columns).flat_map(|input| rows.clone().map(|row| dot(row, input))).collect()
    }
}

fn add(sums: &mut [f32], terms: Vec<f32>) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// In lanes, which the compiler may vectorise.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 32];
    for (a, b) in a.chunks(sums.len()).zip(b.chunks(sums.len())) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    sums.iter().sum()
}

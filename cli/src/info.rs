//! `kvpack info`.

use std::io::{Write, stdout};
use std::num::NonZeroU16;

use anyhow::Result;
use kvpack::DType::{Bf16, F8E4M3, F8E5M2, F16, F32};
use kvpack::{Layout, Shape};
use serde_json::json;

use crate::host::{Host, label};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The block size to give vLLM's layouts for
    #[arg(long, value_name = "TOKENS", default_value = "128")]
    block_size: NonZeroU16,
    /// The head size to give vLLM's layouts for
    #[arg(long, value_name = "CHANNELS", default_value = "128")]
    head_dim: NonZeroU16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the Python package knows of the vLLM beside it.
#[derive(Debug)]
pub struct Vllm {
    /// Its version, if there is one.
    pub installed: Option<String>,
    /// Whether the plugin supports that version.
    pub supported: bool,
    /// The releases that the plugin supports, in words.
    pub releases: String,
}

pub fn run(args: &Args, host: &Host, vllm: Option<&Vllm>) -> Result<()> {
    let (block_size, head_dim) = (args.block_size.get().into(), args.head_dim.get().into());
    let layouts = [Bf16, F16, F32].into_iter().flat_map(|model| {
        let shape = Shape::unpaged(block_size, 1, head_dim);
        [model, F8E4M3, F8E5M2].map(|cache| Ok((model, cache, Layout::read_by_vllm(model, cache, shape)?)))
    });
    let layouts = layouts.collect::<Result<Vec<_>>>()?.into_iter();
    let out = &mut stdout();

    if args.json {
        let layouts = layouts
            .map(|(model, cache, layout)| json!({"model": model.name(), "cache": cache.name(), "layout": layout.name()}));
        let mut record = host.record();
        record["vllm"] =
            json!({"block_size": block_size, "head_dim": head_dim, "layouts": Vec::from_iter(layouts)});
        if let Some(Vllm { installed, supported, releases }) = vllm {
            record["vllm"]["support"] =
                json!({"installed": installed, "supported": supported, "releases": releases});
        }
        return Ok(writeln!(out, "{record:#}")?);
    }

    host.write_heading(out)?;
    for (backend, obstacle) in &host.backends {
        match obstacle {
            None => writeln!(out, "{}: available", label(*backend))?,
            Some(reason) => writeln!(out, "{backend}: not available: {reason}")?,
        }
    }
    if let Some(Vllm { installed, supported, releases }) = vllm {
        let state = match installed {
            Some(version) if *supported => format!("{version} is supported"),
            Some(version) => format!("{version} is not supported"),
            None => "not installed".to_owned(),
        };
        writeln!(out, "\nvLLM: {state} (kvpack supports {releases})")?;
    }
    writeln!(out, "\nWhat vLLM reads here, at block size {block_size} and head size {head_dim}:")?;
    writeln!(out, "  model  cache     layout")?;
    for (model, cache, layout) in layouts {
        writeln!(out, "  {model:<5}  {cache:<8}  {layout}")?;
    }
    Ok(())
}

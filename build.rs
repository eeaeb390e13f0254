//! Generates the shuffle networks for the target's instruction sets, compiles the AMX kernels, and prepares the manual's
//! pages for rustdoc.

#[path = "kernels/amx/compile.rs"]
mod amx;
mod kernels;

use std::path::PathBuf;
use std::{env, fs};

use kernels::{generator, isa};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    for isa in isa::ALL.iter().filter(|isa| isa.arch == arch) {
        fs::write(out.join(format!("{}.rs", isa.name)), generator::rust(isa))?;
    }
    fs::write(out.join("networks.h"), generator::amx_header())?;
    amx::build();
    println!("cargo::rerun-if-changed=docs/img");
    for page in PAGES {
        println!("cargo::rerun-if-changed=docs/{page}.md");
        fs::write(
            out.join(format!("{page}.md")),
            for_rustdoc(&fs::read_to_string(format!("docs/{page}.md"))?)?,
        )?;
    }
    Ok(())
}

const PAGES: [&str; 2] = ["layouts", "rust"];

/// rustdoc copies no files, so pictures go inline, and links lead to the pages' modules.
fn for_rustdoc(page: &str) -> std::io::Result<String> {
    let inlined =
        page.lines().map(|line| match line.strip_prefix("![").and_then(|line| line.rsplit_once("](")) {
            Some((_, path)) => Ok(format!(
                "<div>{}</div>",
                fs::read_to_string(format!("docs/{}", path.trim_end_matches(')')))?.trim()
            )),
            None => Ok(line.to_owned()),
        });
    let text = inlined.collect::<std::io::Result<Vec<_>>>()?.join("\n");
    Ok(PAGES
        .iter()
        .fold(text, |text, page| text.replace(&format!("]({page}.md"), &format!("](crate::guide::{page}"))))
}

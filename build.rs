//! Generates the shuffle networks for the target's instruction sets, and compiles the AMX kernels.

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
    Ok(())
}

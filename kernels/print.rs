//! Prints what the generator writes for one instruction set: `cargo run --example kernels -- avx2`.

#[path = "mod.rs"]
#[allow(dead_code, reason = "only the build asks for an instruction set's CPU")]
mod kernels;

use std::io::Write;

use kernels::{generator, isa};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args_os().nth(1).unwrap_or_default();
    let code = match isa::ALL.iter().find(|isa| name == isa.name) {
        Some(isa) => generator::rust(isa),
        None if name == "amx" => generator::amx_header(),
        None => return Err(format!("name one of amx, {}", isa::ALL.map(|isa| isa.name).join(", ")).into()),
    };
    Ok(std::io::stdout().write_all(code.as_bytes())?)
}

/// To accept a change, copy the kernel from the printed code into the snapshot.
#[test]
fn a_short_kernel_is_as_the_snapshot_shows() {
    let (code, snapshot) = (generator::rust(&isa::ALL[1]), include_str!("snapshot.txt"));
    let kernel =
        code.split_inclusive("\n}\n\n").find(|kernel| kernel.lines().next() == snapshot.lines().next());
    assert_eq!(kernel.map(str::trim_end), Some(snapshot.trim_end()));
}

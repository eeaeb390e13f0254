//! Runs AMX and AVX-512 instructions on a CPU that lacks them. For tests only.
//!
//! Loading this library installs a `SIGILL` handler that decodes the instruction, carries it out on
//! per-thread shadow registers, and resumes. What real hardware would refuse, and what the emulator
//! does not know, aborts the process with a message. Memory is accessed in place, so guard pages
//! still fault. It also stands in for Linux's permission. Only a build by `scripts/emulated` accepts it.
//!
//! To teach it an instruction, add the mnemonic to a table in `avx512`. Its tests provoke each abort, and
//! compare every vector instruction that has an AVX2 form with the CPU's own result. A virtual machine
//! that enables AMX's state but hides the palette does not trap, so there `amx` is skipped.
#![cfg(all(target_arch = "x86_64", target_os = "linux"))]

mod avx512;
mod cpu;
pub mod machine;
mod native;
mod signal;
mod thread;
mod tiles;

use std::io::Write;

use iced_x86::{FastFormatter, Instruction};

/// Why an instruction cannot be carried out.
type Fault = String;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = signal::install;

fn abort(instruction: &Instruction, fault: &str) -> ! {
    let mut text = String::new();
    FastFormatter::new().format(instruction, &mut text);
    let address = instruction.ip();
    // Not `eprintln!`: a test harness would capture it and lose it in the abort.
    let _ = writeln!(std::io::stderr(), "kvpack-emulator: {fault}: `{text}` at {address:#x}");
    std::process::abort()
}

//! The `kvpack` program: shows, checks and times kvpack's backends on this machine.

mod bench;
mod check;
mod fatal;
mod host;
mod info;
mod memory;
mod progress;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use host::Host;

#[global_allocator]
static ALLOCATOR: memory::Allocator = memory::Allocator;

/// Shows, checks and times kvpack's backends on this machine.
///
/// KVPACK_BACKEND forces the selected backend, as it does in the library.
#[derive(Debug, Parser)]
#[command(name = "kvpack", version)]
enum Command {
    /// Show the CPU, its backends, and the layouts that vLLM reads on it
    Info(info::Args),
    /// Compare every backend that runs here with the reference
    Check(check::Args),
    /// Time the backends beside the speed of memory
    Bench(bench::Args),
}

fn main() -> ExitCode {
    memory::catch_other_failures();
    let command = Command::parse();
    let result = Host::detect().and_then(|host| match command {
        Command::Info(args) => info::run(&args, &host),
        Command::Check(args) => check::run(&args, &host),
        Command::Bench(args) => bench::run(&args, &host),
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        fatal::exit(format_args!("{error:#}"));
    }
    ExitCode::FAILURE
}

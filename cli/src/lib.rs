//! The `kvpack` program: shows, checks and times kvpack's backends on this machine.
//!
//! It is a library so that the Python package can hold it too, and is not a stable API.

mod bench;
mod check;
mod fatal;
mod host;
mod info;
mod memory;
mod progress;
mod record;

use std::ffi::OsString;
use std::{io, panic, process};

use clap::Parser;

use host::Host;
pub use info::Vllm;
pub use memory::Allocator;

/// Shows, checks and times kvpack's backends on this machine.
///
/// Each command asks Linux for AMX, and so selects the backend that an engine with that permission would get, unless
/// KVPACK_BACKEND forces another. The exit status is 2 for a bad flag, and 1 for any other error.
#[derive(Debug, Parser)]
#[command(name = "kvpack", version)]
enum Command {
    /// Show the CPU, its backends, and the layouts that vLLM reads on it
    ///
    /// Scripts can match the line `selected: NAME`, or read `.selected.backend` from the JSON. From Python, a line that
    /// starts with `vLLM:` says whether the installed release `is supported`, `is not supported` or is `not installed`.
    /// In the JSON, `.vllm.support` has `installed`, `supported` and `releases`.
    Info(info::Args),
    /// Compare every backend that runs here with the reference
    ///
    /// Thousands of conversions run between guard pages, and every byte is compared with a model of the layouts that
    /// shares no code with the library. They cover every layout, cast and benchmark case, both kinds of store,
    /// prefetching, misaligned buffers and threads. Attention is compared with its definition in f64, and must be right
    /// on a real cache only once that is packed. A backend that cannot run is named as skipped.
    Check(check::Args),
    /// Time the backends beside the speed of memory
    Bench(bench::Args),
    /// Check, then time packing and attention on every backend and thread count, as JSON Lines
    Record(record::Args),
}

/// Takes over the process and ends it with the program's status. The first argument is the program's name.
/// The caller's global allocator should be an [`Allocator`].
pub fn run(arguments: impl IntoIterator<Item = OsString>, vllm: Option<Vllm>) -> ! {
    memory::catch_failures();
    let arguments = Vec::from_iter(arguments);
    // Rust's own status for a panic, which Python would turn into an exception.
    process::exit(panic::catch_unwind(|| status(&arguments, vllm.as_ref())).unwrap_or(101))
}

fn status(arguments: &[OsString], vllm: Option<&Vllm>) -> i32 {
    let command = Command::parse_from(arguments);
    let result = Host::detect().and_then(|host| match command {
        Command::Info(args) => info::run(&args, &host, vllm),
        Command::Check(args) => check::run(&args, &host, &mut io::stdout()),
        Command::Bench(args) => bench::run(&args, &host, &arguments[1..]),
        Command::Record(args) => record::run(&args, &host),
    });
    let Err(error) = result else { return 0 };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        fatal::exit(format_args!("{error:#}"));
    }
    1
}

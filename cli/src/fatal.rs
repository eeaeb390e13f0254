//! Ending the program where an error cannot be returned.

use std::fmt::Display;
use std::io::{Write, stderr};

/// Prints an error, if standard error takes it, and exits with status 1. It allocates nothing.
pub fn exit(error: impl Display) -> ! {
    // Held to the end, so that threads which fail together print one message.
    let mut stderr = stderr().lock();
    let _ = writeln!(stderr, "error: {error}");
    // SAFETY: the call has no preconditions. Unlike `process::exit`, it runs no destructors.
    unsafe { libc::_exit(1) }
}

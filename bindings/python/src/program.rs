//! The `kvpack` program, for `python -m kvpack`.

use std::ffi::OsString;

use pyo3::prelude::*;

// Outside the program, the library must see a failure to raise `MemoryError`.
#[cfg(unix)]
#[global_allocator]
static ALLOCATOR: kvpack_cli::Allocator<false> = kvpack_cli::Allocator;

/// Runs the program, which ends the process. `vllm` holds the fields of `kvpack_cli::Vllm`.
#[pyfunction]
#[pyo3(name = "_run_program", signature = (arguments, vllm, /))]
pub fn run_program(arguments: Vec<OsString>, vllm: Option<(Option<String>, bool, String)>) -> PyResult<()> {
    #[cfg(unix)]
    {
        let vllm =
            vllm.map(|(installed, supported, releases)| kvpack_cli::Vllm { installed, supported, releases });
        kvpack_cli::run(arguments, vllm)
    }
    #[cfg(not(unix))]
    {
        drop((arguments, vllm));
        Err(pyo3::exceptions::PySystemExit::new_err("error: the kvpack program runs only on Unix"))
    }
}

//! `kvpack._native`: turns Python's tensors and arguments into kvpack's formats and jobs.

mod attention;
mod cache;
mod cast;
mod convert;
mod device;
mod dtype;
mod error;
mod export;
mod ids;
mod job;
#[cfg(target_os = "linux")]
mod openmp;
mod place;
mod plan_cache;
mod queries;
mod rocm_axes;
mod tensor;
mod threads;
mod vllm_op;

use std::ffi::OsString;

use pyo3::prelude::*;

// Outside the program, the library must see a failure to raise `MemoryError`.
#[cfg(unix)]
#[global_allocator]
static ALLOCATOR: kvpack_cli::Allocator<false> = kvpack_cli::Allocator;

/// Runs the program for `python -m kvpack`, which ends the process. `vllm` holds the fields of `kvpack_cli::Vllm`.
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

// What torch lends through DLPack is valid only while no other thread runs Python.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        attention::attend,
        cache::Cache,
        cast::{Dequantize, Quantize, Rescale},
        convert::{convert, pack, unpack},
        device::Batch,
        plan_cache::plans_built,
        queries::{Backend, backends, enable_backend, heads_of_rank, selected_backend, vllm_layout},
        rocm_axes::tile_shapes,
        run_program,
        vllm_op::reshape_and_cache,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        #[cfg(target_os = "linux")]
        crate::openmp::remember_process();
        Ok(())
    }
}

//! `kvpack._native`: turns Python's tensors and arguments into kvpack's formats and jobs.

mod autograd;
mod backend;
mod cache;
mod cast;
mod convert;
mod device;
mod dtype;
mod engine;
mod error;
mod export;
mod ids;
mod job;
mod message;
mod method;
mod names;
#[cfg(target_os = "linux")]
mod openmp;
mod pack;
mod pages;
mod place;
mod plans;
mod program;
mod scale;
mod step;
mod tensor;
mod threads;
mod vllm_op;

// What torch lends through DLPack is valid only while no other thread runs Python.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        backend::{Backend, backends, enable_backend, selected_backend},
        cache::Cache,
        cast::{Dequantize, Quantize, Rescale},
        convert::convert,
        device::Batch,
        engine::{heads_of_rank, vllm_layout},
        pack::{pack, unpack},
        pages::tile_shapes,
        plans::plans_built,
        program::run_program,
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

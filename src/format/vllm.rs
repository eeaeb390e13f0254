//! Which layout vLLM's CPU attention reads. The bindings and the vLLM plugin ask here.

use super::{DType, Layout, Shape};
use crate::{Error, Result};

/// The matrix unit that vLLM would find.
#[derive(Clone, Copy, Debug)]
enum MatrixUnit {
    Amx,
    ArmBf16,
}

impl Layout {
    /// The layout that vLLM reads on this CPU, for a model of type `model` with a cache of type `cache`.
    ///
    /// The two types are the same unless the cache is fp8. The answer assumes a vLLM built with the
    /// CPU's features.
    ///
    /// # Errors
    ///
    /// `model` is not f16, bf16 or f32.
    pub fn read_by_vllm(model: DType, cache: DType, shape: Shape) -> Result<Self> {
        if !matches!(model, DType::F16 | DType::Bf16 | DType::F32) {
            return Err(Error::InvalidModelType { model });
        }
        Ok(choose(matrix_unit(), model, cache, shape))
    }
}

fn choose(unit: Option<MatrixUnit>, model: DType, cache: DType, shape: Shape) -> Layout {
    if shape.is_latent() {
        return Layout::Plain;
    }
    let tiles_fit = [shape.block_size, shape.key_dim, shape.value_dim].iter().all(|n| n.is_multiple_of(32));
    match unit.filter(|_| tiles_fit && model == DType::Bf16) {
        Some(MatrixUnit::Amx) if cache.size() <= 2 => Layout::Amx,
        Some(MatrixUnit::ArmBf16) if cache.size() == 2 => Layout::Bfmmla,
        _ => Layout::Vec,
    }
}

fn matrix_unit() -> Option<MatrixUnit> {
    #[cfg(target_arch = "x86_64")]
    let (amx, arm_bf16) = {
        // CPUID traps to the hypervisor, which costs more than packing a block.
        static AMX_TILE: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            is_x86_feature_detected!("avx512f") && std::arch::x86_64::__cpuid_count(7, 0).edx & (1 << 24) != 0
        });
        (*AMX_TILE, false)
    };
    #[cfg(target_arch = "aarch64")]
    let (amx, arm_bf16) = (false, std::arch::is_aarch64_feature_detected!("bf16"));
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let (amx, arm_bf16) = (false, false);

    amx.then_some(MatrixUnit::Amx).or(arm_bf16.then_some(MatrixUnit::ArmBf16))
}

#[cfg(test)]
mod tests {
    use super::MatrixUnit::{Amx, ArmBf16};
    use super::*;
    use DType::{Bf16, F8E4M3, F16, F32};

    #[test]
    fn follows_vllms_rule() {
        for (unit, model, cache, block_size, dim, expected) in [
            (Some(Amx), Bf16, Bf16, 64, 128, Layout::Amx),
            (Some(Amx), Bf16, F8E4M3, 64, 128, Layout::Amx),
            (Some(Amx), F16, F8E4M3, 64, 128, Layout::Vec),
            (Some(Amx), F16, F16, 64, 128, Layout::Vec),
            (Some(Amx), F32, F32, 64, 128, Layout::Vec),
            (Some(Amx), Bf16, Bf16, 16, 128, Layout::Vec),
            (Some(Amx), Bf16, Bf16, 64, 80, Layout::Vec),
            (Some(ArmBf16), Bf16, Bf16, 64, 128, Layout::Bfmmla),
            (Some(ArmBf16), F16, F16, 64, 128, Layout::Vec),
            (None, Bf16, Bf16, 64, 128, Layout::Vec),
        ] {
            let shape = Shape::unpaged(block_size, 1, dim);
            assert_eq!(choose(unit, model, cache, shape), expected, "{unit:?} {model} {cache} {shape:?}");
        }
        assert_eq!(choose(Some(Amx), Bf16, Bf16, Shape::latent(1, 64, 576)), Layout::Plain);
    }
}

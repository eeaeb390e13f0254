//! What the `amx` backend promises a host that runs AMX code of its own.
#![cfg(target_arch = "x86_64")]

use std::arch::asm;
use std::io::Write;

use kvpack::{Attention, Backend, DType, Format, Layout, Order, Plan, Shape};

fn pack(backend: Option<Backend>) -> Vec<u16> {
    let shape = Shape { blocks: 2, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let plain = Format::fused(DType::Bits16, shape, Order::HeadMajor).unwrap();
    let builder = Plan::builder(plain, plain.with_layout(Layout::Amx).unwrap());
    let builder = if let Some(backend) = backend { builder.backend(backend) } else { builder };
    let mut cache: Vec<u16> = (0..plain.elements()).map(|index| index as u16).collect();
    builder.build().unwrap().run_in_place(&mut cache, &[1, 0]).unwrap();
    cache
}

/// The thread's tile configuration after it loads `config` and packs with tiles.
fn config_after_packing(config: [u8; 64]) -> [u8; 64] {
    let mut after = [0xff; 64];
    // SAFETY: the caller has enabled AMX, and passes a valid configuration.
    unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr()) };
    assert_eq!(pack(Some(Backend::Amx)), pack(Some(Backend::Scalar)));
    // SAFETY: writes the 64 bytes of `after`.
    unsafe { asm!("sttilecfg [{}]", "tilerelease", in(reg) after.as_mut_ptr()) };
    after
}

/// One test, because permission belongs to the whole process.
#[test]
fn permission_is_not_asked_unbidden_and_the_tile_configuration_survives() {
    if std::env::var_os("KVPACK_BACKEND").is_none() {
        let before = Backend::Amx.available();
        pack(None);
        assert_eq!(Backend::Amx.available(), before, "automatic selection asked for permission");
    }
    if let Err(error) = Backend::Amx.enable() {
        // Past the harness's capture, so that a skip is never silent.
        let _ = writeln!(std::io::stderr(), "skipped the tile configuration test: {error}");
        return;
    }
    assert_eq!(Backend::Amx.available(), Ok(()));

    if std::env::var_os("KVPACK_BACKEND").is_none() {
        for (dtype, group, backend) in [
            (DType::Bf16, 2, Backend::Avx512),
            (DType::Bf16, 4, Backend::Amx),
            (DType::F16, 8, Backend::Avx512),
        ] {
            let format = Format::fused(dtype, Shape::unpaged(64, 1, 64), Order::HeadMajor).unwrap();
            assert_eq!(Attention::builder(format, group, dtype).build().unwrap().backend(), backend);
        }
    }

    let released = [0; 64];
    let mut engines = released;
    // Palette 1, where tile 0 is 3 rows of 8 bytes and tile 7 is 16 rows of 32.
    for (offset, byte) in [(0, 1), (16, 8), (48, 3), (30, 32), (55, 16)] {
        engines[offset] = byte;
    }
    for config in [released, engines] {
        assert_eq!(config_after_packing(config), config);
    }
}

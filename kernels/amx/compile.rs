//! Compiles the `amx` backend's C, where the target and the compiler allow.

/// Sets `cfg(kvpack_amx)` if the backend is built, and `cfg(kvpack_emulated)` for `scripts/emulated`.
pub fn build() {
    println!("cargo::rustc-check-cfg=cfg(kvpack_amx, kvpack_emulated)");
    println!("cargo::rerun-if-env-changed=KVPACK_EMULATED");
    let is = |name, value| std::env::var(name).is_ok_and(|actual| actual == value);
    // Miri calls no C, and tile permission is asked for in Linux's way.
    if std::env::var_os("CARGO_CFG_MIRI").is_some()
        || !(is("CARGO_CFG_TARGET_ARCH", "x86_64")
            && is("CARGO_CFG_TARGET_OS", "linux")
            && is("CARGO_CFG_TARGET_POINTER_WIDTH", "64"))
    {
        return;
    }
    if is("KVPACK_EMULATED", "1") {
        println!("cargo::rustc-cfg=kvpack_emulated");
    }
    #[cfg(feature = "amx")]
    compile();
}

#[cfg(feature = "amx")]
fn compile() {
    // The same optimised object in every profile, so that tests run what users run.
    let compiled = cc::Build::new()
        .file("kernels/amx/patches.c")
        .includes(std::env::var_os("OUT_DIR"))
        .opt_level(2)
        .flag("-std=gnu11")
        .flag("-mavx512f")
        .flag("-mavx512bw")
        // Zig's baseline CPU turns off 512-bit registers, and -mavx512f does not turn them on again.
        .flag_if_supported("-mevex512")
        .flag("-fvisibility=hidden")
        .try_compile("kvpack_amx");
    match compiled {
        Ok(()) => println!("cargo::rustc-cfg=kvpack_amx"),
        Err(error) => println!("cargo::warning=building without the amx backend: {error}"),
    }
}

//! The real C kernels pass under emulation, and fail once a fault is planted in their source.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::process::Command;

use kvpack_emulator::machine;

use crate::build_time::generator;
use crate::{assert_dies, permit_tiles, skipped_unless, test_name, tiles_are_native};

type Patch = unsafe extern "C" fn(*const u16, usize, *mut u16, usize);
type Bracket = unsafe extern "C" fn(*mut [u8; 64]);

fn cannot_run() -> bool {
    let has_avx512 = machine::emulates_avx512() || is_x86_feature_detected!("avx512bw");
    tiles_are_native() || skipped_unless(has_avx512, "this CPU lacks AVX2")
}

/// Compiles and loads the kernels, with `right` replaced by `wrong`.
fn load(right: &str, wrong: &str) -> *mut c_void {
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../kernels/amx");
    let source = std::fs::read_to_string(kernels.join("patches.c")).unwrap();
    assert!(source.contains(right), "the kernels no longer contain `{right}`");
    let stem = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test_name());
    let (file, library) = (stem.with_extension("c"), stem.with_extension("so"));
    std::fs::write(
        &file,
        source.replace(right, wrong).replace("#include \"networks.h\"", &generator::amx_header()),
    )
    .unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-mavx512f", "-mavx512bw", "-shared", "-fPIC", "-I"]).arg(kernels);
    assert!(compiler.arg(file).arg("-o").arg(&library).status().unwrap().success());
    let library = CString::new(library.into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the library has no initialisers.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW) };
    assert!(!handle.is_null());
    handle
}

/// Whether the library transposes 32 x 32 elements out of rows of 48.
fn transposes(library: *mut c_void) -> bool {
    let symbol = |name: &CStr| {
        // SAFETY: `library` is loaded.
        let address = unsafe { libc::dlsym(library, name.as_ptr()) };
        assert!(!address.is_null());
        address
    };
    let source: Vec<u16> = (0..32 * 48).collect();
    let (mut transposed, mut saved) = ([0; 32 * 32], [0; 64]);
    permit_tiles();
    // SAFETY: these are the C functions' signatures, and both buffers hold 32 rows at their strides.
    unsafe {
        use std::mem::transmute;
        transmute::<*mut c_void, Bracket>(symbol(c"kvpack_amx_enter"))(&raw mut saved);
        transmute::<*mut c_void, Patch>(symbol(c"kvpack_amx_transpose"))(
            source.as_ptr(),
            96,
            transposed.as_mut_ptr(),
            64,
        );
        transmute::<*mut c_void, Bracket>(symbol(c"kvpack_amx_leave"))(&raw mut saved);
    }
    (0..32 * 32).all(|index| transposed[index] == source[index % 32 * 48 + index / 32])
}

#[test]
fn the_kernel_as_written_is_right() {
    assert!(cannot_run() || transposes(load("", "")));
}

#[test]
fn a_wrong_stride_is_caught() {
    assert!(
        cannot_run() || !transposes(load("LOAD_TILE(0, from, stride)", "LOAD_TILE(0, from, TILE_ROW_BYTES)"))
    );
}

#[test]
fn an_unconfigured_tile_is_caught() {
    if !cannot_run() {
        assert_dies(libc::SIGABRT, "tile 3 is not configured", || {
            transposes(load("[0 ... 7]", "[0 ... 2]"));
        });
    }
}

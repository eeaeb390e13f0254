//! Asks the test-only emulator about the machine. Only `scripts/emulated` builds this in.
#![cfg_attr(not(kvpack_amx), allow(dead_code))]

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// # Safety
///
/// `F` must be the type of the emulator's function of that name.
unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: a null library means every loaded one, and `name` is terminated.
    let address = unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) };
    assert!(!address.is_null(), "this build of kvpack only runs under scripts/emulated");
    // SAFETY: the address is that of a function of type `F`.
    unsafe { std::mem::transmute_copy(&address) }
}

fn ask(question: &CStr) -> bool {
    // SAFETY: both questions have this type.
    unsafe { function::<extern "C" fn() -> bool>(question)() }
}

pub fn avx512() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| ask(c"kvpack_emulator_emulates_avx512"));
    *ANSWER
}

pub fn tiles() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| ask(c"kvpack_emulator_emulates_tiles"));
    *ANSWER
}

pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let mut answer = [0; 4];
    // SAFETY: that is its type.
    unsafe {
        function::<extern "C" fn(u32, u32, &mut [u32; 4])>(c"kvpack_emulator_cpuid")(
            leaf,
            subleaf,
            &mut answer,
        )
    };
    answer
}

pub fn xcr0() -> u64 {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn() -> u64>(c"kvpack_emulator_xcr0")() }
}

/// # Safety
///
/// `argument` must suit `option`.
pub unsafe fn arch_prctl(option: u64, argument: u64) -> i64 {
    // SAFETY: that is its type, and the caller vouches for the arguments.
    unsafe {
        function::<unsafe extern "C" fn(u64, u64) -> i64>(c"kvpack_emulator_arch_prctl")(option, argument)
    }
}

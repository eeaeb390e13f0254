//! The versions of the library and of its binary interface.

use std::ffi::c_char;

use crate::arguments::permanent;
use crate::status::{KVPACK_ERROR_ABI, boundary, kvpack_status};

/// Rises when programs must be rebuilt. It is the number in the shared library's name.
pub const KVPACK_ABI_MAJOR: u32 = 1;

/// Rises when functions, constants or trailing struct fields are added.
pub const KVPACK_ABI_MINOR: u32 = 4;

/// Headers before this one had shorter structs, which the library does not read.
const OLDEST_MINOR: u32 = 3;

/// Checks that the library has all that a header declares. Pass KVPACK_ABI_MAJOR and KVPACK_ABI_MINOR.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn kvpack_check_abi(major: u32, minor: u32) -> kvpack_status {
    boundary(|| {
        if major == KVPACK_ABI_MAJOR && (OLDEST_MINOR..=KVPACK_ABI_MINOR).contains(&minor) {
            return Ok(());
        }
        Err(KVPACK_ERROR_ABI.because(format!(
            "the program needs ABI {major}.{minor}, but the library has {KVPACK_ABI_MAJOR}.{KVPACK_ABI_MINOR}"
        )))
    })
}

/// The library's release, as "MAJOR.MINOR.PATCH". The text lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn kvpack_version() -> *const c_char {
    permanent(env!("CARGO_PKG_VERSION"))
}

//! Backends, which C knows by name.

use std::ffi::c_char;

use kvpack::Backend;

use crate::arguments::{output, permanent, text};
use crate::status::{Result, boundary, kvpack_status};

/// # Safety
///
/// `name` must be null or a terminated string.
pub(crate) unsafe fn named(name: *const c_char) -> Result<Backend> {
    // SAFETY: the caller passes on C's string.
    Ok(unsafe { text(name, "the backend's name") }?.parse()?)
}

/// The name of backend `index`, whether or not it can run here; NULL past the last. It lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn kvpack_backend_name(index: usize) -> *const c_char {
    Backend::ALL.get(index).map_or(std::ptr::null(), |backend| permanent(backend.name()))
}

/// KVPACK_OK if the backend can run now, or else an error that says why. It changes nothing in the process.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_backend_available(name: *const c_char) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| Ok(unsafe { named(name) }?.available()?))
}

/// Like kvpack_backend_available, but first asks the operating system for any permission that it needs.
///
/// Only "amx" needs one. Linux grants it to the whole process, after which sigaltstack refuses small
/// stacks, so kvpack asks only here and where that backend is forced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_backend_enable(name: *const c_char) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| Ok(unsafe { named(name) }?.enable()?))
}

/// The backend that plans use unless they force one, and why it was chosen. Both texts last for ever.
///
/// It fails if the environment variable KVPACK_BACKEND names one that is unknown or cannot run here.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_backend_selected(
    name: *mut *const c_char,
    reason: *mut *const c_char,
) -> kvpack_status {
    boundary(|| {
        let selection = Backend::selected()?;
        // SAFETY: the header's contract.
        unsafe {
            output(name, "name")?.write(permanent(selection.backend.name()));
            output(reason, "reason")?.write(permanent(&selection.reason));
        }
        Ok(())
    })
}

//! Reading what C passes, and handing results back.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use crate::status::{KVPACK_ERROR_ABI, KVPACK_ERROR_ARGUMENT, Result};

/// No version's struct will be this large, so such a `struct_size` was never set.
const MAX_STRUCT_SIZE: usize = 4096;

fn check_pointer<T>(pointer: *const T, name: &str) -> Result {
    if pointer.is_null() {
        return Err(KVPACK_ERROR_ARGUMENT.because(format!("{name} is NULL")));
    }
    if !pointer.is_aligned() {
        return Err(KVPACK_ERROR_ARGUMENT.because(format!("{name} at {pointer:p} is misaligned")));
    }
    Ok(())
}

/// # Safety
///
/// A pointer that is aligned and not null must point to a `T` for `'a`.
pub(crate) unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check_pointer(pointer, name)?;
    // SAFETY: C promises that a pointer which is not null is valid.
    Ok(unsafe { &*pointer })
}

/// # Safety
///
/// A pointer that is aligned and not null must point to a `T` for `'a`.
pub(crate) unsafe fn optional<'a, T>(pointer: *const T, name: &str) -> Result<Option<&'a T>> {
    // SAFETY: the caller vouches for a pointer that is not null.
    (!pointer.is_null()).then(|| unsafe { required(pointer, name) }).transpose()
}

/// A place for a result.
///
/// # Safety
///
/// A pointer that is aligned and not null must be writable, and used by nothing else, for `'a`.
pub(crate) unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check_pointer(pointer, name)?;
    // SAFETY: C promises that the place is writable, and it need not be initialised.
    Ok(unsafe { &mut *pointer.cast() })
}

/// An array, whose pointer may be null if it is empty.
///
/// # Safety
///
/// A pointer that is aligned and not null must point to `count` entries for `'a`.
pub(crate) unsafe fn list<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_pointer(pointer, name)?;
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(KVPACK_ERROR_ARGUMENT.because(format!("{name} cannot have {count} entries")));
    }
    // SAFETY: C promises `count` entries, and the pointer and size were checked above.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// # Safety
///
/// A pointer that is not null must point to a terminated string.
pub(crate) unsafe fn text(pointer: *const c_char, name: &str) -> Result<String> {
    check_pointer(pointer, name)?;
    // SAFETY: C promises a terminated string.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// A copy of a struct that starts with `struct_size`. A newer header's is accepted if it sets no newer field.
///
/// # Safety
///
/// A pointer that is aligned and not null must point to as many bytes as its size says.
pub(crate) unsafe fn growable<T>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: every version of the struct starts with its size.
    let (size, known) = (*unsafe { required(pointer.cast::<usize>(), name) }?, size_of::<T>());
    if !(known..=MAX_STRUCT_SIZE).contains(&size) {
        let message = format!("{name}->struct_size is {size}: set it to the struct's sizeof, {known}");
        return Err(KVPACK_ERROR_ABI.because(message));
    }
    // SAFETY: C promises `size` bytes.
    if unsafe { std::slice::from_raw_parts(pointer.add(1).cast::<u8>(), size - known) }
        .iter()
        .any(|&byte| byte != 0)
    {
        let message = format!("{name} sets a field past byte {known}, which needs a newer kvpack");
        return Err(KVPACK_ERROR_ABI.because(message));
    }
    // SAFETY: it has all the fields of a `T`, which are numbers and pointers, and the alignment of the first.
    Ok(unsafe { pointer.read() })
}

/// What the constant `code` stands for in `table`.
pub(crate) fn constant<T: Copy>(code: u32, table: &[(u32, T)], name: &str, prefix: &str) -> Result<T> {
    let entry = table.iter().find(|&&(known, _)| known == code);
    entry.map(|&(_, value)| value).ok_or_else(|| {
        KVPACK_ERROR_ARGUMENT.because(format!("{name} is {code}: it must be one of the {prefix}_* constants"))
    })
}

/// Refuses a field that is set but would have no effect.
pub(crate) fn refuse_if(is_set: bool, rule: &str) -> Result {
    if is_set { Err(KVPACK_ERROR_ARGUMENT.because(rule)) } else { Ok(()) }
}

/// A C string that lasts for ever. It is for the few names and reasons that a process has.
pub(crate) fn permanent(text: &str) -> *const c_char {
    static KEPT: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).unwrap_or_default();
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    kept.insert(text.clone());
    kept.get(&text).map_or(c"".as_ptr(), |kept| kept.as_ptr())
}

//! Turning errors and panics into statuses and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use kvpack::{Error, ErrorKind};

/// How a call ended. Later versions may add errors, so compare with KVPACK_OK.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum kvpack_status {
    /// It succeeded.
    KVPACK_OK = 0,
    /// A NULL or misaligned argument, an unknown constant or name, or a value that does not apply.
    KVPACK_ERROR_ARGUMENT = 1,
    /// The caller needs another version of the library, or a `struct_size` is wrong.
    KVPACK_ERROR_ABI = 2,
    /// The shape, strides, element type and layout do not describe a cache.
    KVPACK_ERROR_FORMAT = 3,
    /// The two formats and the options do not suit each other, or cannot run in place.
    KVPACK_ERROR_PLAN = 4,
    /// A buffer is NULL, misaligned or of the wrong length, or overlaps another, or cannot be shown not to.
    KVPACK_ERROR_BUFFER = 5,
    /// A block id, slot or token count does not suit the caches.
    KVPACK_ERROR_REQUEST = 6,
    /// This CPU, operating system or build cannot run the backend.
    KVPACK_ERROR_BACKEND = 7,
    /// A job's calls came in the wrong order, or a piece does not exist or has run.
    KVPACK_ERROR_JOB = 8,
    /// A bug in kvpack. The blocks that were being written are undefined.
    KVPACK_ERROR_INTERNAL = 9,
    /// Working memory could not be allocated. Nothing has been written.
    KVPACK_ERROR_MEMORY = 10,
}
pub(crate) use kvpack_status::*;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: kvpack_status,
    pub message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl kvpack_status {
    pub(crate) fn because(self, message: impl Into<String>) -> Failure {
        Failure { status: self, message: message.into() }
    }
}

impl Failure {
    /// Says which argument the failure is about.
    pub fn within(self, argument: &str) -> Self {
        self.status.because(format!("{argument}: {}", self.message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Format => KVPACK_ERROR_FORMAT,
            ErrorKind::Plan | ErrorKind::HeadRange | ErrorKind::Cast => KVPACK_ERROR_PLAN,
            ErrorKind::Buffer => KVPACK_ERROR_BUFFER,
            ErrorKind::Request | ErrorKind::OutOfRange => KVPACK_ERROR_REQUEST,
            ErrorKind::Backend => KVPACK_ERROR_BACKEND,
            ErrorKind::Memory => KVPACK_ERROR_MEMORY,
            _ => KVPACK_ERROR_ARGUMENT,
        };
        status.because(error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `body`, and makes a failure of a panic.
pub(crate) fn catch(body: impl FnOnce() -> Result) -> Result {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(KVPACK_ERROR_INTERNAL.because(format!("bug in kvpack: {}", text.unwrap_or("a panic"))))
    })
}

/// The body of every function that returns a status.
pub(crate) fn boundary(body: impl FnOnce() -> Result) -> kvpack_status {
    let Err(Failure { status, message }) = catch(body) else { return KVPACK_OK };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // A thread that is exiting has nowhere to keep the message.
    _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// Why this thread's latest failed call failed, or "" if none has.
///
/// The text lasts until another call fails on this thread, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn kvpack_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(boundary(|| panic!("literal")), KVPACK_ERROR_INTERNAL);
        assert_eq!(LAST_ERROR.take().as_c_str(), c"bug in kvpack: literal");
        assert_eq!(boundary(|| std::panic::panic_any("with\0nul".to_owned())), KVPACK_ERROR_INTERNAL);
        assert_eq!(LAST_ERROR.take().as_c_str(), c"bug in kvpack: with nul");
    }
}

//! Reporting a backend that touches a guard page or writes to its source, which is a segmentation fault.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::fatal;

/// While it lives, a segmentation fault ends the program with an error that names what was running.
#[derive(Debug)]
pub struct Watch(libc::sigaction);

static RUNNING: Mutex<String> = Mutex::new(String::new());

impl Watch {
    pub fn start(what: String) -> Self {
        *running() = what;
        // SAFETY: all zeros is a valid `sigaction`, and `report` has the signature of a plain handler.
        unsafe {
            let [mut action, mut before]: [libc::sigaction; 2] = std::mem::zeroed();
            action.sa_sigaction = report as *const () as usize;
            libc::sigaction(libc::SIGSEGV, &raw const action, &raw mut before);
            Self(before)
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // SAFETY: this is the action that `start` replaced.
        unsafe { libc::sigaction(libc::SIGSEGV, &raw const self.0, std::ptr::null_mut()) };
    }
}

fn running() -> MutexGuard<'static, String> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The fault interrupts a conversion, which holds neither of the locks that this takes.
extern "C" fn report(_signal: libc::c_int) {
    fatal::exit(format_args!("FAILED: {} wrote to its source or reached outside a buffer", running()));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use kvpack_model::{Guarded, Placement};

    use super::*;

    #[test]
    fn a_write_to_a_guard_page_is_a_named_failure() {
        const CHILD: &str = "KVPACK_TEST_STRAY";
        if std::env::var_os(CHILD).is_some() {
            let mut buffer = Guarded::new(64, 1, Placement::AtEnd);
            let _watch = Watch::start("the culprit".to_owned());
            // SAFETY: the page is the buffer's own guard, so the write ends this child and changes nothing.
            return unsafe { buffer.bytes_mut().as_mut_ptr_range().end.write_volatile(0) };
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("a_write_to_a_guard_page").env(CHILD, "1").output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains("error: FAILED: the culprit wrote"));
    }
}

//! Turning any lack of memory into an error and exit status 1, where Rust would abort.
//!
//! Under a cap any allocation can be the one that fails, however small, and most are in code that cannot
//! return an error.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, panic};

use crate::fatal;

const REMEDY: &str = "allow more memory, or use a smaller workload";

static CATCHING: AtomicBool = AtomicBool::new(false);

/// The system's allocator. Once the program runs, or `ALWAYS`, it ends the process where it would fail.
#[derive(Debug)]
pub struct Allocator<const ALWAYS: bool>;

// SAFETY: every call goes to `System` unchanged, and nothing unwinds.
unsafe impl<const ALWAYS: bool> GlobalAlloc for Allocator<ALWAYS> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is the system allocator's too.
        granted::<ALWAYS>(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is the system allocator's too.
        granted::<ALWAYS>(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is the system allocator's too.
        granted::<ALWAYS>(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is the system allocator's too.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn granted<const ALWAYS: bool>(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() && (ALWAYS || CATCHING.load(Relaxed)) {
        fatal::exit(format_args!("cannot allocate another {} KiB: {REMEDY}", bytes.div_ceil(1024)));
    }
    memory
}

/// Covers the whole process from now on, including memory that does not come from the [`Allocator`].
pub fn catch_failures() {
    CATCHING.store(true, Relaxed);

    // A new thread's signal stack and the check's guarded buffers are mapped directly, and panic if that fails.
    let (usual, cause) = (panic::take_hook(), io::Error::from_raw_os_error(libc::ENOMEM).to_string());
    panic::set_hook(Box::new(move |panic| match panic.payload_as_str() {
        Some(message) if message.contains(&cause) => exhausted(),
        _ => usual(panic),
    }));

    // glibc aborts if it cannot allocate for a new thread. Any other abort goes on when this returns.
    extern "C" fn aborting(_signal: libc::c_int) {
        if io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
            exhausted();
        }
    }
    // SAFETY: the handler has the right signature, and allocates nothing.
    unsafe { libc::signal(libc::SIGABRT, aborting as *const () as usize) };
}

fn exhausted() -> ! {
    fatal::exit(format_args!("out of memory: {REMEDY}"))
}

//! The emulator is exact where the host could hide a fault, and it can fail.
#![cfg(all(target_arch = "x86_64", target_os = "linux"))]

#[path = "../../../../kernels/mod.rs"]
#[allow(dead_code, reason = "only the C is needed")]
mod build_time;
mod kernels;
mod refusals;
mod registers;

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use kvpack_emulator::machine;

/// Whether to skip this test, naming it past the harness's capture if so.
fn skipped_unless(applies: bool, reason: &str) -> bool {
    if !applies {
        let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", test_name());
    }
    !applies
}

fn tiles_are_native() -> bool {
    skipped_unless(machine::emulates_tiles(), "this CPU runs tile instructions itself")
}

fn avx512_is_not_emulated() -> bool {
    skipped_unless(machine::emulates_avx512(), "AVX-512 is not emulated on this CPU")
}

fn permit_tiles() {
    // SAFETY: ARCH_REQ_XCOMP_PERM takes no pointer.
    assert_eq!(unsafe { machine::arch_prctl(0x1023, 18) }, 0);
}

fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// Runs the calling test again in a child, where `body` must die of `signal` and print `message`.
fn assert_dies(signal: i32, message: &str, body: impl FnOnce()) {
    const CHILD: &str = "KVPACK_EMULATOR_CHILD";
    if std::env::var_os(CHILD).is_some() {
        // SAFETY: takes no pointer. The death is expected, so it needs no core dump.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", &test_name()]).env(CHILD, "1").output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(signal), "{stderr}");
    assert!(stderr.contains(message), "{stderr}");
}

/// The address just past a writable page, where an inaccessible one begins.
fn guard_page() -> *mut u8 {
    const PAGE: usize = 4096;
    // SAFETY: maps two new pages and opens the first.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = libc::mmap(std::ptr::null_mut(), 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::mprotect(start, PAGE, libc::PROT_READ | libc::PROT_WRITE), 0);
        start.cast::<u8>().add(PAGE)
    }
}

//! Which instruction writes a cache, seen from outside: the first store to a protected page is caught.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use kvpack::{Backend, DType, Layout, Shape, Stores};
use kvpack_model::{Cache, Case, Target, buffer, buffer_mut};

use crate::{Tests, child, named};

pub const TESTS: Tests<fn()> = named![forcing_never_falls_back, a_job_large_enough_to_stream_by_itself];

/// The largest that Linux has on these CPUs.
const PAGE: usize = 64 << 10;

static WATCHED: AtomicUsize = AtomicUsize::new(0);
static WRITER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_fault(_: libc::c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: Linux passes the interrupted context, and the page is part of the test's own cache.
    unsafe {
        let registers = &(*context.cast::<libc::ucontext_t>()).uc_mcontext;
        #[cfg(target_arch = "x86_64")]
        WRITER.store(registers.gregs[libc::REG_RIP as usize] as usize, SeqCst);
        #[cfg(target_arch = "aarch64")]
        WRITER.store(registers.pc as usize, SeqCst);
        libc::mprotect(WATCHED.load(SeqCst) as *mut c_void, PAGE, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// The address of the instruction that first writes the case's destination, which starts with keys.
fn first_writer(case: &Case, backend: Backend) -> usize {
    let (source, mut destination) = (case.source.allocate(), case.destination.allocate());
    WATCHED.store(destination[0].bytes().as_ptr().expose_provenance(), SeqCst);
    // SAFETY: the handler serves one fault and is then removed, and the page is part of the destination.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut()), 0);
        assert_eq!(libc::mprotect(WATCHED.load(SeqCst) as *mut c_void, PAGE, libc::PROT_READ), 0);
    }
    case.plan(backend).unwrap().run(buffer(&source), buffer_mut(&mut destination), case.request()).unwrap();
    let writer = WRITER.swap(0, SeqCst);
    assert_ne!(writer, 0, "nothing was written");
    writer
}

/// Packs blocks of 256 KiB.
fn packing(blocks: usize) -> Case {
    let plain =
        Cache::fused(DType::Bf16, Shape { blocks, heads: 8, block_size: 64, key_dim: 128, value_dim: 128 });
    Case::new(plain, plain.with_layout(Layout::Vec), Target::Blocks((0..blocks).rev().collect()))
}

/// The backends whose own instructions write the cache.
fn native_backends() -> impl Iterator<Item = Backend> {
    Backend::ALL.iter().copied().filter(|backend| {
        if backend.is_emulated() {
            eprintln!("skipped watching the stores of {backend}: the emulator makes them");
        }
        backend.enable().is_ok() && !backend.is_emulated()
    })
}

fn forcing_never_falls_back() {
    if !child::is_child() {
        return child::rerun("stores::forcing_never_falls_back", None);
    }
    for &backend in Backend::ALL {
        assert_eq!(packing(1).plan(backend).map(|plan| plan.backend()), backend.enable().map(|()| backend));
    }
    let writers =
        Vec::from_iter(native_backends().map(|backend| (backend, first_writer(&packing(1), backend))));
    for (index, (backend, writer)) in writers.iter().enumerate() {
        let twin = writers[..index].iter().find(|(_, other)| other == writer);
        assert_eq!(twin, None, "{backend} ran the code of another backend");
    }
}

fn a_job_large_enough_to_stream_by_itself() {
    if !child::is_child() {
        return child::rerun("stores::a_job_large_enough_to_stream_by_itself", None);
    }
    packing(20).assert_right(Backend::selected().unwrap().backend);
    let streaming = [Backend::Amx, Backend::Avx512, Backend::Avx2];
    for backend in native_backends().filter(|backend| streaming.contains(backend)) {
        for (blocks, stores, streams) in [
            (20, Stores::Auto, true),
            (2, Stores::Auto, false),
            (20, Stores::Cached, false),
            (2, Stores::Streaming, true),
        ] {
            let writer = first_writer(&Case { stores, ..packing(blocks) }, backend);
            assert_eq!(is_streaming_store(writer), streams, "{backend}, {blocks} blocks, {stores:?}");
        }
    }
}

/// Whether an x86 store is `vmovntdq` or `vmovntps`.
fn is_streaming_store(instruction: usize) -> bool {
    // SAFETY: it is code that has just run, and more follows it.
    match unsafe { ptr::with_exposed_provenance::<[u8; 5]>(instruction).read() } {
        // After the two VEX prefixes, and the EVEX one.
        [0xc5, _, opcode, ..] | [0xc4, _, _, opcode, _] | [0x62, _, _, _, opcode] => {
            matches!(opcode, 0xe7 | 0x2b)
        }
        _ => false,
    }
}

//! Running a job on the OpenMP team that the process already has.
//!
//! vLLM pins the calling thread to one core, and new threads would inherit that. Its team has the rest.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::*};
use std::{mem, ptr, vec};

use kvpack::{Job, Piece};

/// Threads that fall behind leave their later pieces to the others.
const PIECES_PER_THREAD: usize = 8;
/// Until a job is large enough to be worth looking for a runtime.
const ASSUMED_THREADS: usize = 16;
/// Where to look if the runtime is not in the global scope. Going through torch finds the one that it uses,
/// whatever its wheel renamed it to.
const LIBRARIES: [&CStr; 4] = [c"libtorch_cpu.so", c"libgomp.so.1", c"libiomp5.so", c"libomp.so"];

// No locks here: a child could be forked while one was held.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
static IMPORTED_BY: AtomicU32 = AtomicU32::new(0);

type Queue<'a> = Mutex<vec::IntoIter<Piece<'a>>>;
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type MaxThreads = extern "C" fn() -> c_int;

/// GCC's entry points, which Intel's and LLVM's runtimes also have.
struct Runtime {
    parallel: Parallel,
    max_threads: MaxThreads,
}

pub fn remember_process() {
    IMPORTED_BY.store(std::process::id(), Relaxed);
}

pub fn run(job: Job<'_>) {
    let known = Runtime::known();
    let threads = known.map_or(ASSUMED_THREADS, |runtime| (runtime.max_threads)().max(1) as usize);
    if threads == 1 {
        return job.run();
    }
    let pieces = job.split(threads * PIECES_PER_THREAD);
    // A child's copy of the runtime would wait for ever on threads that only its parent has.
    let runtime = (pieces.len() > 1 && !is_forked_child()).then(|| known.or_else(Runtime::find)).flatten();
    let Some(runtime) = runtime else { return pieces.into_iter().for_each(Piece::run) };

    let queue: Queue = Mutex::new(pieces.into_iter());
    // A count of 0 is the whole team. For fewer, libgomp would end threads and lose their pinning.
    // SAFETY: `work` gets the queue that it expects, and the call waits for every thread to finish.
    unsafe { (runtime.parallel)(work, (&raw const queue).cast_mut().cast(), 0, 0) }
}

/// # Safety
///
/// `queue` must point to a live [`Queue`].
unsafe extern "C" fn work(queue: *mut c_void) {
    // SAFETY: `run` passes its own queue, which outlives the parallel region, and threads only share it.
    let queue = unsafe { &*queue.cast::<Queue>() };
    std::iter::from_fn(|| queue.lock().ok()?.next()).for_each(Piece::run);
}

impl Runtime {
    fn known() -> Option<&'static Self> {
        // SAFETY: it is null, or a box that `find` leaked.
        unsafe { RUNTIME.load(Acquire).as_ref() }
    }

    /// Loads nothing. A library that is found is never closed, so its functions stay valid.
    fn find() -> Option<&'static Self> {
        let loaded = LIBRARIES.iter().filter_map(|name| {
            // SAFETY: the name is a C string, and with `RTLD_NOLOAD` no library's code runs.
            let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            (!handle.is_null()).then_some(handle)
        });
        // The global scope comes first, as it does for torch: a preloaded runtime replaces torch's own.
        let runtime = [libc::RTLD_DEFAULT].into_iter().chain(loaded).find_map(|handle| {
            let [parallel, max_threads] = [c"GOMP_parallel", c"omp_get_max_threads"].map(|name| {
                // SAFETY: the handle is valid, and the name is a C string.
                ptr::NonNull::new(unsafe { libc::dlsym(handle, name.as_ptr()) })
            });
            // SAFETY: these are the functions' signatures in libgomp's ABI.
            unsafe {
                Some(Self {
                    parallel: mem::transmute::<*mut c_void, Parallel>(parallel?.as_ptr()),
                    max_threads: mem::transmute::<*mut c_void, MaxThreads>(max_threads?.as_ptr()),
                })
            }
        })?;
        RUNTIME.store(Box::into_raw(Box::new(runtime)), Release);
        Self::known()
    }
}

/// Whether this process is a fork that has run no program of its own, before or after it imported kvpack.
fn is_forked_child() -> bool {
    static STARTED_BY_FORK: AtomicU64 = AtomicU64::new(u64::MAX);
    /// Linux's `PF_FORKNOEXEC`.
    const FORKED: u64 = 0x40;

    if std::process::id() != IMPORTED_BY.load(Relaxed) {
        return true;
    }
    if STARTED_BY_FORK.load(Relaxed) == u64::MAX {
        STARTED_BY_FORK.store(process_flags().unwrap_or(0) & FORKED, Relaxed);
    }
    STARTED_BY_FORK.load(Relaxed) != 0
}

/// The ninth field of the process's status line. The second, its name, may hold spaces and brackets.
fn process_flags() -> Option<u64> {
    let status = std::fs::read("/proc/self/stat").ok()?;
    String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()
}

//! The rules of `Job::split` and `Job::run_on_threads`.

use std::sync::atomic::{AtomicU16, Ordering};
use std::{fs, io, mem, ptr, thread};

use kvpack::{Backend, BufferMut, DType, Format, Job, Layout, Order, Plan, Request, Shape};
use kvpack_model::{Cache, Case, Runner, Target, buffer_mut};

use crate::{Tests, child, named};

pub const TESTS: Tests<fn()> = named![
    only_large_jobs_are_split,
    every_count_gives_the_same_bytes,
    callers_can_share_the_pool,
    calls_may_share_a_block_by_slots,
    threads_start_only_when_asked_and_worthwhile,
    a_pinned_caller_works_alone_and_stays_pinned,
    a_forked_child_can_pack,
];

/// The rules are the same for every backend, and this one is never emulated.
const BACKEND: Backend = Backend::Portable;

/// Packs, in place, blocks of 32 KiB for each head.
fn packing(layers: usize, blocks: usize, heads: usize, runner: Runner) -> Case {
    let plain =
        Cache::fused(DType::Bf16, Shape { blocks, heads, block_size: 64, key_dim: 128, value_dim: 128 });
    let case = Case::new(plain, plain.with_layout(Layout::Amx), Target::Blocks((0..blocks).collect()));
    Case { in_place: true, layers, runner, ..case }
}

fn large(runner: Runner) -> Case {
    packing(3, 7, 3, runner)
}

fn thread_count() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

fn cores() -> usize {
    thread::available_parallelism().unwrap().get()
}

fn affinity() -> libc::cpu_set_t {
    // SAFETY: all zeros is an empty set, and the call writes no more than the size that it is given.
    unsafe {
        let mut set = mem::zeroed();
        assert_eq!(libc::sched_getaffinity(0, size_of_val(&set), &mut set), 0);
        set
    }
}

fn allowed_cpus() -> Vec<usize> {
    let set = affinity();
    // SAFETY: each index is within the set.
    (0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect()
}

fn only_large_jobs_are_split() {
    let pieces = |layers, blocks, heads, at_most| {
        let case = packing(layers, blocks, heads, Runner::Job);
        let plan = case.plan(BACKEND).unwrap();
        let mut caches: Vec<_> = (0..layers).map(|_| case.source.allocate()).collect();
        let mut job = Job::new(case.request());
        caches.iter_mut().for_each(|cache| job.add_in_place(&plan, buffer_mut(cache)).unwrap());
        job.split(at_most).len()
    };
    assert_eq!(pieces(1, 1, 8, 64), 1, "one block of one layer");
    assert_eq!(pieces(128, 1, 1, 4), 4, "across layers");
    assert_eq!(pieces(1, 128, 1, 4), 4, "across blocks");
    assert_eq!(pieces(1, 1, 128, 4), 4, "across heads");
    assert_eq!(pieces(4, 4, 8, 0), 1);
    assert!((4..=128).contains(&pieces(4, 4, 8, usize::MAX)));
    assert_eq!(Job::new(Request::blocks(&[0; 0])).split(4).len(), 1);
}

fn every_count_gives_the_same_bytes() {
    // Repeats that fall into other pieces than their first mention must still be packed only once.
    let repeating = Target::Blocks(vec![6, 0, 1, 6, 2, 3, 0, 4, 5, 6]);
    // Each slot is written several times, far apart, and the last write must win.
    let overwriting = Target::Slots((0..7 * 64).map(|token| token % 150).collect());
    for count in [0, 1, 2, 3, 7, 64, usize::MAX] {
        for runner in [Runner::Pieces(count), Runner::OwnThreads(count), Runner::Pool(count)] {
            Case { target: repeating.clone(), tokens: Some(9 * 64), ..large(runner) }.assert_right(BACKEND);
            Case { target: overwriting.clone(), in_place: false, ..large(runner) }.assert_right(BACKEND);
        }
    }
}

fn callers_can_share_the_pool() {
    thread::scope(|scope| {
        for threads in 2..6 {
            scope.spawn(move || (0..4).for_each(|_| large(Runner::Pool(threads)).assert_right(BACKEND)));
        }
    });
}

/// C has no borrow checker, and an engine may give each of its threads some of a batch's tokens.
fn calls_may_share_a_block_by_slots() {
    let plain = Format::fused(DType::Bits16, Shape::unpaged(64, 1, 64), Order::HeadMajor).unwrap();
    let backend =
        Backend::ALL.iter().find(|backend| backend.available().is_ok() && !backend.is_emulated()).unwrap();
    for layout in [Layout::Vec, Layout::Amx] {
        let plan =
            Plan::builder(plain, plain.with_layout(layout).unwrap()).backend(*backend).build().unwrap();
        let cache = Vec::from_iter((0..plain.elements()).map(|_| AtomicU16::new(0)));
        let write = |slots: Vec<i64>, mark: u16| {
            for value in (mark..).step_by(2).take(2000) {
                let bytes =
                    ptr::slice_from_raw_parts_mut(cache.as_ptr().cast::<u8>().cast_mut(), 2 * cache.len());
                // SAFETY: atomics may be written through a shared pointer, and the threads write different slots.
                let destination = unsafe { BufferMut::from_raw(bytes, None) };
                plan.run(&vec![value; cache.len()], destination, Request::slots(&slots)).unwrap();
                // The first key of the slot next to the other thread's.
                let slot = 19 + usize::from(mark);
                let at = if layout == Layout::Vec { slot } else { 16 * 64 + 2 * (slot - 16) };
                assert_eq!(cache[at].load(Ordering::Relaxed), value, "another call wrote over slot {slot}");
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| write((0..21).collect(), 1));
            write((21..50).collect(), 2);
        });
        // As in a decode step, where no two slots are neighbours.
        thread::scope(|scope| {
            scope.spawn(|| write((0..64).step_by(2).collect(), 1));
            write((1..64).step_by(2).collect(), 2);
        });
    }
}

fn threads_start_only_when_asked_and_worthwhile() {
    if !child::is_child() {
        return child::rerun("threads::threads_start_only_when_asked_and_worthwhile", None);
    }
    let cpus = allowed_cpus();
    for case in
        [large(Runner::Plan), large(Runner::Job), large(Runner::Pool(1)), packing(1, 1, 8, Runner::Pool(8))]
    {
        case.assert_right(BACKEND);
        assert_eq!(thread_count(), 1, "{case:?}");
    }
    if cores() == 1 {
        eprintln!("skipped: starting helper threads needs two cores");
    }
    for _ in 0..2 {
        large(Runner::Pool(4)).assert_right(BACKEND);
        assert_eq!(thread_count(), cores().min(4));
    }
    assert_eq!(allowed_cpus(), cpus);
}

fn a_pinned_caller_works_alone_and_stays_pinned() {
    if !child::is_child() {
        return child::rerun("threads::a_pinned_caller_works_alone_and_stays_pinned", None);
    }
    let (cpu, mut set) = (allowed_cpus()[0], affinity());
    // SAFETY: `cpu` is within the set, and the call reads no more than the size that it is given.
    unsafe {
        libc::CPU_ZERO(&mut set);
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
    large(Runner::Pool(16)).assert_right(BACKEND);
    assert_eq!((thread_count(), allowed_cpus()), (1, vec![cpu]));
}

fn a_forked_child_can_pack() {
    if !child::is_child() {
        return child::rerun("threads::a_forked_child_can_pack", None);
    }
    let case = large(Runner::Pool(2));
    case.assert_right(BACKEND);
    // SAFETY: the only other threads are kvpack's own, and the forked process leaves by `_exit`.
    unsafe {
        let forked = libc::fork();
        assert!(forked >= 0, "fork: {}", io::Error::last_os_error());
        if forked == 0 {
            // Turns a deadlock into a failure.
            libc::alarm(120);
            let packed = std::panic::catch_unwind(|| {
                case.assert_right(BACKEND);
                assert_eq!(thread_count(), cores().min(2));
            });
            libc::_exit(packed.is_err().into());
        }
        let mut status = 0;
        assert_eq!((libc::waitpid(forked, &mut status, 0), status), (forked, 0));
    }
    case.assert_right(BACKEND);
}

//! What a run takes from the heap.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::Cell;

use kvpack::DType::{Bf16, F8E4M3, F16, F32};
use kvpack::{
    Attention, Backend, Batch, Cast, Error, Format, Job, Layout, Order, Piece, Plan, Shape, Stores,
};
use kvpack_model::{Cache, Case, Form, List, Target, buffer, buffer_mut};

use crate::{Tests, child, named};

pub const TESTS: Tests<fn(Backend)> = named![
    scratch_is_small_and_kept,
    joining_blocks_takes_the_scratch_of_a_tile,
    scratch_does_not_grow_with_the_tokens
];
pub const JOB_TESTS: Tests<fn()> = named![
    what_cannot_be_allocated_is_refused_before_any_write,
    pieces_without_memory_share_the_jobs_scratch,
    a_split_job_reuses_the_threads_scratch,
    attention_allocates_nothing_once_it_is_warm
];

/// One thread's use of the heap.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Usage {
    allocations: usize,
    live_bytes: isize,
    peak_bytes: isize,
}

const UNUSED: Usage = Usage { allocations: 0, live_bytes: 0, peak_bytes: 0 };

thread_local! {
    static USAGE: Cell<Usage> = const { Cell::new(UNUSED) };
    /// The largest allocation that succeeds.
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call fails, or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        if allocation.size() > LIMIT.get() {
            return std::ptr::null_mut();
        }
        USAGE.with(|usage| {
            let Usage { allocations, live_bytes, peak_bytes } = usage.get();
            let live_bytes = live_bytes + allocation.size() as isize;
            usage.set(Usage {
                allocations: allocations + 1,
                live_bytes,
                peak_bytes: peak_bytes.max(live_bytes),
            });
        });
        // SAFETY: the caller's size is not zero.
        unsafe { System.alloc(allocation) }
    }

    unsafe fn dealloc(&self, address: *mut u8, allocation: Allocation) {
        let usage = USAGE.get();
        USAGE.set(Usage { live_bytes: usage.live_bytes - allocation.size() as isize, ..usage });
        // SAFETY: `alloc` got the memory from the system's allocator, and it is the caller's to give up.
        unsafe {
            // Spoils the result of any test that reads scratch after it is freed.
            address.write_bytes(0xdd, allocation.size());
            System.dealloc(std::hint::black_box(address), allocation);
        }
    }
}

/// Runs `work` on a new thread, which has no scratch yet, and on which allocations over `bytes` fail.
pub fn with_heap_limit<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    let limited = || {
        LIMIT.set(bytes);
        work()
    };
    std::thread::scope(|scope| scope.spawn(limited).join().unwrap())
}

/// The usage of each of `RUNS` runs on a new thread, which has no scratch yet.
fn usage<const RUNS: usize>(case: &Case, backend: Backend) -> [Usage; RUNS] {
    let measure = || {
        let plan = case.plan(backend).unwrap();
        let (source, mut destination) = (case.source.allocate(), case.destination.allocate());
        [(); RUNS].map(|()| {
            USAGE.set(UNUSED);
            match case.in_place {
                true => plan.run_in_place(buffer_mut(&mut destination), case.request()).unwrap(),
                false => plan.run(buffer(&source), buffer_mut(&mut destination), case.request()).unwrap(),
            }
            USAGE.get()
        })
    };
    std::thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

/// A call of each kind, with the most scratch that it may take.
fn situations(tokens: usize, heads: usize, dim: usize) -> Vec<(&'static str, Case, usize)> {
    let blocks = tokens.div_ceil(64);
    let shape = Shape { blocks, heads, block_size: 64, key_dim: dim, value_dim: dim };
    let plain = Cache::fused(Bf16, shape);
    let (amx, vec) = (plain.with_layout(Layout::Amx), plain.with_layout(Layout::Vec));
    let token_major = Cache { form: Form::Fused(Order::TokenMajor), ..plain };
    let small_blocks = Cache::fused(Bf16, Shape { blocks: 4 * blocks, block_size: 16, ..shape });
    let unpaged =
        Cache { shape: Shape::unpaged(tokens, heads, dim), form: Form::Separate(Order::TokenMajor), ..plain };
    let whole = Cache::fused(Bf16, Shape::unpaged(64 * blocks, heads, dim));

    let ids = || (0..blocks).rev().collect::<Vec<_>>();
    let call = |from, to, target| Case {
        tokens: Some(tokens),
        stores: Stores::Streaming,
        ..Case::new(from, to, target)
    };
    let copy = |from, to| call(from, to, Target::Blocks(ids()));
    let in_place = |from, to| Case { in_place: true, ..copy(from, to) };
    let round = |case| Case { cast: Some(Cast::Round), ..case };
    let quantize = |case| Case { cast: Some(Cast::Quantize { key_scale: 1.0, value_scale: 1.0 }), ..case };
    // The first run of slots is shorter than the later ones.
    let slots = Target::Slots((1..tokens as i64).collect());
    let shifted = Target::Between(List::Slots((1..tokens as i64).collect()), List::Blocks(ids()));

    let tile = 64 * 2 * dim * 2;
    vec![
        ("pack in place", in_place(plain, amx), 2 * tile),
        ("repack and cast in place", round(in_place(amx, Cache { dtype: F16, ..vec })), 2 * tile),
        ("pack", copy(plain, vec), 2 * tile),
        ("repack", copy(vec, amx), 2 * tile),
        ("repack from f32", round(copy(Cache { dtype: F32, ..vec }, amx)), 2 * (2 * tile)),
        ("quantise", quantize(copy(plain, Cache { dtype: F8E4M3, ..amx })), 2 * tile),
        ("from unpaged", call(unpaged, amx, Target::Mapped(vec![0], ids())), 2 * tile),
        ("to unpaged", call(amx, unpaged, Target::Mapped(ids(), vec![0])), 2 * tile),
        ("pack unpaged", call(whole, whole.with_layout(Layout::Vec), Target::Blocks(vec![0])), 2 * tile),
        (
            "to unpaged amx",
            call(vec, whole.with_layout(Layout::Amx), Target::Mapped(ids(), vec![0])),
            2 * tile,
        ),
        ("slots", Case { stores: Stores::Streaming, ..Case::new(unpaged, amx, slots) }, 2 * tile),
        ("source slots", Case::new(amx, plain, shifted), 2 * tile),
        ("token-major in place", in_place(token_major, amx), heads * tile),
        ("small blocks in place", in_place(small_blocks, amx), heads * tile),
        ("unpack to token-major in place", in_place(amx, token_major), heads * tile),
    ]
}

fn scratch_is_small_and_kept(backend: Backend) {
    for (name, case, most_bytes) in situations(300, 2, 64) {
        let [first, second] = usage(&case, backend);
        assert!(first.allocations <= 2 && first.peak_bytes as usize <= most_bytes, "{name}: {first:?}");
        assert!(!case.in_place || first.allocations > 0, "{name}: the scratch was not counted");
        assert_eq!(second, UNUSED, "{name}");
    }
}

fn joining_blocks_takes_the_scratch_of_a_tile(backend: Backend) {
    let large = Shape::unpaged(128, 8, 64);
    let small = Cache::fused(Bf16, Shape { blocks: 8, block_size: 16, ..large });
    let case = Case::new(small, Cache::fused(Bf16, large).with_layout(Layout::Vec), Target::Blocks(vec![0]));
    // The reference saves the whole block.
    let tiles = if backend == Backend::Scalar { 8 } else { 1 };
    assert_eq!(usage::<1>(&Case { in_place: true, ..case }, backend)[0].peak_bytes, tiles * 128 * 128 * 2);
}

fn scratch_does_not_grow_with_the_tokens(backend: Backend) {
    let (few, many) = if backend.is_emulated() { (300, 2_000) } else { (1_000, 100_000) };
    for ((name, short, _), (_, long, _)) in situations(few, 1, 32).into_iter().zip(situations(many, 1, 32)) {
        assert_eq!(usage::<1>(&short, backend), usage(&long, backend), "{name}");
    }
}

/// A token-major cache without pages, which in place needs scratch as large as itself, and its contents.
fn regrouping(tokens: usize) -> (Plan, Vec<u16>) {
    let format = Format::fused(Bf16, Shape::unpaged(tokens, 2, 64), Order::TokenMajor).unwrap();
    let plan =
        Plan::builder(format, format.with_layout(Layout::Vec).unwrap()).backend(Backend::Portable).build();
    (plan.unwrap(), (0..format.elements()).map(|index| index as u16).collect())
}

fn what_cannot_be_allocated_is_refused_before_any_write() {
    let [(small, mut first), (large, mut second)] = [16, 1024].map(regrouping);
    let (mut packed, plain, padded) = (first.clone(), second.clone(), vec![0; 100_000]);
    small.run_in_place(&mut packed, &[0]).unwrap();
    with_heap_limit(100_000, || {
        assert!(matches!(small.run_in_place(&mut first, &padded), Err(Error::OutOfMemory { .. })));
        assert_eq!(large.run_in_place(&mut second, &[0; 0]), Ok(()));
        let mut job = Job::new(&[0]);
        job.add_in_place(&small, &mut first).unwrap();
        assert!(matches!(
            job.add_in_place(&large, &mut second),
            Err(Error::OutOfMemory { bytes: 524_288, .. })
        ));
        job.run();
    });
    assert!(first == packed && second == plain);
}

fn pieces_without_memory_share_the_jobs_scratch() {
    let (plan, mut packed) = regrouping(1024);
    let mut layers = vec![packed.clone(); 4];
    plan.run_in_place(&mut packed, &[0]).unwrap();
    let mut job = Job::new(&[0]);
    layers.iter_mut().for_each(|layer| job.add_in_place(&plan, layer).unwrap());
    let pieces = job.split(4);
    assert_eq!(pieces.len(), 4);
    std::thread::scope(|scope| {
        for piece in pieces {
            scope.spawn(|| with_heap_limit(1000, || Piece::run(piece)));
        }
    });
    assert!(layers.iter().all(|layer| *layer == packed));
}

fn a_split_job_reuses_the_threads_scratch() {
    let (plan, cache) = regrouping(1024);
    let mut layers = vec![cache; 4];
    let peaks = with_heap_limit(usize::MAX, || {
        [(); 2].map(|()| {
            USAGE.set(UNUSED);
            let mut job = Job::new(&[0]);
            layers.iter_mut().for_each(|layer| job.add_in_place(&plan, layer).unwrap());
            job.split(4).into_iter().for_each(Piece::run);
            USAGE.get().peak_bytes >> 19
        })
    });
    assert_eq!(peaks, [1, 0], "in blocks");
}

/// All threads share attention's memory, so this runs in a process of its own.
fn attention_allocates_nothing_once_it_is_warm() {
    if !child::is_child() {
        return child::rerun("allocations::attention_allocates_nothing_once_it_is_warm", None);
    }
    let shape = Shape { blocks: 40, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
    let format = Format::fused(F32, shape, Order::HeadMajor).unwrap().with_layout(Layout::Vec).unwrap();
    let attention = Attention::builder(format, 8, F32).sinks([0.0; 8]).build().unwrap();
    let (cache, query, table) =
        (vec![1f32; format.elements()], [0f32; 2 * 512], Vec::from_iter((0..80).map(|id| id % 40)));
    let run = |lengths: [usize; 2]| {
        let mut output = [0f32; 2 * 512];
        USAGE.set(UNUSED);
        let result = attention.run(&query, &cache, Batch::new(&table, &lengths), &mut output);
        (result, USAGE.get().allocations, output[0])
    };
    let (refused, _, output) = with_heap_limit(4096, || run([2500, 2000]));
    assert!(matches!(refused, Err(Error::OutOfMemory { .. })) && output == 0.0, "{refused:?}");
    assert!(matches!(run([2500, 2000]), (Ok(()), 1.., 0.9..)));
    for lengths in [[2500, 2000], [2001, 2501], [30, 1]] {
        assert!(matches!(run(lengths), (Ok(()), 0, 0.9..)));
    }
}

//! What a run takes from the heap.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::Cell;

use kvpack::DType::{Bf16, F8E4M3, F16, F32};
use kvpack::{Backend, Cast, Layout, Order, Shape, Stores};
use kvpack_model::{Cache, Case, Form, Target, buffer, buffer_mut};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> =
    named![scratch_is_small_and_kept, scratch_does_not_grow_with_the_tokens];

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
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        USAGE.with(|usage| {
            let Usage { allocations, live_bytes, peak_bytes } = usage.get();
            let live_bytes = live_bytes + allocation.size() as isize;
            usage.set(Usage {
                allocations: allocations + 1,
                live_bytes,
                peak_bytes: peak_bytes.max(live_bytes),
            });
        });
        // SAFETY: the terms are the same.
        unsafe { System.alloc(allocation) }
    }

    unsafe fn dealloc(&self, address: *mut u8, allocation: Allocation) {
        let usage = USAGE.get();
        USAGE.set(Usage { live_bytes: usage.live_bytes - allocation.size() as isize, ..usage });
        // SAFETY: the terms are the same, and the memory is the caller's to give up.
        unsafe {
            // Spoils the result of any test that reads scratch after it is freed.
            address.write_bytes(0xdd, allocation.size());
            System.dealloc(std::hint::black_box(address), allocation);
        }
    }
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
        ("slots", Case { stores: Stores::Streaming, ..Case::new(unpaged, amx, slots) }, 2 * tile),
        ("token-major in place", in_place(token_major, amx), heads * tile),
        ("small blocks in place", in_place(small_blocks, amx), heads * tile),
    ]
}

fn scratch_is_small_and_kept(backend: Backend) {
    for (name, case, most_bytes) in situations(200, 2, 64) {
        let [first, second] = usage(&case, backend);
        assert!(first.allocations <= 2 && first.peak_bytes as usize <= most_bytes, "{name}: {first:?}");
        assert!(!case.in_place || first.allocations > 0, "{name}: the scratch was not counted");
        assert_eq!(second, UNUSED, "{name}");
    }
}

fn scratch_does_not_grow_with_the_tokens(backend: Backend) {
    let (few, many) = if backend.is_emulated() { (200, 2_000) } else { (1_000, 100_000) };
    for ((name, short, _), (_, long, _)) in situations(few, 1, 32).into_iter().zip(situations(many, 1, 32)) {
        assert_eq!(usage::<1>(&short, backend), usage(&long, backend), "{name}");
    }
}

//! Inputs that could cost more than their size, each at three sizes. Ten times the input should take about ten times
//! as long, so within a group the throughput should stay about the same. Every result is checked first.

use std::ptr;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use kvpack::{BufferMut, DType, Format, Job, Layout, Order, Piece, Plan, Request, Shape, Strides, Tokens};

/// Tiles so small that the checks are most of the work. `vec` turns `[1, 2, 3, 4]` into [`PACKED`].
const TINY: Shape = Shape { blocks: 1, heads: 1, block_size: 2, key_dim: 1, value_dim: 1 };
const PLAIN: [u8; 4] = [1, 2, 3, 4];
const PACKED: [u8; 4] = [1, 3, 2, 4];

type Work = Box<dyn FnMut()>;

fn scaling(criterion: &mut Criterion) {
    type Setup = fn(usize) -> Work;
    let inputs: [(&str, usize, Setup); 10] = [
        ("unpaged-amx-tokens", 1_312, |tokens| unpaged(tokens, Layout::Amx)),
        ("unpaged-vec-tokens", 1_312, |tokens| unpaged(tokens, Layout::Vec)),
        ("padded-ids", 1_000, padded_ids),
        ("ids-32768-apart", 300, distant_ids),
        ("layers", 2, |count| layers(count, 8, 4)),
        ("layers-inside-blocks", 2, |count| layers(count, 4, 4 * count)),
        ("moves-within", 1_000, |tokens| moves_within(tokens, tokens + 2)),
        // These two move 256 tokens whatever the pool's size, so here the time should stay the same.
        ("pool-of-moves-within", 10_000, |slots| moves_within(256, slots)),
        ("pool-of-source-slots", 10_000, source_slots),
        ("blocks-of-unlike-views", 2_000, unlike_views),
    ];
    for (name, smallest, setup) in inputs {
        let mut group = criterion.benchmark_group(format!("scaling/{name}"));
        for size in [smallest, 10 * smallest, 100 * smallest] {
            let mut work = None;
            group.throughput(Throughput::Elements(size as u64));
            group.bench_function(BenchmarkId::from_parameter(size), |bencher| {
                bencher.iter(work.get_or_insert_with(|| setup(size)))
            });
        }
    }
}

fn tiny(blocks: usize) -> Plan {
    Plan::pack(Format::fused(DType::Bits8, Shape { blocks, ..TINY }, Order::HeadMajor).unwrap(), Layout::Vec)
        .unwrap()
}

/// Unpacks f16 with 2 heads of 128.
fn unpaged(tokens: usize, layout: Layout) -> Work {
    let format = Format::fused(DType::F16, Shape::unpaged(tokens, 2, 128), Order::HeadMajor).unwrap();
    let plain = Vec::from_iter((0..format.elements()).map(|index| (index % 65_521) as u16));
    let [mut packed, mut unpacked] = [(); 2].map(|()| vec![0u16; plain.len()]);
    Plan::pack(format, layout).unwrap().run(&plain, &mut packed, &[0]).unwrap();
    let plan = Plan::unpack(format, layout).unwrap();
    plan.run(&packed, &mut unpacked, &[0]).unwrap();
    assert!(unpacked == plain);
    Box::new(move || plan.run(&packed, &mut unpacked, &[0]).unwrap())
}

/// A mapped list whose second half repeats one id.
fn padded_ids(count: usize) -> Work {
    let ids = Vec::from_iter((0..count).map(|position| position.min(count / 2 - 1)));
    let (plan, source, mut destination) = (tiny(count / 2), PLAIN.repeat(count / 2), vec![0u8; 2 * count]);
    let copy = ids.clone();
    let run =
        move |destination: &mut [u8]| plan.run(&source, destination, Request::mapped(&ids, &copy)).unwrap();
    run(&mut destination);
    assert!(destination == PACKED.repeat(count / 2));
    Box::new(move || run(&mut destination))
}

/// Only the pages of the listed blocks take memory.
fn distant_ids(count: usize) -> Work {
    let ids = Vec::from_iter((0..count).map(|position| position << 15));
    let (plan, mut cache) = (tiny(count << 15), vec![0u8; 4 * (count << 15)]);
    ids.iter().for_each(|id| cache[4 * id..][..4].copy_from_slice(&PLAIN));
    plan.run_in_place(&mut cache, &ids).unwrap();
    assert!(ids.iter().all(|id| cache[4 * id..][..4] == PACKED));
    Box::new(move || plan.run_in_place(&mut cache, &ids).unwrap())
}

/// Layers of two blocks, `apart` bytes from each other. All are one job.
fn layers(count: usize, apart: usize, block_stride: usize) -> Work {
    let (plan, mut cache) = (strided(2, block_stride), PLAIN.repeat(2 * count));
    let run = move |cache: &mut [u8]| run_views(cache, (0..count).map(|at| (&plan, at * apart)), &[0, 1]);
    run(&mut cache);
    assert_eq!(cache.chunks(4).filter(|tile| *tile == PACKED).count(), 2 * count);
    Box::new(move || run(&mut cache))
}

/// A pool of one-element tokens, in blocks of two, and its contents: each token is its slot.
fn numbered(slots: usize) -> (Format, Vec<u32>) {
    (
        Format::fused(DType::Bits32, Shape::latent(slots / 2, 2, 1), Order::HeadMajor).unwrap(),
        (0..slots as u32).collect(),
    )
}

/// The last tokens of a pool each move down by one slot.
fn moves_within(tokens: usize, slots: usize) -> Work {
    let (pool, mut cache) = numbered(slots);
    let (plan, listed) = (Plan::builder(pool, pool).build().unwrap(), cache[slots - tokens - 1..].to_vec());
    let run = move |cache: &mut [u32]| {
        plan.run_in_place(
            cache,
            Request::between(Tokens::slots(&listed[1..]), Tokens::slots(&listed[..tokens])),
        )
        .unwrap()
    };
    run(&mut cache);
    assert!((slots - tokens..slots).all(|slot| cache[slot - 1] == slot as u32));
    Box::new(move || run(&mut cache))
}

/// Saves 256 tokens that are spread over the pool.
fn source_slots(slots: usize) -> Work {
    let ((pool, cache), (chunk, mut saved)) = (numbered(slots), numbered(256));
    let (plan, blocks) = (Plan::builder(pool, chunk).build().unwrap(), Vec::from_iter(0..128));
    let listed = Vec::from_iter((0..256).map(|token| token * (slots / 256) as u32));
    let expected = listed.clone();
    let run = move |saved: &mut [u32]| {
        plan.run(&cache, saved, Request::between(Tokens::slots(&listed), Tokens::blocks(&blocks))).unwrap()
    };
    run(&mut saved);
    assert!(saved == expected);
    Box::new(move || run(&mut saved))
}

/// Every second tile of a cache, and every second of the others.
fn unlike_views(blocks: usize) -> Work {
    let (plans, mut cache) = ([strided(blocks, 8), strided(blocks, 16)], PLAIN.repeat(4 * blocks));
    let ids = Vec::from_iter(0..blocks);
    let run = move |cache: &mut [u8]| run_views(cache, plans.iter().zip([0, 4]), &ids);
    run(&mut cache);
    assert_eq!(cache.chunks(4).filter(|tile| *tile == PACKED).count(), 2 * blocks);
    Box::new(move || run(&mut cache))
}

fn strided(blocks: usize, block: usize) -> Plan {
    let keys = Strides { offset: 0, block, head: 0, token: 2 };
    let format = Format::strided(DType::Bits8, Shape { blocks, ..TINY }, keys, Strides { offset: 1, ..keys });
    Plan::pack(format.unwrap(), Layout::Vec).unwrap()
}

/// Runs a job on views of `cache`, each a plan and where its memory starts.
fn run_views<'a>(cache: &mut [u8], views: impl Iterator<Item = (&'a Plan, usize)>, ids: &'a [usize]) {
    let (start, mut job) = (cache.as_mut_ptr(), Job::new(ids));
    for (plan, offset) in views {
        let view = ptr::slice_from_raw_parts_mut(start.wrapping_add(offset), cache.len() - offset);
        // SAFETY: the view is within the cache, which nothing else uses until the job has run.
        job.add_in_place(plan, unsafe { BufferMut::from_raw(view, None) }).unwrap();
    }
    job.split(usize::MAX).into_iter().for_each(Piece::run);
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    targets = scaling
}
criterion_main!(benches);

//! The main cases on the standard workloads: each backend, verified first, beside the floors.
//!
//! Criterion times one entrant after another. `kvpack bench` interleaves them, so take ratios from that.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use kvpack::Layout;
use kvpack_harness::{Bench, Case, Entrant, Floor, Machine, Model, Workload};

mod common;

fn workloads(criterion: &mut Criterion) {
    let backends = common::backends();
    let mut bench = Bench::new(Machine::detect().last_level_bytes(1));
    for case in Case::MAIN {
        for workload in Workload::STANDARD {
            for layout in [Layout::Vec, Layout::Amx] {
                let recipe = case.recipe(Model::QWEN3, layout, workload.tokens);
                let mut group =
                    criterion.benchmark_group(format!("{}/{}/{layout}", case.name, workload.name));
                group
                    .sampling_mode(SamplingMode::Flat)
                    .throughput(Throughput::BytesDecimal(recipe.bytes(workload.layers) as u64));

                let backends =
                    Vec::from_iter(backends.iter().copied().filter(|&backend| workload.suits(backend)));
                let floors = Floor::of(recipe.overwrites()).iter().copied().map(Entrant::Floor);
                // Prepared on first use, so that a filtered run lays out only what it times.
                let mut prepare = Some(&mut bench);
                let mut race = None;
                for entrant in floors.chain(backends.iter().copied().map(Entrant::Backend)) {
                    group.bench_function(entrant.name(), |bencher| {
                        if let Some(bench) = prepare.take() {
                            race = Some(bench.prepare(recipe.clone(), &workload, &backends, 1).unwrap());
                        }
                        let race = race.as_mut().unwrap();
                        bencher.iter_custom(|runs| (0..runs).map(|_| race.time(entrant).unwrap()).sum());
                    });
                }
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(2));
    targets = workloads
}
criterion_main!(benches);

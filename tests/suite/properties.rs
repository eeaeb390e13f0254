//! Generated calls against the oracle. `PROPTEST_CASES` sets how many, and `PROPTEST_RNG_SEED` which.

use std::cell::Cell;
use std::fmt::Debug;

use kvpack::{Backend, Rotary};
use kvpack_model::{Case, Family, Outcome, Runner, Step, Target, buffer_mut, check_as_one_job, splitmix64};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> = named![
    blocks,
    slots,
    either_side_by_slots,
    within_one_cache,
    in_place,
    regrouped_in_place,
    round_trips,
    pieces,
    jobs_of_unlike_layers,
    doubtful_calls_are_refused_or_right,
    attention,
];

pub const ONCE: Tests<fn()> = named![resolved_moves_are_the_oracles];

/// More than a case draws, short of very long lists.
const CHOICE_BYTES: usize = 256;

/// Checks `property` on one in `thinning` of the configured number of cases, and gives that number.
fn for_all<T: Debug>(
    thinning: u32,
    case: impl Fn(&[u8]) -> T,
    property: impl Fn(&T) -> Result<(), String>,
) -> u32 {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    config.cases = config.cases.div_ceil(thinning);
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    let cases = config.cases;
    let strategy = prop::collection::vec(any::<u8>(), CHOICE_BYTES).prop_map(|bytes| case(&bytes));
    let result = TestRunner::new(config).run(&strategy, |case| property(&case).map_err(TestCaseError::fail));
    result.unwrap_or_else(|failure| panic!("{failure}"));
    cases
}

fn matches_the_oracle(backend: Backend, family: Family) {
    for_all(1, |bytes| Case::valid(family, bytes), |case| case.check(&[backend]));
}

fn blocks(backend: Backend) {
    matches_the_oracle(backend, Family::Blocks);
}

fn slots(backend: Backend) {
    matches_the_oracle(backend, Family::Slots);
}

fn either_side_by_slots(backend: Backend) {
    matches_the_oracle(backend, Family::Between);
}

fn within_one_cache(backend: Backend) {
    matches_the_oracle(backend, Family::Within);
}

fn in_place(backend: Backend) {
    matches_the_oracle(backend, Family::InPlace);
}

fn regrouped_in_place(backend: Backend) {
    matches_the_oracle(backend, Family::Regrouped);
}

fn attention(backend: Backend) {
    for_all(1, Step::valid, |step| step.check(&[backend]));
}

/// A GPU runs these, and not the walker.
fn resolved_moves_are_the_oracles() {
    for family in [Family::Blocks, Family::Slots, Family::Between] {
        for_all(1, |bytes| Case::valid(family, bytes), Case::check_moves);
    }
}

fn round_trips(backend: Backend) {
    let lossless = |bytes: &[u8]| {
        let mut case =
            Case::valid([Family::InPlace, Family::Regrouped][usize::from(bytes[0] % 2)], &bytes[1..]);
        case.destination.dtype = case.source.dtype;
        Case {
            cast: None,
            head_casts: Vec::new(),
            tokens: None,
            target: without_padding(case.target),
            ..case
        }
    };
    for_all(2, lossless, |there| {
        let undo = |rotary| if rotary == Rotary::ToHalves { Rotary::ToInterleaved } else { Rotary::ToHalves };
        let rotary = there.rotary.map(|(rotary, channels)| (undo(rotary), channels));
        let back = Case { source: there.destination, destination: there.source, rotary, ..there.clone() };
        let mut cache = there.source.allocate();
        for (byte, index) in cache.iter_mut().flat_map(|buffer| buffer.bytes_mut()).zip(0..) {
            *byte = splitmix64(index) as u8;
        }
        let before: Vec<_> = cache.iter().map(|buffer| buffer.bytes().to_vec()).collect();
        for case in [there, &back] {
            let result =
                case.plan(backend).and_then(|plan| plan.run_in_place(buffer_mut(&mut cache), case.request()));
            result.map_err(|error| error.to_string())?;
        }
        let restored = cache.iter().map(|buffer| buffer.bytes()).eq(&before);
        restored.then_some(()).ok_or_else(|| "the cache did not come back".to_owned())
    });
}

fn without_padding(target: Target) -> Target {
    let Target::Blocks(ids) = target else { panic!("{target:?} is not in place") };
    Target::Blocks(ids.into_iter().filter(|id| id.cast_signed() >= 0).collect())
}

fn pieces(backend: Backend) {
    let large = |bytes: &[u8]| {
        let count = 2 + usize::from(bytes[0] % 4);
        let runner = [Runner::Pieces, Runner::OwnThreads, Runner::Pool][usize::from(bytes[1] % 3)](count);
        Case { runner, ..Case::any_valid(&bytes[2..]).enlarged() }
    };
    for_all(8, large, |case| case.check(&[backend]));
}

/// Work that is still under way when the plan, the backend or the scratch changes must not be lost.
fn jobs_of_unlike_layers(backend: Backend) {
    let layer = |bytes: &[u8]| {
        let target = Target::Mapped(vec![0], vec![0]);
        let case = Case { target, tokens: None, null_blocks: [None; 2], ..Case::any_valid(&bytes[1..]) };
        let fills_one_block =
            case.in_place || case.source.shape.block_size <= case.destination.shape.block_size;
        let backends = [backend, backend, backend, Backend::Portable, Backend::Scalar];
        fills_one_block.then_some((case, backends[usize::from(bytes[0]) % backends.len()]))
    };
    let layers = |bytes: &[u8]| bytes.chunks(CHOICE_BYTES / 4).filter_map(layer).collect::<Vec<_>>();
    for_all(4, layers, |calls| match calls.is_empty() {
        true => Ok(()),
        // A new thread has no scratch yet, so it has to grow along the way.
        false => std::thread::scope(|scope| scope.spawn(|| check_as_one_job(calls)).join().unwrap()),
    });
}

fn doubtful_calls_are_refused_or_right(backend: Backend) {
    let ran = Cell::new(0);
    let cases = for_all(1, Case::doubtful, |case| {
        case.outcome(&[backend]).map(|outcome| ran.set(ran.get() + u32::from(outcome == Outcome::Ran)))
    });
    let both_are_common = (cases / 10..cases * 9 / 10).contains(&ran.get());
    assert!(cases < 100 || both_are_common, "{} of {cases} ran", ran.get());
}

//! Valid steps of attention: every backend, the scalar reference among them, must come near the oracle's numbers.
#![no_main]

use kvpack_fuzz::BACKENDS;
use kvpack_model::Step;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let step = Step::valid(bytes);
    step.check(&BACKENDS).unwrap_or_else(|fault| panic!("{fault}\n{step:#?}"));
});

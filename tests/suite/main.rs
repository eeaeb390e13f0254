//! kvpack's tests, in one binary. Those that move bytes run once for each backend, as `BACKEND::module::test`.

mod allocations;
mod architecture;
mod attention;
mod casts;
mod child;
mod conformance;
mod errors;
mod exhaustive;
mod guard_pages;
mod huge;
mod interface;
mod properties;
mod released;
mod selection;
mod stores;
#[cfg(target_os = "linux")]
mod threads;

use kvpack::Backend;
use libtest_mimic::{Arguments, Trial};

/// A module's tests, each with its name.
type Tests<Function> = &'static [(&'static str, Function)];

/// Lists a module's test functions with their names.
macro_rules! named {
    ($($test:ident),* $(,)?) => {
        &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*]
    };
}
use named;

const ON_EACH_BACKEND: &[Tests<fn(Backend)>] = &[
    conformance::TESTS,
    released::TESTS,
    properties::TESTS,
    attention::TESTS,
    casts::TESTS,
    guard_pages::TESTS,
    huge::TESTS,
    allocations::TESTS,
];
const ONCE: &[Tests<fn()>] = &[
    allocations::JOB_TESTS,
    architecture::TESTS,
    attention::ONCE,
    casts::ORACLE_TESTS,
    errors::TESTS,
    exhaustive::TESTS,
    interface::TESTS,
    properties::ONCE,
    released::TABLE_TESTS,
    selection::TESTS,
    stores::TESTS,
    #[cfg(target_os = "linux")]
    threads::TESTS,
];

fn main() -> std::process::ExitCode {
    let arguments = Arguments::from_args();
    let mut trials: Vec<_> = ONCE.concat().into_iter().map(|(path, test)| trial("", path, test)).collect();
    let mut skipped = Vec::new();
    for &backend in Backend::ALL {
        let missing = backend.enable().err();
        for (path, test) in ON_EACH_BACKEND.concat() {
            let trial = trial(&format!("{backend}::"), path, move || test(backend));
            trials.push(trial.with_ignored_flag(missing.is_some()));
        }
        skipped.extend(missing);
    }

    let conclusion = libtest_mimic::run(&arguments, trials);
    if !arguments.list {
        skipped.iter().for_each(|reason| println!("skipped: {reason}"));
        match Backend::selected() {
            Ok(selection) => println!("selected backend: {}", selection.backend),
            Err(error) => println!("no backend selected: {error}"),
        }
    }
    conclusion.exit_code()
}

fn trial(prefix: &str, path: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(path.replacen("suite::", prefix, 1), move || {
        test();
        Ok(())
    })
}

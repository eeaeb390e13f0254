//! Which backend runs.

use kvpack::{Backend, DType, Error, Format, Layout, Order, Plan, Shape};

use crate::{Tests, child, named};

pub const TESTS: Tests<fn()> =
    named![availability_follows_the_cpu, the_environment_chooses, a_thread_may_forbid_the_time_stamp_counter];

fn format() -> Format {
    Format::fused(DType::F16, Shape::unpaged(32, 1, 32), Order::HeadMajor).unwrap()
}

/// A backend that is wrongly reported missing would have all its tests skipped.
fn availability_follows_the_cpu() {
    #[cfg(target_arch = "x86_64")]
    let (avx512, avx2) = {
        use std::arch::is_x86_feature_detected as has;
        (
            has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            has!("avx2") && has!("f16c") && has!("fma"),
        )
    };
    #[cfg(not(target_arch = "x86_64"))]
    let (avx512, avx2) = (false, false);

    for (backend, expected) in [
        (Backend::Avx512, avx512 || Backend::Avx512.is_emulated()),
        (Backend::Avx2, avx2),
        (Backend::Neon, cfg!(target_arch = "aarch64")),
        (Backend::Portable, true),
        (Backend::Scalar, true),
    ] {
        assert_eq!(backend.available().is_ok(), expected, "{backend}");
    }
}

fn the_environment_chooses() {
    if !child::is_child() {
        let names = Backend::ALL.iter().map(|backend| backend.name());
        for setting in names.chain(["", "auto", "avx", "AVX2"]).map(Some).chain([None]) {
            child::rerun("selection::the_environment_chooses", setting);
        }
        return;
    }
    let chosen = Plan::pack(format(), Layout::Vec).map(|plan| plan.backend());
    assert_eq!(chosen, Backend::selected().map(|selection| selection.backend));
    let setting = std::env::var("KVPACK_BACKEND").unwrap_or_default();
    match Backend::ALL.iter().find(|backend| backend.name() == setting) {
        Some(&named) => assert_eq!(chosen, named.enable().map(|()| named)),
        None if setting.is_empty() || setting == "auto" => {
            // `amx` may win its trial or lose it.
            let widest = Backend::ALL[1..].iter().find(|backend| backend.available().is_ok());
            assert!(chosen == Ok(Backend::Amx) || chosen.as_ref().ok() == widest, "{chosen:?}");
        }
        None => {
            assert!(matches!(&chosen, Err(Error::UnknownName { name, .. }) if *name == setting), "{chosen:?}")
        }
    }
    let forced = Plan::builder(format(), format()).backend(Backend::Scalar).build();
    assert_eq!(forced.unwrap().backend(), Backend::Scalar, "the API comes before the environment");
}

/// In a new process, so that the choice of a backend is made without a clock too.
fn a_thread_may_forbid_the_time_stamp_counter() {
    if !child::is_child() {
        return child::rerun("selection::a_thread_may_forbid_the_time_stamp_counter", None);
    }
    let pack = || {
        let _ = Backend::Amx.enable();
        // SAFETY: this option takes no address, and nothing else on this thread reads a clock.
        if unsafe { libc::prctl(libc::PR_SET_TSC, libc::PR_TSC_SIGSEGV) } != 0 {
            eprintln!("skipped forbidding the time-stamp counter: this system cannot");
        }
        let mut cache = Vec::from_iter(0..format().elements() as u16);
        Plan::pack(format(), Layout::Vec).unwrap().run_in_place(&mut cache, &[0]).unwrap();
        cache
    };
    assert_eq!(std::thread::spawn(pack).join().unwrap()[..3], [0, 64, 128]);
}

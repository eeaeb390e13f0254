//! The program, run as an operator runs it. Nothing here asserts a speed.

use std::process::Command;

use kvpack::Backend;
use serde_json::Value;

/// A benchmark small enough for a test.
const TINY: &str = "bench --llc 0 --layers 2 --heads 2 --head-dim 32 --rounds 1";

struct Run {
    ok: bool,
    stdout: String,
    stderr: String,
}

fn kvpack_with(backend: &str, args: &str) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvpack"));
    let output = command.env("KVPACK_BACKEND", backend).args(args.split(' ')).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stderr.contains("panicked"), "{args}: {stderr}");
    Run { ok: output.status.success(), stdout, stderr }
}

fn output(backend: &str, args: &str) -> String {
    let run = kvpack_with(backend, args);
    assert!(run.ok, "{args}: {}{}", run.stdout, run.stderr);
    run.stdout
}

fn json(args: &str) -> Value {
    serde_json::from_str(&output("auto", &format!("{args} --json"))).unwrap()
}

fn assert_refused(backend: &str, args: &str, cause: &str) {
    let run = kvpack_with(backend, args);
    assert!(!run.ok && run.stderr.contains(cause), "{args}: {}", run.stderr);
}

fn column<'a>(list: &'a Value, key: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|entry| &entry[key]).collect()
}

#[test]
fn info_names_the_selection_and_every_backend() {
    assert!(output("portable", "info").lines().any(|line| line == "selected: portable"));

    let info = json("info");
    assert_eq!(column(&info["backends"], "name").len(), Backend::ALL.len());
    for (entry, backend) in info["backends"].as_array().unwrap().iter().zip(Backend::ALL) {
        assert_eq!(entry["name"], backend.name());
        assert_eq!(entry["available"], backend.enable().is_ok());
        assert_eq!(entry["reason"].is_string(), backend.enable().is_err());
    }
    // No matrix unit takes this head size.
    assert!(
        column(&json("info --head-dim 7")["vllm"]["layouts"], "layout").iter().all(|&name| name == "vec")
    );
}

#[test]
fn check_passes_or_skips_every_backend_by_name() {
    let report = output("portable", "check --expect portable");
    let (conversions, attention) = report.split_once("Attention against").unwrap();
    for &backend in Backend::ALL {
        for (section, least) in
            [(conversions, if backend == Backend::Scalar { 300 } else { 900 }), (attention, 200)]
        {
            let line = section.lines().find(|line| line.starts_with(&format!("  {backend}"))).unwrap();
            match line.split_once(": passed ") {
                Some((_, count)) => {
                    assert!(count.split(' ').next().unwrap().parse::<usize>().unwrap() > least)
                }
                None => assert!(backend.enable().is_err() && line.contains(": skipped: "), "{line}"),
            }
        }
    }
}

#[test]
fn a_bad_or_unexpected_backend_fails() {
    let missing = Backend::ALL.iter().find(|backend| backend.enable().is_err()).unwrap().name();
    for command in ["info", "check", "bench", "record"] {
        assert_refused("avx3", command, "KVPACK_BACKEND: unknown backend \"avx3\"");
        assert_refused(missing, command, "is not available");
    }
    assert_refused("auto", &format!("bench -b {missing}"), "is not available");
    assert_refused("portable", "check --expect scalar", "is portable, not scalar");
}

#[test]
fn bench_refuses_bad_flags() {
    for (flags, cause) in [
        ("--heads 0", "--heads"),
        ("--threads 0", "--threads"),
        ("--cases pak", "pack-in-place"),
        ("--dtype f64", "unknown element type"),
        ("-w hot -l amx --block-size 5", "nothing was measured"),
        ("-w long --layers 65535 --heads 65535 --head-dim 65535", "cannot allocate"),
        ("-w hot -l vec --layers 65535 --heads 65535 --head-dim 65535 --block-size 65535", "cannot allocate"),
    ] {
        assert_refused("auto", &format!("bench {flags}"), cause);
    }
}

#[test]
fn bench_records_what_it_ran_and_where() {
    let record = json(&format!("{TINY} -w short -c pack,pack-in-place -l amx -b portable,scalar -t 2"));
    for field in ["/date", "/machine/cpu", "/machine/kernel", "/build/compiler", "/selected/backend"] {
        assert!(!record.pointer(field).unwrap().as_str().unwrap().is_empty(), "{field}");
    }
    assert_eq!(column(&record["results"], "case"), ["pack", "pack-in-place"]);
    for (result, floor) in record["results"].as_array().unwrap().iter().zip(["memcpy", "touch"]) {
        assert_eq!(result["bytes"], 2 * 2 * 64 * (32 + 32) * 2);
        assert_eq!(result["floors"][0]["name"], floor);
        assert_eq!(column(&result["backends"], "name"), ["portable", "scalar"]);
        let [floor_ns, ns] =
            ["floors", "backends"].map(|list| result[list][0]["median_ns"].as_f64().unwrap());
        assert!((result["backends"][0]["share_of"][floor].as_f64().unwrap() - floor_ns / ns).abs() < 1e-3);
    }
}

#[test]
fn a_record_has_the_check_and_every_backend_and_thread_count() {
    let lines = output("auto", "record --llc 0 --layers 1 --heads 1 --head-dim 32 --rounds 1");
    let lines = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(lines[0]["check"].as_str().unwrap().ends_with("Everything that ran passed.\n"));
    for backend in Backend::ALL.iter().filter(|&&each| each != Backend::Scalar && each.enable().is_ok()) {
        for case in ["pack-in-place", "pack", "attend-2", "attend-4-e4m3"] {
            for threads in [1, std::thread::available_parallelism().unwrap().get()] {
                let mut rows = lines.iter().filter(|row| row["case"] == case && row["threads"] == threads);
                let has_it = |row: &Value| column(&row["backends"], "name").contains(&&backend.name().into());
                assert!(rows.any(has_it), "{case} on {threads} threads of {backend}");
            }
        }
    }
    assert_refused("auto", "record --heads 0", "--heads");
}

#[test]
fn bench_runs_every_situation_on_the_selected_backend() {
    let table = output("portable", &format!("{TINY} -w short -c situations -l amx"));
    for case in kvpack_harness::Case::SITUATIONS {
        let rows = table.lines().filter(|line| line.starts_with(&format!("{} ", case.name)));
        assert_eq!(rows.filter(|row| row.contains(" portable ")).count(), 1, "{}: {table}", case.name);
    }
}

#[test]
fn bench_names_a_layout_that_cannot_hold_the_cache() {
    let record = json(&format!("{TINY} -w hot -c pack -b portable --block-size 8"));
    assert_eq!(column(&record["results"], "layout"), ["vec"]);
    assert!(record["skipped"][0].as_str().unwrap().contains("multiple of 16"));
}

#[test]
fn a_cold_workload_outgrows_a_large_cpu_cache() {
    let record = json("bench --llc 8 --layers 1 --heads 1 -r 1 -w short -c pack-in-place -l vec -b portable");
    assert!(record["results"][0]["cache_bytes"].as_u64().unwrap() >= 32 << 20);
}

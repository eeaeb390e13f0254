//! The program without enough memory, or with nowhere to write.

#![cfg(target_os = "linux")]

use std::ffi::OsStr;
use std::os::unix::{ffi::OsStrExt, process::CommandExt};
use std::process::{Command, Output};

const KVPACK: &str = env!("CARGO_BIN_EXE_kvpack");
const BENCH: &str = "bench -c pack -l vec -b portable -r 1";

/// Runs `kvpack ARGUMENTS` after the shell's `setup`.
fn shell(setup: &str, arguments: &str) -> Output {
    let script = format!("{setup}\nexec \"$0\" {arguments}");
    Command::new("sh").args(["-c", &script, KVPACK]).env_remove("KVPACK_BACKEND").output().unwrap()
}

fn capped(kib: usize, arguments: &str) -> Output {
    shell(&format!("ulimit -c 0; ulimit -v {kib}"), arguments)
}

/// The smallest cap in KiB, to the page, under which the command succeeds.
fn least_cap(arguments: &str) -> usize {
    let caps = Vec::from_iter((0..64 << 10).step_by(4));
    caps[caps.partition_point(|&kib| !capped(kib, arguments).status.success())]
}

/// Each run must succeed or give a clear error, and some must give the error.
fn assert_clear_errors(caps: impl Iterator<Item = usize>, arguments: &str) {
    let failures = caps.map(|kib| (kib, capped(kib, arguments))).filter(|(_, run)| !run.status.success());
    let failures = Vec::from_iter(failures);
    assert!(!failures.is_empty(), "{arguments}: no cap was too small");
    for (kib, run) in failures {
        let stderr = String::from_utf8_lossy(&run.stderr);
        let last = stderr.lines().last().unwrap_or_default();
        let clear = last.starts_with("error: ") && (last.contains("memory") || last.contains("threads"));
        assert!(run.status.code() == Some(1) && clear, "{arguments} in {kib} KiB: {}: {stderr}", run.status);
        assert!(!String::from_utf8_lossy(&run.stdout).contains("FAILED"), "a backend was blamed");
    }
}

#[test]
fn a_memory_cap_is_an_error() {
    // Below this, the program cannot even be loaded.
    let least = least_cap("info") + 64;
    assert_clear_errors((least..least + 1024).step_by(128), "check");
    // With blocks this small, their ids take more memory than the cache.
    let ids = "-w short --llc 1 --layers 1 --heads 1 --head-dim 1 --block-size 1";
    assert_clear_errors((least..least + (20 << 10)).step_by(1024), &format!("{BENCH} {ids}"));
}

#[test]
fn a_memory_cap_that_stops_a_thread_halfway_is_an_error() {
    // The floors' threads are the last thing that needs memory.
    let arguments = format!("{BENCH} -w hot --heads 1 -t 2");
    let least = least_cap(&arguments);
    assert_clear_errors((least - 128..least).step_by(4), &arguments);
}

#[test]
fn unwritable_output_is_a_failure_and_not_a_panic() {
    for (arguments, status) in [
        (format!("{BENCH} -w hot --json 2>/dev/full"), 1),
        (format!("{BENCH} -w hot --json 2>&-"), 0),
        (format!("{BENCH} -w hot 2>/dev/full"), 0),
        (format!("{BENCH} -w hot >/dev/full 2>&1"), 1),
        ("info >/dev/full 2>&1".to_owned(), 1),
        ("check --expect scalar 2>/dev/full".to_owned(), 1),
        ("check --expect scalar 2>&-".to_owned(), 1),
        ("bench --heads 0 2>/dev/full".to_owned(), 2),
    ] {
        assert_eq!(shell("", &arguments).status.code(), Some(status), "{arguments}");
    }
}

#[test]
fn the_record_does_not_need_a_program_name_in_utf8() {
    let mut command = Command::new(KVPACK);
    command.arg0(OsStr::from_bytes(b"kv\xffpack")).args(BENCH.split(' ')).args(["-w", "hot", "--json"]);
    let record: serde_json::Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(record["arguments"][0], "bench");
}

//! `kvpack bench`.

mod args;
mod figures;

use std::ffi::OsString;
use std::io::{Write, stderr, stdout};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use kvpack_harness::Bench;
use serde_json::{Value, json};

use crate::host::Host;
use crate::progress::Progress;
pub use args::Args;
use figures::Figures;

pub fn run(args: &Args, host: &Host, arguments: &[OsString]) -> Result<()> {
    let table: &mut dyn Write = if args.json { &mut stderr() } else { &mut stdout() };
    host.write_heading(table)?;
    let record = measure(args, host, arguments, table)?;
    if args.json {
        writeln!(stdout(), "{record:#}")?;
    }
    Ok(())
}

/// Writes the table as it goes, and gives the record.
pub fn measure(args: &Args, host: &Host, arguments: &[OsString], table: &mut dyn Write) -> Result<Value> {
    args.backends.iter().try_for_each(|backend| backend.enable())?;
    let date = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    if cfg!(debug_assertions) {
        writeln!(table, "This is a debug build: use --release for figures worth keeping.\n")?;
    }
    Figures::write_header(table)?;

    let (measurements, last_level_bytes) = (args.measurements(host), args.last_level_bytes(host));
    let mut bench = Bench::new(last_level_bytes);
    let (mut results, mut skipped) = (Vec::new(), Vec::new());
    for (done, each) in measurements.iter().enumerate() {
        let name = format!("{} {} {}", each.case, each.workload.name, each.recipe.layout());
        let progress = Progress::show(done, measurements.len(), &name);
        let figures = match bench.prepare(each.recipe.clone(), &each.workload, &each.backends, each.threads) {
            Err(error) if error.is_unsuitable_layout() => {
                skipped.push(format!("{name}: {error}"));
                continue;
            }
            race => race.and_then(|race| Figures::measure(each, race)).context(name)?,
        };
        drop(progress);
        figures.write_rows(table)?;
        results.push(figures.record());
    }

    writeln!(table)?;
    skipped.iter().try_for_each(|reason| writeln!(table, "skipped {reason}"))?;
    ensure!(!results.is_empty(), "nothing was measured: no layout can hold this cache");
    if args.backends.is_empty() {
        let mut missing =
            host.backends.iter().filter_map(|(backend, reason)| Some((backend, reason.as_ref()?)));
        missing.try_for_each(|(backend, reason)| writeln!(table, "skipped {backend}: {reason}"))?;
    }
    writeln!(table, "Every backend was verified against the reference before it was timed.")?;

    let mut record = host.record();
    record["date"] = json!(date);
    record["arguments"] = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    record["last_level_bytes"] = json!(last_level_bytes);
    record["results"] = json!(results);
    record["skipped"] = json!(skipped);
    Ok(record)
}

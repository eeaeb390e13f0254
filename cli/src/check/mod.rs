//! `kvpack check`.

mod attention;
mod call;
mod scenarios;
mod stray;

use std::io::Write;

use anyhow::{Result, ensure};
use kvpack::Backend;
use kvpack_model::Reference;

use crate::host::{Host, label};
use crate::progress::Progress;
use scenarios::Scenario;
use stray::Watch;

#[derive(Debug, Default, clap::Args)]
pub struct Args {
    /// Fail unless this backend is the selected one
    #[arg(long, value_name = "BACKEND")]
    expect: Option<Backend>,
}

/// How one backend fared against the reference.
#[derive(Debug)]
struct Tally {
    backend: Backend,
    passed: usize,
    failures: Vec<String>,
}

impl Tally {
    fn new(backend: Backend) -> Self {
        Self { backend, passed: 0, failures: Vec::new() }
    }

    fn count(&mut self, outcome: Result<(), String>) {
        match outcome {
            Ok(()) => self.passed += 1,
            Err(fault) => self.failures.push(fault),
        }
    }
}

pub fn run(args: &Args, host: &Host, out: &mut dyn Write) -> Result<()> {
    host.write_heading(out)?;
    let selected = host.selection.backend;
    if let Some(expected) = args.expect {
        ensure!(selected == expected, "the selected backend is {selected}, not {expected}");
    }

    let tallies = compare(host, &scenarios::all(), |scenario| Reference::new(&scenario.call));
    writeln!(out, "Against the layout formulas, between guard pages:")?;
    let mut failures = write_tallies(out, host, &tallies, "conversions")?;
    let tallies = attention::compare(host);
    writeln!(out, "\nAttention against its definition in f64, and on a real cache:")?;
    failures += write_tallies(out, host, &tallies, "steps")?;
    ensure!(failures == 0, "{failures} checks failed");
    Ok(writeln!(out, "\nEverything that ran passed.")?)
}

fn compare(host: &Host, scenarios: &[Scenario], reference: impl Fn(&Scenario) -> Reference) -> Vec<Tally> {
    let mut tallies = Vec::from_iter(host.available().map(Tally::new));
    for (done, scenario) in scenarios.iter().enumerate() {
        let _progress = Progress::show(done, scenarios.len(), scenario.name);
        let mut reference = reference(scenario);
        for (variant, (description, call)) in scenario.variants().enumerate() {
            // Scalar takes as long as all the rest, and has no code that depends on stores or alignment.
            for tally in tallies.iter_mut().filter(|tally| variant == 0 || tally.backend != Backend::Scalar) {
                let _watch = Watch::start(format!("{} ({description})", label(tally.backend)));
                tally.count(
                    reference.check(&call, tally.backend).map_err(|fault| format!("{description}: {fault}")),
                );
            }
        }
    }
    tallies
}

/// Gives the number of failures.
fn write_tallies(out: &mut dyn Write, host: &Host, tallies: &[Tally], unit: &str) -> Result<usize> {
    for (backend, obstacle) in &host.backends {
        if let Some(reason) = obstacle {
            writeln!(out, "  {backend}: skipped: {reason}")?;
        }
    }
    for Tally { backend, passed, failures } in tallies {
        let (backend, failed) = (label(*backend), failures.len());
        match failed {
            0 => writeln!(out, "  {backend}: passed {passed} {unit}")?,
            _ => writeln!(out, "  {backend}: FAILED {failed} of {} {unit}", passed + failed)?,
        }
        failures.iter().take(3).try_for_each(|failure| writeln!(out, "    {failure}"))?;
    }
    Ok(tallies.iter().map(|tally| tally.failures.len()).sum())
}

#[cfg(test)]
mod tests {
    use kvpack::Layout;

    use super::*;

    #[test]
    fn a_wrong_result_is_shown_and_counted_for_every_backend() {
        let (host, scenarios) = (Host::detect().unwrap(), scenarios::all());
        // The first scenario packs in place, in two ways. This reference wants it left plain.
        let tallies = compare(&host, &scenarios[..2], |Scenario { call, .. }| {
            let layout = if call.in_place { Layout::Plain } else { call.destination.layout };
            let destination = call.destination.with_layout(layout);
            Reference::new(&kvpack_model::Case { destination, ..call.clone() })
        });
        let mut out = Vec::new();
        assert_eq!(
            write_tallies(&mut out, &host, &tallies, "conversions").unwrap(),
            2 * host.available().count() - 1
        );
        let report = String::from_utf8(out).unwrap();
        for backend in host.available() {
            let share = if backend == Backend::Scalar { "1 of 2" } else { "2 of 5" };
            let failed = format!("{}: FAILED {share} conversions\n    pack-in-place, from", label(backend));
            assert!(report.contains(&failed), "{report}");
        }
    }
}

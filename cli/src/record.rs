//! `kvpack record`: the check and the benchmarks that describe a new machine.

use std::ffi::OsString;
use std::io::{Write, stderr, stdout};

use anyhow::Result;
use clap::Parser;
use kvpack::Backend;
use serde_json::json;

use crate::host::Host;
use crate::{Command, bench, check};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Further flags for each run of `bench`, such as --block-size 128. A list adds to the run's own
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

/// The first line has the check's report. Each run then has a line of its own, and one for each of its results.
pub fn run(args: &Args, host: &Host) -> Result<()> {
    let runs = Vec::from_iter(runs(host).iter().map(|run| parse(run, &args.flags)));

    let mut report = Vec::new();
    let verdict = check::run(&check::Args::default(), host, &mut report);
    stderr().write_all(&report)?;
    let mut first = host.record();
    first["check"] = json!(String::from_utf8(report)?);
    writeln!(stdout(), "{first}")?;
    verdict?;

    for (arguments, args) in runs {
        writeln!(stderr(), "\nkvpack {}", arguments.join(" ".as_ref()).display())?;
        let mut record = bench::measure(&args, host, &arguments, &mut stderr())?;
        let results = record.as_object_mut().and_then(|record| record.remove("results")).unwrap_or_default();
        for line in [&record].into_iter().chain(results.as_array().into_iter().flatten()) {
            writeln!(stdout(), "{line}")?;
        }
    }
    Ok(())
}

fn runs(host: &Host) -> [String; 4] {
    let cores = host.machine.cores;
    let doublings = (0..).map(|power| 1usize << power).take_while(|&threads| threads < cores);
    let threads = Vec::from_iter(doublings.chain([cores]).map(|threads| threads.to_string())).join(",");
    // The reference would take minutes, and is timed on one block in the first run.
    let backends =
        Vec::from_iter(host.available().filter(|&each| each != Backend::Scalar).map(Backend::name));
    let backends = backends.join(",");
    [
        "-c main -w short,hot".into(),
        format!("-c pack-in-place,pack -w long -b {backends} -t {threads}"),
        format!("-c attend-2,attend-8,attend-4-e4m3 --layers 8 -b {backends} -t {threads}"),
        format!("-c attend-2,attend-8 --layers 8 --dtype f16 -b {backends} -t 1,{cores}"),
    ]
}

/// Ends the program if the user's flags are bad.
fn parse(run: &str, flags: &[OsString]) -> (Vec<OsString>, bench::Args) {
    let words = ["kvpack", "bench"].into_iter().chain(run.split(' ')).map(OsString::from);
    let mut arguments = Vec::from_iter(words.chain(flags.iter().cloned()));
    let Command::Bench(args) = Command::parse_from(&arguments) else { unreachable!("the command is bench") };
    (arguments.split_off(1), args)
}

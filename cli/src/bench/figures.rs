//! The result of one measurement, as rows of the table and as JSON.

use std::io::{self, Write};

use kvpack::Backend;
use kvpack_harness::{Entrant, Race, Timing};
use serde_json::{Value, json};

use super::args::Measurement;
use crate::host::label;

#[derive(Debug)]
pub struct Figures<'a> {
    measurement: &'a Measurement,
    bytes: usize,
    cache_bytes: usize,
    timings: Vec<Timing>,
}

impl<'a> Figures<'a> {
    pub fn measure(measurement: &'a Measurement, mut race: Race) -> kvpack_harness::Result<Self> {
        let timings = race.run(measurement.rounds)?;
        Ok(Self { measurement, bytes: race.bytes(), cache_bytes: race.cache_bytes(), timings })
    }

    pub fn write_header(out: &mut dyn Write) -> io::Result<()> {
        let titles = ["case", "workload", "layout", "threads", "backend", "GB/s", "ns/token", "spread"];
        write_row(out, titles, "share of each floor (its GB/s)")
    }

    pub fn write_rows(&self, out: &mut dyn Write) -> io::Result<()> {
        let Measurement { case, workload, recipe, threads, .. } = self.measurement;
        for (backend, timing) in self.backends() {
            let shares = self.floors().map(|(_, floor)| {
                let (share, speed) = (timing.speed_over(floor), floor.gigabytes_per_second(self.bytes));
                format!("{share:.2} {} ({speed:.1})", floor.entrant.name())
            });
            let cells: [&str; 8] = [
                case,
                workload.name,
                recipe.layout().name(),
                &threads.to_string(),
                &label(backend),
                &format!("{:.1}", timing.gigabytes_per_second(self.bytes)),
                &format!("{:.0}", self.nanoseconds_per_token(timing)),
                &format!("{:.0}%", 100.0 * timing.spread),
            ];
            write_row(out, cells, &Vec::from_iter(shares).join("  "))?;
        }
        Ok(())
    }

    pub fn record(&self) -> Value {
        let Measurement { case, workload, recipe, threads, .. } = self.measurement;
        let floors = self.floors().map(|(fastest, timing)| {
            let mut record = self.timing_record(timing);
            record["loop"] = json!(fastest);
            record
        });
        let backends = self.backends().map(|(backend, timing)| {
            let shares =
                self.floors().map(|(_, floor)| (floor.entrant.name(), rounded(timing.speed_over(floor))));
            let mut record = self.timing_record(timing);
            record["emulated"] = json!(backend.is_emulated());
            record["share_of"] = shares.collect();
            record
        });
        json!({
            "case": case,
            "workload": workload.name,
            "layout": recipe.layout().name(),
            "threads": threads,
            "source": recipe.from.to_string(),
            "destination": recipe.to.to_string(),
            "in_place": recipe.in_place,
            "layers": workload.layers,
            "tokens": recipe.tokens,
            "bytes": self.bytes,
            "cache_bytes": self.cache_bytes,
            "rounds": self.timings[0].rounds,
            "floors": Value::from_iter(floors),
            "backends": Value::from_iter(backends),
        })
    }

    fn timing_record(&self, timing: &Timing) -> Value {
        json!({
            "name": timing.entrant.name(),
            "median_ns": timing.median.as_nanos(),
            "spread": rounded(timing.spread),
            "gb_per_s": rounded(timing.gigabytes_per_second(self.bytes)),
            "ns_per_token": rounded(self.nanoseconds_per_token(timing)),
        })
    }

    /// For one token of one layer.
    fn nanoseconds_per_token(&self, timing: &Timing) -> f64 {
        let Measurement { workload, recipe, .. } = self.measurement;
        timing.median.as_nanos() as f64 / (workload.layers * recipe.tokens) as f64
    }

    /// Each floor's loop and timing.
    fn floors(&self) -> impl Iterator<Item = (&str, &Timing)> {
        self.timings.iter().filter_map(|timing| Some((timing.floor_loop.as_deref()?, timing)))
    }

    fn backends(&self) -> impl Iterator<Item = (Backend, &Timing)> {
        self.timings.iter().filter_map(|timing| match timing.entrant {
            Entrant::Backend(backend) => Some((backend, timing)),
            Entrant::Floor(_) => None,
        })
    }
}

fn write_row(out: &mut dyn Write, cells: [&str; 8], shares: &str) -> io::Result<()> {
    let [case, workload, layout, threads, backend, speed, time, spread] = cells;
    writeln!(
        out,
        "{case:<20} {workload:<8} {layout:<7} {threads:>7} {backend:<8} {speed:>6} {time:>8} {spread:>6}  {shares}"
    )
}

fn rounded(figure: f64) -> f64 {
    (figure * 1000.0).round() / 1000.0
}
